"""The format-independent data structures that every reader returns."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from cutline.data.file_listing import IMAGE_SUFFIXES
from cutline.data.image_storage import StoredImage
from cutline.errors import CutlineError

MAX_CAPTION_LENGTH = 20_000  # characters
IMAGE_SUFFIX_PATTERN = re.compile(rf"(?i:{'|'.join(map(re.escape, sorted(IMAGE_SUFFIXES)))})\b")
CAPTION_NUMBER_PATTERN = r"(?:#[A-Za-z]+)?#\d+"  # Flickr's, after a file name; translations add a language

_SPLIT_ALIASES = {"training": "train", "testing": "test"} | dict.fromkeys(
    ("dev", "eval", "valid", "validation"), "val"
)


class ParseError(CutlineError):
    """A reason without a location. `add_error_context` prepends the file name."""


@dataclass(slots=True)
class CaptionedImage:
    """An image with an id, a file name or both. Ids are text, so that 42 is "42" and "007" is not "7"."""

    id: str | None = None
    file: str | None = None
    captions: list[str] = field(default_factory=list)
    split: str | None = None  # "train", "val", "test", or another name in lower case
    error: str | None = None  # why it has no caption: a captioner failed, or its sidecar is unreadable
    skipped_caption: str = ""  # the plain caption of a row that also has a prediction or reference
    stored_image: StoredImage | None = None  # the image itself, if the caption file embeds it
    boxes: list[tuple[float, ...]] = field(default_factory=list)  # per caption: x, y, width, height

    @property
    def name(self) -> str:
        return self.id or self.file or ""


@dataclass(frozen=True)
class CaptionSet:
    source: str  # the file, for messages
    images: list[CaptionedImage]
    is_positional: bool = False  # The images have no names; their ids count from 0.

    def get_training_images(self) -> list[CaptionedImage]:
        """Return the "train" and Karpathy "restval" images, or all images if there are none."""
        return [image for image in self.images if image.split in ("train", "restval")] or self.images


def normalize_split_name(text: str) -> str | None:
    name = unicodedata.normalize("NFKC", text).strip().rstrip(".").lower()
    return _SPLIT_ALIASES.get(name, name) or None


def merge_image_rows(rows: Iterable[CaptionedImage]) -> list[CaptionedImage]:
    """Merge the rows of each image, in order of first appearance. Raises `ParseError` if empty."""
    images: dict[str, CaptionedImage] = {}
    for row in rows:
        if max(map(len, row.captions), default=0) > MAX_CAPTION_LENGTH:
            raise ParseError(
                f"a caption of {row.name!r} exceeds the limit of {MAX_CAPTION_LENGTH:,} characters"
            )
        image = images.setdefault(row.name, row)
        if image is row:
            continue
        for field_name, value, new_value in (
            ("files", image.file, row.file),
            ("splits", image.split, row.split),
        ):
            if value and new_value and value != new_value:
                raise ParseError(f"image {row.name!r} has two {field_name}, {value!r} and {new_value!r}")
        image.captions += row.captions
        image.boxes += row.boxes
        image.file = image.file or row.file
        image.split = image.split or row.split
        image.error = image.error or row.error
    if not images:
        raise ParseError("there are no captions")
    return list(images.values())


def format_name_list(names: Sequence[str], max_count: int = 5) -> str:
    """Return the first `max_count` names, quoted, followed by the count of the remaining names."""
    rest = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(map(repr, names[:max_count])) + rest
