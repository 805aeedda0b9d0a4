"""Read and decode caption files, and add the file name to parse errors."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from cutline.data.readers.captions import ParseError
from cutline.errors import CutlineError

CaptionSource = str | PathLike[str] | Mapping[Any, Any] | Sequence[Any] | Iterator[Any]

MAX_FILE_BYTES = 2 << 30
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES)
METADATA_FILES = ("metadata.jsonl", "metadata.csv")

ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # In order of preference.
# Limits on charset-normalizer's measure of implausible characters. Accents weigh more in a short text: "Été".
MAX_CHAOS = 0.24
MAX_SHORT_TEXT_CHAOS = 0.5
SHORT_TEXT_BYTES = 32
# Accented letters, punctuation and the byte-order mark, which Windows-1252 would read as "Ã©" and the like.
_UTF_8_SEQUENCE = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80|\xef\xbb\xbf")


def read_text(path: Path) -> str:
    with add_error_context(str(path)):
        try:
            if path.stat().st_size > MAX_FILE_BYTES:
                raise ParseError(f"the file exceeds the limit of {MAX_FILE_BYTES >> 30} GiB")
            return decode_text(path.read_bytes())
        except OSError as error:
            raise ParseError(error.strerror) from error


def decode_text(content: bytes) -> str:
    """Decode UTF-8, UTF-16 with a byte-order mark, or Windows-1252, and convert line endings to LF.

    Raises `ParseError` for binary data, and for bytes that are implausible as Windows-1252 text.
    """
    # No threshold here: valid Unicode is accepted whatever it contains, such as a line of symbols.
    matches = from_bytes(content, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    match = min(matches, key=lambda match: ENCODINGS.index(match.encoding), default=None)
    max_chaos = MAX_SHORT_TEXT_CHAOS if len(content) < SHORT_TEXT_BYTES else MAX_CHAOS
    if match is None or (match.encoding == "cp1252" and match.chaos > max_chaos):
        raise ParseError(
            "this is not UTF-8, UTF-16 or Windows-1252 text: it has another encoding, or is damaged. "
            'Save it as UTF-8 ("CSV UTF-8" in Excel)'
        )
    text = str(match)
    if "\0" in text:
        raise ParseError("this is not UTF-8, UTF-16 or Windows-1252 text: it contains null bytes")
    if match.encoding == "cp1252" and _UTF_8_SEQUENCE.search(content):
        raise ParseError("this is UTF-8 text that contains invalid bytes. Repair them, and save it as UTF-8")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\n\ufeff", "\n")  # Concatenated files keep their byte-order marks.


def split_nonempty_lines(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()]


@contextmanager
def add_error_context(source: str) -> Iterator[None]:
    """Re-raise a `ParseError` as a `CutlineError` whose message starts with `source`."""
    try:
        yield
    except ParseError as error:
        raise CutlineError(f"{source}: {error}.") from error
