"""The service behind all three APIs: it schedules image decoding, captioning and explanations on threads."""

import asyncio
import binascii
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, TypeVar

from fastapi import Depends, HTTPException, Request
from starlette.requests import ClientDisconnect

from cutline.apps.explain import explain_caption
from cutline.apps.explain.explanation import Explanation
from cutline.apps.server.batching import Batcher, BatchTask
from cutline.apps.server.schemas import CaptionOptions
from cutline.data.caption import Caption
from cutline.decoding.cancellation import check_cancelled
from cutline.decoding.options import Options
from cutline.errors import CutlineError, ImageError
from cutline.pipelines.captioner import Captioner

T = TypeVar("T")

_DATA_URI = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_CANCEL_POLL_INTERVAL = 0.05  # Seconds.


@dataclass(frozen=True)
class _CaptionTask:
    captioner: Captioner
    options: Options

    @property
    def batch_size(self) -> int:
        return self.captioner.get_batch_size(self.options)

    def run_batch(self, items: Sequence[Any]) -> list[Caption]:
        return self.captioner.caption_batch(items, self.options)


class _CallableTask:
    batch_size = 1

    def run_batch(self, items: Sequence[Callable[[], T]]) -> list[T]:
        return [call() for call in items]


class CaptionService:
    """Holds the captioners, a pool that decodes images, one model thread and one explanation thread."""

    def __init__(
        self, captioners: Mapping[str, Captioner], on_batch: Callable[[int], None], max_explanations: int
    ) -> None:
        self.captioners = captioners
        self.default_model_name = next(iter(captioners))
        self.model_batcher = Batcher("cutline-model", on_batch)
        self.explanation_batcher = Batcher("cutline-explain")
        self.max_explanations = max_explanations
        self.explanation_count = 0
        thread_count = captioners[self.default_model_name].model.device_config.loader_thread_count
        self.loader_pool = ThreadPoolExecutor(thread_count, thread_name_prefix="cutline-loader")

    def run_background_pass(self, forward: Callable[[], T]) -> T:
        """Run `forward` on the model thread when no caption is queued. Blocks until done or cancelled."""
        check_cancelled()
        future = self.model_batcher.submit_job(_CallableTask(), forward, background=True)
        try:
            while not wait([future], _CANCEL_POLL_INTERVAL).done:
                check_cancelled()
            result: T = future.result()
            return result
        finally:
            future.cancel()

    def close(self) -> None:
        self.loader_pool.shutdown(cancel_futures=True)
        self.explanation_batcher.close()
        self.model_batcher.close()


class RequestContext:
    """One request's interface to the service. Images must be bytes, since a string is read as a path."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.service: CaptionService = request.state.service

    def get_captioner(self, name: str) -> Captioner:
        captioners = self.service.captioners
        if name not in captioners and name != "default":
            raise HTTPException(404, f"no model {name!r} is served. The models are {', '.join(captioners)}.")
        return captioners.get(name, captioners[self.service.default_model_name])

    async def caption_image(self, captioner: Captioner, image: bytes, **overrides: Any) -> Caption:
        options = captioner.resolve_options(**overrides)
        if options.box:  # The image may be decoded at full size, so it waits in the queue still encoded.
            [[caption]] = await self.run_on_model_thread(
                lambda: list(captioner.iter_caption_batches([image], options))
            )
        else:
            inputs = await self.run_on_loader_thread(lambda: captioner.preprocess_image(image, options))
            caption = await self._submit_and_wait(
                self.service.model_batcher, _CaptionTask(captioner, options), inputs
            )
        if caption.error is not None:
            raise ImageError("image", caption.error)
        return caption

    async def explain_caption(
        self, captioner: Captioner, image: bytes, caption: str, style: str
    ) -> Explanation:
        """Explanations run one at a time, and each forward pass yields to queued captions."""
        service = self.service
        if service.explanation_count >= service.max_explanations:  # The other slots are for captions.
            message = f"the limit of {service.max_explanations} pending explanations is reached"
            raise HTTPException(429, message, {"Retry-After": "10"})
        call = partial(
            explain_caption, image, captioner, caption, {"style": style}, run_pass=service.run_background_pass
        )
        service.explanation_count += 1
        try:
            explanation: Explanation = await self._submit_and_wait(
                service.explanation_batcher, _CallableTask(), call
            )
            return explanation
        finally:
            service.explanation_count -= 1

    async def run_on_loader_thread(self, function: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self.service.loader_pool.submit(function))

    async def run_on_model_thread(self, function: Callable[[], T]) -> T:
        result: T = await self._submit_and_wait(self.service.model_batcher, _CallableTask(), function)
        return result

    async def _submit_and_wait(self, batcher: Batcher, task: BatchTask, item: Any) -> Any:
        """Return the job's result. The job is cancelled if the client disconnects first."""
        result = asyncio.wrap_future(batcher.submit_job(task, item))
        # The body has been read, so the only ASGI message that can arrive is http.disconnect.
        disconnect = asyncio.ensure_future(self._request.receive())
        try:
            await asyncio.wait([result, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if not result.done():
                raise ClientDisconnect
            return result.result()
        finally:
            result.cancel()
            disconnect.cancel()


async def _create_request_context(request: Request) -> RequestContext:
    """This is async because FastAPI runs a synchronous dependency, such as a class, in its thread pool."""
    for name in request.query_params:
        if name == "model" or name in CaptionOptions.model_fields:
            raise CutlineError(f"{name} must be sent in the request body, not in the query string")
    return RequestContext(request)


RequestContextDependency = Annotated[RequestContext, Depends(_create_request_context)]


def decode_data_uri(uri: str, allow_raw_base64: bool = False) -> bytes:
    """Return the bytes of a base64 data URI. With `allow_raw_base64`, the "data:" prefix is optional."""
    prefix_match = _DATA_URI.match(uri)
    if prefix_match or allow_raw_base64:
        payload_offset = prefix_match.end() if prefix_match else 0
        encoded = "".join(uri[payload_offset:].splitlines())
        try:
            return binascii.a2b_base64(encoded, strict_mode=True)
        except ValueError as error:
            if prefix_match:
                raise CutlineError(f"the image's data URI is not valid base64 ({error})") from error
    raise CutlineError(
        "send the image itself, as a data URI such as data:image/jpeg;base64,/9j/4AAQ... "
        "This server fetches no URL and reads no path."
    )
