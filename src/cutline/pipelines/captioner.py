"""`load` and `Captioner`: the entry point from images to captions."""

import logging
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cutline.data.caption import Caption
from cutline.data.file_listing import find_images
from cutline.data.images import ImageSource, get_image_name, get_image_path
from cutline.decoding.limits import MAX_BATCH_SIZE
from cutline.decoding.options import Options
from cutline.errors import CutlineError, ImageError
from cutline.models.capabilities import get_unsupported_options
from cutline.models.caption_model import CaptionModel
from cutline.models.ensemble import Ensemble
from cutline.models.generation import generate_captions
from cutline.models.option_validation import resolve_options
from cutline.models.reranking import RerankedModel
from cutline.pipelines.croppable_image import CroppableImage
from cutline.pipelines.dispatcher import PipelineDispatcher
from cutline.pipelines.model_loading import (
    ModelName,
    load_image_text_scorer,
    load_model,
    resolve_default_alias,
)
from cutline.runtime.device import DeviceConfig, check_precision_support, select_device_config
from cutline.runtime.prefetch import prefetch_batches
from cutline.storage.fingerprint import compute_model_fingerprint
from cutline.storage.hub import resolve_model_directory
from cutline.storage.model_directory import is_cutline_model, read_config

log = logging.getLogger(__name__)

GENERATION_REVISION = 1
"""Increment it when the same model and options give different captions, so no resumed run mixes the two."""

# The first batch is small, so that the first captions arrive quickly.
_FIRST_BATCH_SIZE = 4
_PIPELINE_BATCH_SIZE = 4


def load(
    model: ModelName | Sequence[ModelName] = "default",
    *,
    rerank: ModelName | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> "Captioner":
    """Load a captioning model.

    Args:
        model: "default", a model directory or a Hugging Face Hub name. A sequence of these is loaded as an
            ensemble.
        rerank: "siglip", or an image-text matching model, to rerank the beam's captions with.
        device: "cpu", "cuda", "cuda:N", "mps", or "auto" for the fastest available.
        precision: "fp32", "bf16", "fp16", "int8", or "auto" for the fastest that the device supports.

    Returns:
        A `Captioner`, which threads may share.

    Raises:
        CutlineError: A model cannot be loaded, or `device` or `precision` is not available.
    """
    device_config = select_device_config(device, precision)
    names = [model] if isinstance(model, str | os.PathLike) else model
    if not names:
        raise CutlineError("`model` is empty: an ensemble needs at least one model")
    directories = [resolve_model_directory(resolve_default_alias(name)) for name in names]
    members = [
        (str(name), _load_member(directory, device_config))
        for name, directory in zip(names, directories, strict=True)
    ]
    for name, member in members:
        check_precision_support(name, precision, member.encoder.device_config)
    caption_model = members[0][1] if len(members) == 1 else Ensemble(members)
    fingerprint = " ".join(
        [*map(compute_model_fingerprint, directories), device_config.serialize(), str(GENERATION_REVISION)]
    )
    if rerank is not None:
        scorer, scorer_fingerprint = load_image_text_scorer(rerank, device_config)
        caption_model = RerankedModel(caption_model, scorer)
        fingerprint = f"{fingerprint} {scorer_fingerprint}"
    return Captioner(caption_model, directories, fingerprint)


def _load_member(directory: Path, device_config: DeviceConfig) -> CaptionModel:
    model = load_model(directory, device_config)
    if is_cutline_model(directory):
        config = read_config(directory)
        model.unsupported_options = get_unsupported_options(config.architecture, config.model_config)
    return model


class Captioner:
    """A loaded model that captions images. `cutline.load` creates it.

    Args:
        model: The model, ensemble or reranked model that generates the captions.
        model_directories: The directory of the model, or of each member of an ensemble.
        fingerprint: A key that two captioners share only if they generate the same captions.
    """

    def __init__(self, model: CaptionModel, model_directories: list[Path], fingerprint: str) -> None:
        self.model = model
        self.model_directories = model_directories
        self.fingerprint = fingerprint
        self._dispatcher = PipelineDispatcher(model)

    def resolve_options(self, detail: bool = False, **overrides: Any) -> Options:
        """Return the model's default options with `overrides` applied.

        Args:
            detail: Start from the defaults for a caption of several sentences.
            **overrides: Fields of `Options`. None keeps the default.

        Raises:
            CutlineError: An option is invalid, or would have no effect with this model.
        """
        return resolve_options(self.model, detail, overrides)

    def caption(self, image: ImageSource, **options: Any) -> Caption:
        """Return the caption of one image.

        Args:
            image: A path, the bytes of an image file, a PIL image or an array.
            **options: `detail`, and fields of `Options`.

        Raises:
            ImageError: The image cannot be read, or no caption satisfies the options.
            CutlineError: An option is invalid, or would have no effect with this model.
        """
        [[caption]] = self.iter_caption_batches([image], self.resolve_options(**options))
        if caption.error is not None:
            raise ImageError(get_image_name(image), caption.error)
        return caption

    def caption_many(
        self,
        images: Iterable[ImageSource] | str | os.PathLike[str],
        *,
        batch_size: int | None = None,
        **options: Any,
    ) -> Iterator[Caption]:
        """Return an iterator over the captions of `images`, in input order, computed batch by batch.

        An image that fails is logged, and yields a `Caption` whose `error` gives the reason.

        Args:
            images: An iterable of images as `caption` takes them, or the path of a directory.
            batch_size: The number of images per batch. By default, it depends on the device and options.
            **options: `detail`, and fields of `Options`.

        Raises:
            CutlineError: An option is invalid, or would have no effect with this model.
        """
        if isinstance(images, str | os.PathLike):
            images = find_images([images]).images
        elif isinstance(images, bytes | Image.Image) or getattr(images, "ndim", None) in (2, 3):
            raise CutlineError("`caption_many` takes several images. For one image, use `caption`.")
        if batch_size is not None:
            _check_batch_size(batch_size)
        batches = self.iter_caption_batches(images, self.resolve_options(**options), batch_size)
        return (_log_failure(caption) for batch in batches for caption in batch)

    def iter_caption_batches(
        self, images: Iterable[ImageSource], options: Options, batch_size: int | None = None
    ) -> Iterator[list[Caption]]:
        """Yield the captions of each batch, in input order. A failed image has a `Caption` with `error` set.

        Args:
            images: Images as `caption` takes them.
            options: The result of `resolve_options`.
            batch_size: The number of images per batch. By default, `get_batch_size(options)`.
        """
        max_batch_size = batch_size or self.get_batch_size(options)
        first_batch_size = batch_size or min(_FIRST_BATCH_SIZE, max_batch_size)
        batches = prefetch_batches(
            partial(self.preprocess_image, options=options),
            self.model.device_config,
            ((get_image_path(image), image) for image in images),
            first_batch_size,
            max_batch_size,
        )
        for batch in batches:
            valid_inputs = [result for _, result in batch if not isinstance(result, ImageError)]
            generated = iter(self.caption_batch(valid_inputs, options) if valid_inputs else ())
            captions = []
            for file, result in batch:
                caption = Caption(error=result.reason) if isinstance(result, ImageError) else next(generated)
                captions.append(replace(caption, file=file))
            yield captions

    def get_batch_size(self, options: Options) -> int:
        """Return the number of images to pass to `caption_batch` in one call.

        Args:
            options: The result of `resolve_options`.
        """
        if self._dispatcher.select_pipeline(options):
            max_image_count = _PIPELINE_BATCH_SIZE
        else:
            max_image_count = self.model.device_config.image_batch_size
        return max(1, min(max_image_count, self.model.max_decoder_rows // options.rows_per_image))

    def preprocess_image(self, image: ImageSource, options: Options) -> Any:
        """Return the decoded image as `caption_batch` takes it, or raise `ImageError`. It is thread-safe.

        Args:
            image: An image as `caption` takes it.
            options: The result of `resolve_options`.
        """
        if options.keywords == "xmp" and get_image_path(image) is None:
            raise ImageError(get_image_name(image), "`keywords='xmp'` needs the path of an image file")
        if self._dispatcher.select_pipeline(options):
            return CroppableImage.from_source(image, options.box)
        return self.model.encoder.preprocess_image(image)

    def caption_batch(self, images: Sequence[Any], options: Options) -> list[Caption]:
        """Return a `Caption` for each image, with `error` set if it failed.

        Args:
            images: Results of `preprocess_image`.
            options: The options that `preprocess_image` was called with.
        """
        pipeline = self._dispatcher.select_pipeline(options)
        if pipeline:
            return pipeline(images, options)
        # Keyed by content, an image gets the same samples for a seed in any batch.
        sampling_keys = [zlib.crc32(_flatten_pixels(pixels).data) for pixels in images]
        return generate_captions(self.model, self.model.encoder.encode(images), options, sampling_keys)


def _check_batch_size(batch_size: object) -> None:
    if not (isinstance(batch_size, Integral) and 1 <= int(batch_size) <= MAX_BATCH_SIZE):
        raise CutlineError(f"`batch_size` must be an integer from 1 to {MAX_BATCH_SIZE}, not {batch_size!r}")


def _flatten_pixels(pixels: Any) -> Any:
    """Return `pixels` as one flat array. A model with several encoders has a list of arrays."""
    if isinstance(pixels, list):
        return np.concatenate([_flatten_pixels(member_pixels) for member_pixels in pixels])
    return pixels.ravel()


def _log_failure(caption: Caption) -> Caption:
    if caption.error is not None:
        log.warning("%s: %s", caption.file or "an image", caption.error)
    return caption
