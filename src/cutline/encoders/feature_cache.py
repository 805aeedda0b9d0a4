"""An on-disk cache of image features, so that each image is encoded once for all models that use it.

Each encoder has a directory with two append-only files: `rows`, the features in float16, and `keys`, the
digest of each row's image. A row is valid once its key is written, so a killed run loses at most one batch.
"""

import math
import mmap
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
import numpy.typing as npt
import torch
from filelock import FileLock
from torch import Tensor

from cutline.data.image_storage import DIGEST_BYTES, StoredImage, compute_digest
from cutline.data.images import DECODER_VERSION
from cutline.encoders.encoder import ImageEncoder
from cutline.errors import CutlineError, ImageError
from cutline.runtime.prefetch import prefetch_batches
from cutline.utils.filesystem import get_cache_directory, get_writable_cache_directory

_MIN_FREE_BYTES = 200 << 20


class FeatureCache:
    def __init__(self, encoder: ImageEncoder) -> None:
        self._encoder = encoder
        name = f"features/{encoder.fingerprint}-v{DECODER_VERSION}"
        self._writable = _FeatureFiles(get_writable_cache_directory(name), encoder.shape)
        self._layers = [self._writable]
        # A read-only cache still serves its rows. Only new rows go to the temporary directory.
        directory = get_cache_directory(name)
        is_readable = all(os.access(directory / file_name, os.R_OK) for file_name in ("keys", "rows"))
        if directory != self._writable.directory and is_readable:
            self._layers.append(_FeatureFiles(directory, encoder.shape))

    def find_missing(self, images: Mapping[bytes, StoredImage]) -> dict[bytes, StoredImage]:
        for layer in self._layers:
            layer.load_new_keys()
        return {digest: image for digest, image in images.items() if self._find_layer(digest) is None}

    def encode_and_store(
        self, images: Mapping[bytes, StoredImage]
    ) -> Iterator[tuple[bytes, ImageError | None]]:
        """Encode and cache `images`, which are keyed by digest. Yields `(digest, error or None)` for each."""
        directory = self._writable.directory
        required_bytes = len(images) * self._writable.row_bytes
        free_bytes = shutil.disk_usage(directory).free
        if images and required_bytes + _MIN_FREE_BYTES > free_bytes:
            raise CutlineError(
                f"{directory}: the features need {required_bytes / 1e9:.1f} GB, and the disk has "
                f"{free_bytes / 1e9:.1f} GB free. "
                "Free some space, or set CUTLINE_CACHE to a directory on another disk."
            )
        read_errors: list[tuple[bytes, ImageError | None]] = []
        contents = _read_image_bytes(images, read_errors)
        device_config = self._encoder.device_config
        batch_size = device_config.image_batch_size
        for batch in prefetch_batches(
            self._encoder.preprocess_image, device_config, contents, batch_size, batch_size
        ):
            pixels = {digest: result for digest, result in batch if not isinstance(result, ImageError)}
            if pixels:
                self.append_features(pixels, self._encoder.encode(list(pixels.values())))
            for digest, result in batch:
                yield digest, None if digest in pixels else result
        yield from read_errors

    def read_features(self, digests: Sequence[bytes]) -> Tensor:
        """Return the float16 features (len(digests), *encoder.shape), on the encoder's device."""
        runs = groupby(digests, key=self._find_layer)
        arrays = [(layer or self._writable).read_rows(run) for layer, run in runs]
        features = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
        return torch.from_numpy(features).to(self._encoder.device_config.device)

    def append_features(self, digests: Iterable[bytes], features: Tensor) -> None:
        self._writable.append_rows(digests, features)

    def _find_layer(self, digest: bytes) -> "_FeatureFiles | None":
        return next((layer for layer in self._layers if digest in layer.row_indices), None)


class _FeatureFiles:
    """The `rows` and `keys` files of one directory."""

    def __init__(self, directory: Path, shape: Sequence[int]) -> None:
        self.directory = directory
        self.row_bytes = 2 * math.prod(shape)
        self.row_indices: dict[bytes, int] = {}
        self._shape = shape
        self._mmap: mmap.mmap | None = None

    def read_rows(self, digests: Iterable[bytes]) -> npt.NDArray[np.float16]:
        indices = [self.row_indices[digest] for digest in digests]
        if self._mmap is None or len(self._mmap) < (max(indices) + 1) * self.row_bytes:
            with (self.directory / "rows").open("rb") as file:
                byte_count = len(self.row_indices) * self.row_bytes
                self._mmap = mmap.mmap(file.fileno(), byte_count, access=mmap.ACCESS_READ)
        features = np.frombuffer(self._mmap, np.float16).reshape(-1, *self._shape)[indices]
        if sys.platform != "win32":  # The pages stay in the page cache, but leave this process's RSS.
            self._mmap.madvise(mmap.MADV_DONTNEED)
        return features

    def append_rows(self, digests: Iterable[bytes], features: Tensor) -> None:
        with FileLock(self.directory / "lock"):
            self.load_new_keys()
            new_rows = {digest: row for row, digest in enumerate(digests) if digest not in self.row_indices}
            content = features[list(new_rows.values())].to("cpu", torch.float16).numpy().tobytes()
            row_count = len(self.row_indices)
            _write_at_offset(self.directory / "rows", row_count * self.row_bytes, content)
            _write_at_offset(self.directory / "keys", row_count * DIGEST_BYTES, b"".join(new_rows))
            self.load_new_keys()

    def load_new_keys(self) -> None:
        """Read the keys that this process or another has written since the last call."""
        keys_path = self.directory / "keys"
        rows_path = self.directory / "rows"
        if not (keys_path.exists() and rows_path.exists()):
            return
        row_count = min(keys_path.stat().st_size // DIGEST_BYTES, rows_path.stat().st_size // self.row_bytes)
        start = len(self.row_indices)
        with keys_path.open("rb") as file:
            file.seek(start * DIGEST_BYTES)
            self.row_indices.update({file.read(DIGEST_BYTES): index for index in range(start, row_count)})


def _read_image_bytes(
    images: Mapping[bytes, StoredImage], errors: list[tuple[bytes, ImageError | None]]
) -> Iterator[tuple[bytes, bytes]]:
    """Yield `(digest, content)` for each readable, unchanged image, and append the others to `errors`."""
    for digest, image in images.items():
        try:
            content = image.read_bytes()
            if compute_digest(content) != digest:
                raise ImageError("", "the file changed while it was being read")
            yield digest, content
        except ImageError as error:
            errors.append((digest, error))


def _write_at_offset(path: Path, offset: int, content: bytes) -> None:
    """Write `content` at `offset`. Existing bytes after `offset` are from an interrupted write."""
    try:
        with path.open("ab") as file:
            file.truncate(offset)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise CutlineError(
            f"{path}: {error.strerror}. The features that are already cached are kept."
        ) from error
