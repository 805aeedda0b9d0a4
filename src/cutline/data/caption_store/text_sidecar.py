"""`a.txt` beside `a.jpg`: a caption on each line, in UTF-8, as text-to-image trainers read it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from cutline.data.caption_store.provenance import Provenance
from cutline.data.caption_store.stored_caption import StoredCaption, TextTransform, clean_texts
from cutline.data.file_listing import IMAGE_SUFFIXES
from cutline.data.readers.text_io import MAX_FILE_BYTES, decode_text
from cutline.errors import CutlineError
from cutline.text.poetry import LINE_SEPARATOR
from cutline.utils.filesystem import read_optional_bytes, write_atomically

DEFAULT_SUFFIX = ".txt"

# A YOLO label: a class index, then the numbers of a box, a polygon or keypoints.
_LABEL_LINE = re.compile(r"\d+(?:\.0+)?(?:\s+-?[\d.]+(?:e[-+]?\d+)?){4,}")


def parse_extension(extension: str) -> str:
    """Return the suffix of text sidecars for the `--extension` option."""
    suffix = "." + extension.removeprefix(".")
    if not re.fullmatch(r"\.\w+", suffix) or suffix.lower() in IMAGE_SUFFIXES | {".xmp"}:
        raise CutlineError(f"{extension!r} cannot be the extension of text sidecars")
    return suffix


def list_sidecar_names(image: Path, suffix: str = DEFAULT_SUFFIX) -> list[str]:
    """Return the names that a text sidecar of `image` may have, in order of precedence."""
    return [image.stem + suffix, image.name + suffix, image.stem + suffix.upper()]


def find_text_sidecars(image: Path, suffix: str) -> list[Path]:
    """Return the sidecars that exist, or else the one to create."""
    directory = os.path.dirname(image)  # noqa: PTH120 - pathlib would take most of the time here
    names = list_sidecar_names(image, suffix)
    existing = [name for name in names if os.path.exists(os.path.join(directory, name))]  # noqa: PTH110, PTH118
    paths = [image.with_name(name) for name in existing or names[:1]]
    if len(paths) > 1 and paths[0].samefile(paths[-1]):  # A file system that ignores letter case.
        paths.pop()
    return paths


def read_text_sidecars(image: Path, suffix: str) -> list["TextSidecar"]:
    """Return the sidecars that have content, or else the one that a caption should be written to."""
    sidecars = [TextSidecar(image, path) for path in find_text_sidecars(image, suffix)]
    filled = [sidecar for sidecar in sidecars if sidecar.texts or sidecar.error or sidecar.is_label_file]
    return filled or sidecars[:1]


class TextSidecar(StoredCaption):
    is_writable = True

    def __init__(self, image: Path, file: Path) -> None:
        super().__init__(image, file, "txt")
        self._content = b""
        try:
            if file.stat().st_size > MAX_FILE_BYTES or not file.is_file():
                raise CutlineError(f"this is not a regular file of at most {MAX_FILE_BYTES >> 30} GiB")
            self._content = file.read_bytes()
            self.texts = clean_texts(decode_text(self._content).split("\n"))
            self.raw_value = self._content.decode(errors="surrogateescape")
        except FileNotFoundError:
            pass
        except OSError as error:
            self.error = f"{file}: {error.strerror}"
        except CutlineError as error:
            self.error = f"{file}: {error}"
        self.is_label_file = bool(self.texts) and all(map(_LABEL_LINE.fullmatch, self.texts))
        if self.is_label_file:
            self.texts = ()

    def format_texts(self, texts: Sequence[str]) -> tuple[str, ...]:
        return clean_texts(" ".join(text.replace("\n", LINE_SEPARATOR).split()) for text in texts)

    def write(self, texts: Sequence[str], provenance: Provenance) -> None:
        write_atomically(self.file, "".join(f"{text}\n" for text in texts), self._content)

    def edit_texts(self, transform: TextTransform, provenance: Provenance) -> None:
        lines = [self.transform_text(transform, line) for line in decode_text(self._content).split("\n")]
        write_atomically(self.file, "\n".join(lines).removesuffix("\n") + "\n", self._content)

    def restore_value(self, raw_value: str | None) -> None:
        if raw_value is not None:
            write_atomically(self.file, raw_value.encode(errors="surrogateescape"), self._content)
        elif read_optional_bytes(self.file) == self._content:
            self.file.unlink(missing_ok=True)
