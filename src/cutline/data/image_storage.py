"""A dataset image: a separate file, or bytes inside a shard."""

from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Protocol

from cutline.errors import ImageError

DIGEST_BYTES = 16
MAX_IMAGE_BYTES = 1 << 30


class StoredImage(Protocol):
    def read_bytes(self) -> bytes:
        """Return the encoded image bytes, or raise `ImageError`."""


@dataclass(frozen=True, slots=True)
class ImageFile:
    path: Path

    def read_bytes(self) -> bytes:
        try:
            size = self.path.stat().st_size
            if size > MAX_IMAGE_BYTES:
                raise ImageError(str(self.path), f"larger than the limit of {MAX_IMAGE_BYTES >> 30} GiB")
            return self.path.read_bytes() if size else b""  # A pipe has size 0, and reading it could block.
        except (OSError, ValueError) as error:
            raise ImageError(str(self.path), str(getattr(error, "strerror", error)).lower()) from error


def compute_digest(content: bytes) -> bytes:
    """Return the content hash that identifies an image, whatever its file name."""
    return sha256(content).digest()[:DIGEST_BYTES]
