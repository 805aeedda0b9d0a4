"""The app of `cutline serve`: the native, OpenAI and Hugging Face APIs, and the caption page."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI
from fastapi.middleware import Middleware
from fastapi.responses import FileResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles

from cutline.apps.http import AccessPolicy, create_secured_app
from cutline.apps.server import huggingface_api, native_api, openai_api, page_api
from cutline.apps.server.middleware import ConcurrencyLimitMiddleware, ServerMetrics
from cutline.apps.server.service import CaptionService
from cutline.pipelines.captioner import Captioner

MAX_BODY_BYTES = 50_000_000

_PAGE_DIRECTORY = Path(__file__).with_name("page")
_API_DESCRIPTION = (
    "Captions for images that are sent as uploads or data URIs. No URL is fetched and no path is read."
)


def create_app(
    captioners: Mapping[str, Captioner], access: AccessPolicy | None = None, queue: int = 64
) -> FastAPI:
    """Return an ASGI app that serves `captioners` through the HTTP APIs and the caption page.

    Args:
        captioners: The captioners, by the model name that clients send. The first is the default.
        access: The allowed host names and the API key. By default, only loopback names are allowed, and
            no key is required.
        queue: The maximum number of concurrent POST requests. Further requests get status 429. A quarter
            of this number, and at least one, may be explanations.
    """
    metrics = ServerMetrics()
    service = CaptionService(
        captioners, metrics.batch_size_histogram.observe, max_explanations=max(1, queue // 4)
    )

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, CaptionService]]:
        yield {"service": service}
        await asyncio.to_thread(service.close)  # The event loop must still run, to cancel unfinished jobs.

    app = create_secured_app(
        access or AccessPolicy(),
        MAX_BODY_BYTES,
        title="Cutline",
        version=version("cutline"),
        description=_API_DESCRIPTION,
        lifespan=lifespan,
        middleware=[Middleware(ConcurrencyLimitMiddleware, queue, metrics)],
    )
    for api in (native_api, openai_api, huggingface_api, page_api):
        app.include_router(api.router)
    app.get("/metrics", summary="Prometheus metrics", response_class=PlainTextResponse)(
        metrics.create_response
    )
    app.get("/", include_in_schema=False)(lambda: FileResponse(_PAGE_DIRECTORY / "index.html"))
    app.get("/docs", include_in_schema=False)(lambda: FileResponse(_PAGE_DIRECTORY / "docs.html"))
    app.mount("/page", StaticFiles(directory=_PAGE_DIRECTORY))
    return app
