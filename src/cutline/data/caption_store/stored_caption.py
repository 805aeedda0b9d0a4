"""What one file says about one image, at the moment when it was read."""

import os
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from cutline.data.caption_store.provenance import Origin, Provenance, compute_text_digest

CaptionFormat = Literal["metadata", "txt", "table", "xmp"]
TextTransform = Callable[[str], str]


class StoredCaption:
    """A read-only caption. Subclasses that set `is_writable` implement the methods that change it."""

    is_writable = False

    def __init__(
        self, image: Path, file: Path, file_format: CaptionFormat, texts: Iterable[str] = ()
    ) -> None:
        self.image = image
        self.file = file
        self.format = file_format
        self.texts = clean_texts(texts)
        """Empty if the file has no caption for the image, or does not exist."""
        self.provenance = Provenance(Origin.PERSON)
        self.raw_value: Any = None
        """What `restore_value` needs in order to return to this state, as JSON."""
        self.error: str | None = None
        """Why the file cannot be read. It may hold a person's text."""
        self.is_target = False
        """Whether the store's formats ask for the caption to be written here."""
        self.split: str | None = None

    @property
    def key(self) -> str:
        """Identifies this text in this file among the image's captions."""
        return self.compute_key(self.texts)

    @property
    def origin(self) -> Origin:
        return self.provenance.origin

    def has_superseded(self, other: "StoredCaption") -> bool:
        return (
            bool(self.provenance.superseded) and other is not self and other.key in self.provenance.superseded
        )

    def compute_key(self, texts: Sequence[str]) -> str:
        return compute_text_digest([self.file.name, *texts])

    def format_texts(self, texts: Sequence[str]) -> tuple[str, ...]:
        """Return `texts` as they would be read back from this file."""
        return clean_texts(texts)

    def write(self, texts: Sequence[str], provenance: Provenance) -> None:
        """Replace the caption, unless the file has changed since it was read."""
        raise NotImplementedError

    def transform_text(self, transform: TextTransform, text: str) -> str:
        """Return `text` as `edit_texts` would store it. Text that `transform` keeps is not reformatted."""
        stripped = text.strip()
        transformed = transform(stripped) if stripped else ""
        return text if transformed == stripped else "".join(self.format_texts([transformed]))

    def transform_texts(self, transform: TextTransform) -> tuple[str, ...]:
        return clean_texts(self.transform_text(transform, text) for text in self.texts)

    def edit_texts(self, transform: TextTransform, provenance: Provenance) -> None:
        """Change each text where it is stored, and keep the lines, columns and fields around it."""
        raise NotImplementedError

    def restore_value(self, raw_value: Any) -> None:
        """Return to an earlier `raw_value`, unless the file has changed since it was read."""
        raise NotImplementedError


def clean_texts(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, texts)))


def get_absolute_path(path: Path) -> Path:
    """Remove "..", and leave symbolic links unresolved."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def get_path_key(path: str | Path) -> str:
    """Return one spelling of a path. macOS decomposes accents."""
    return unicodedata.normalize("NFC", os.path.abspath(path))  # noqa: PTH100


def get_file_stamp(path: Path) -> tuple[int, ...] | None:
    """Return a value that changes whenever the file does, or None if there is no file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
