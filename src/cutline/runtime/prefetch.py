"""Preprocess the next batch of images in threads while the model processes the current batch."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import Any, TypeVar

from cutline.data.images import ImageSource
from cutline.errors import ImageError
from cutline.runtime.device import DeviceConfig

T = TypeVar("T")


def prefetch_batches(
    preprocess_image: Callable[[ImageSource], Any],
    device_config: DeviceConfig,
    images: Iterable[tuple[T, ImageSource]],
    initial_batch_size: int,
    max_batch_size: int,
) -> Iterator[list[tuple[T, Any]]]:
    """Yield batches of `(key, preprocessed image or ImageError)`, in the order of `images`.

    `images` holds `(key, image)` pairs. The batch size doubles from `initial_batch_size` to `max_batch_size`.
    """
    pool = ThreadPoolExecutor(device_config.loader_thread_count, thread_name_prefix="cutline-loader")

    def submit_image(image: ImageSource) -> Future[Any]:
        future = pool.submit(preprocess_image, image)
        if not isinstance(image, str | os.PathLike | bytes):
            wait([future])  # The caller may reuse or close this object when `images` is advanced.
        return future

    futures = ((key, submit_image(image)) for key, image in images)
    batch_size = initial_batch_size
    try:
        batch = list(islice(futures, batch_size))
        while batch:
            batch_size = min(2 * batch_size, max_batch_size)
            next_batch = list(islice(futures, batch_size))
            yield [(key, _get_result_or_error(future)) for key, future in batch]
            batch = next_batch
    finally:
        pool.shutdown(cancel_futures=True)


def _get_result_or_error(future: Future[Any]) -> Any:
    error = future.exception()
    return error if isinstance(error, ImageError) else future.result()
