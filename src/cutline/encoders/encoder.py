"""The interface of frozen image encoders, a pretrained encoder, and a concatenation of encoders."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt
import torch
from PIL import Image
from torch import Tensor

from cutline.data.images import ImageSource, load_square_image
from cutline.errors import CutlineError
from cutline.runtime.device import DeviceConfig
from cutline.runtime.sessions import InferenceSession, SessionFactory, load_session_factories
from cutline.storage.fingerprint import compute_model_fingerprint
from cutline.storage.hub import read_json_config
from cutline.utils.filesystem import compute_cache_key, compute_text_key

DEFAULT_ENCODER = "google/siglip-base-patch16-224"

Pixels = npt.NDArray[np.uint8]

# The input size in pixels, by `model_type`. None selects the `image_size` of the model's config.
_IMAGE_SIZES = {
    "siglip": None,
    "siglip_vision_model": None,
    "vit": None,
    "dinov2": 224,
    "dinov2_with_registers": 224,
    "resnet": 224,
    "detr": 480,
}

# Increment this when a code change can alter feature values. It invalidates the feature cache.
_FEATURE_REVISION = 1

# Each builder's name in the feature cache's key, by its import path. If a builder moves, change only the
# import path: another value would discard every cached feature.
_BUILDER_CACHE_NAMES = {
    "cutline.encoders.backbones:build_feature_extractor": "cutline.vision.towers:build",
    "cutline.encoders.backbones:build_intermediate_extractor": "cutline.vision.towers:build_inside",
    "cutline.encoders.backbones:build_detector": "cutline.vision.towers:build_detector",
    "cutline.models.pretrained.modeling:build_modules": "cutline.methods.smolvlm.networks:build",
    "cutline.models.pretrained.modeling:build_low_resolution_modules": (
        "cutline.methods.smolvlm.networks:build_coarse"
    ),
}


class ImageEncoder(Protocol):
    device_config: DeviceConfig
    fingerprint: str
    """The feature cache's key. Two encoders have the same fingerprint only if their features are equal."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one image's features."""

    def preprocess_image(self, image: ImageSource) -> Any:
        """Return `image` as an array, or a list of arrays, for `encode`. Must be thread-safe."""

    def encode(self, pixels: Sequence[Any]) -> Tensor:
        """Return the features (batch, *shape) of preprocessed images."""


class PretrainedImageEncoder:
    """Resizes each image to a square without cropping: a crop would remove objects that captions mention."""

    def __init__(
        self,
        directory: Path,
        device_config: DeviceConfig,
        builder: str,
        image_size: int,
        resample: Image.Resampling,
    ) -> None:
        """`builder` defines a module named "vision". See `load_session_factories`."""
        self.directory = directory
        self.device_config = device_config
        self.image_size = image_size
        # Without the device index, so that all GPUs share one feature cache.
        generic_device_config = replace(device_config, device=torch.device(device_config.device.type))
        self.fingerprint = compute_text_key(
            f"({compute_model_fingerprint(directory)!r}, {_BUILDER_CACHE_NAMES[builder]!r}, {image_size}, "
            f"{resample!r}, {generic_device_config.serialize()}, {_FEATURE_REVISION})"
        )
        self.preprocessing_description = (
            f"resized to {image_size}x{image_size} ({resample.name.lower()}), then normalized"
        )
        self._builder = builder
        self._resample = resample
        self.session_factory: SessionFactory | None = None
        """The loaded "vision" module. If None, the first call of `encode` loads it with `builder`."""

    @classmethod
    def from_directory(
        cls, directory: Path, device_config: DeviceConfig, builder_name: str = "build_feature_extractor"
    ) -> "PretrainedImageEncoder":
        """Create an encoder with the function `builder_name` of `backbones.py`.

        It runs in floating point: in int8, SigLIP's grid features have a cosine of only 0.997 with fp32's.
        With OpenVINO it uses several streams, because one request does not keep many cores busy.
        """
        stream_count = 1
        if device_config.use_openvino:
            stream_count = min(torch.get_num_threads(), device_config.image_batch_size // 2)
        device_config = replace(device_config.to_float_precision(), stream_count=stream_count)
        return cls(
            directory,
            device_config,
            f"cutline.encoders.backbones:{builder_name}",
            read_image_size(directory),
            Image.Resampling.BICUBIC,
        )

    @cached_property
    def shape(self) -> tuple[int, ...]:
        black_image = np.zeros((self.image_size, self.image_size, 3), np.uint8)
        return tuple(self.encode([black_image])[0].shape)

    def preprocess_image(self, image: ImageSource) -> Pixels:
        return load_square_image(image, self.image_size, self._resample)

    def encode(self, pixels: Sequence[Pixels]) -> Tensor:
        stream_count = self.device_config.stream_count
        if self.device_config.device.type != "cpu":
            batch_size = len(pixels)
        elif stream_count == 1:
            batch_size = 1  # SmolVLM has one stream, and its compiled vision network accepts no other size.
        else:
            batch_size = 2  # A larger batch only overflows the CPU's caches.

        def encode_shard(session: InferenceSession, shard: Tensor) -> Tensor:
            return torch.cat([session(batch) for batch in torch.split(shard, batch_size)])

        shards = torch.from_numpy(np.stack(pixels)).chunk(stream_count)
        with self.device_config.acquire_compute_lock(), ThreadPoolExecutor(stream_count) as pool:
            return torch.cat(list(pool.map(encode_shard, self._sessions, shards)))

    @cached_property
    def _sessions(self) -> list[InferenceSession]:
        """One session for each stream."""
        if self.session_factory is None:
            factories = load_session_factories(self._builder, self.directory, self.device_config, "vision")
            self.session_factory = factories["vision"]
        return [self.session_factory() for _ in range(self.device_config.stream_count)]


class ConcatenatedEncoder:
    """Runs several encoders, and concatenates their flattened features."""

    def __init__(self, encoders: Sequence[ImageEncoder]) -> None:
        self._encoders = encoders
        self.device_config = encoders[0].device_config
        self.fingerprint = compute_cache_key([encoder.fingerprint for encoder in encoders])

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(math.prod(encoder.shape) for encoder in self._encoders),)

    def preprocess_image(self, image: ImageSource) -> list[Any]:
        return [encoder.preprocess_image(image) for encoder in self._encoders]

    def encode(self, pixels: Sequence[list[Any]]) -> Tensor:
        pixels_by_encoder = zip(*pixels, strict=True)
        features = [
            encoder.encode(encoder_pixels).flatten(1).float()
            for encoder, encoder_pixels in zip(self._encoders, pixels_by_encoder, strict=True)
        ]
        return torch.cat(features, dim=1)

    def select_features(self, features: Tensor, fingerprint: str) -> Tensor:
        """Return the slice of `features` from the encoder with `fingerprint`, in that encoder's shape."""
        slices = torch.split(features, [math.prod(encoder.shape) for encoder in self._encoders], dim=1)
        index = [encoder.fingerprint for encoder in self._encoders].index(fingerprint)
        return slices[index].reshape(-1, *self._encoders[index].shape)


def combine_encoders(encoders: Sequence[ImageEncoder]) -> ImageEncoder:
    """Return one encoder that computes the features of all `encoders`. Duplicates run only once."""
    distinct = list({encoder.fingerprint: encoder for encoder in encoders}.values())
    return distinct[0] if len(distinct) == 1 else ConcatenatedEncoder(distinct)


def select_member_features(member: ImageEncoder, combined_encoder: ImageEncoder, features: Tensor) -> Tensor:
    """Return the features of `member`, given the `features` of a result of `combine_encoders`."""
    if member.fingerprint == combined_encoder.fingerprint:
        return features
    assert isinstance(combined_encoder, ConcatenatedEncoder)
    return combined_encoder.select_features(features, member.fingerprint)


def read_image_size(directory: Path) -> int:
    """Return the encoder's input size in pixels. Raises if its `model_type` is not supported."""
    config = read_json_config(directory / "config.json")
    model_type = config.get("model_type")
    if model_type not in _IMAGE_SIZES:
        raise CutlineError(
            f"{directory}: the model type is {model_type!r}. "
            "An encoder must be SigLIP, DINOv2, ViT, ResNet or DETR"
        )
    return _IMAGE_SIZES[model_type] or int(config.get("vision_config", config).get("image_size", 224))
