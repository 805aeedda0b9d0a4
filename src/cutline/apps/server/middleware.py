"""Prometheus metrics, and the limit on concurrent requests."""

import math
import time

from fastapi import Response
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cutline.apps.http import create_error_response


class ServerMetrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.request_counter = Counter("cutline_requests", "Completed POSTs", ["status"], registry=registry)
        self.in_flight_gauge = Gauge("cutline_queue_requests", "POST requests in flight", registry=registry)
        self.latency_histogram = Histogram(
            "cutline_request_seconds",
            "Latency of POST requests",
            buckets=[0.05 * 2**power for power in range(12)],
            registry=registry,
        )
        self.batch_size_histogram = Histogram(
            "cutline_batch_images", "Images in a batch", buckets=[1, 2, 4, 8, 16, 32, 64], registry=registry
        )

    def create_response(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)


class ConcurrencyLimitMiddleware:
    """A POST counts toward `max_concurrency` before its body is read, so the limit also bounds memory."""

    def __init__(self, app: ASGIApp, max_concurrency: int, metrics: ServerMetrics) -> None:
        self._app = app
        self._max_concurrency = max_concurrency
        self._metrics = metrics
        self._in_flight_count = 0
        self._mean_latency_seconds = 1.0  # An exponential moving average.
        metrics.in_flight_gauge.set_function(lambda: self._in_flight_count)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        if self._in_flight_count >= self._max_concurrency:
            self._metrics.request_counter.labels(429).inc()
            # Half of the queue should be free by then.
            headers = {"Retry-After": str(min(60, math.ceil(self._mean_latency_seconds / 2)))}
            message = f"the queue of {self._max_concurrency} requests is full"
            response = create_error_response(429, message, headers)
            return await response(scope, receive, send)
        status = 500
        start_time = time.perf_counter()

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        self._in_flight_count += 1
        try:
            return await self._app(scope, receive, send_and_record_status)
        finally:
            self._in_flight_count -= 1
            latency_seconds = time.perf_counter() - start_time
            self._mean_latency_seconds += (latency_seconds - self._mean_latency_seconds) / 8
            self._metrics.latency_histogram.observe(latency_seconds)
            self._metrics.request_counter.labels(status).inc()
