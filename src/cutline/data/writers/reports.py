"""The formats of `--format`. Each turns a stream of captions into a stream of text."""

import csv
import hashlib
import io
import json
import re
from contextlib import suppress
from pathlib import Path

from cutline.data.caption import Caption
from cutline.text.poetry import LINE_SEPARATOR
from cutline.utils.filesystem import read_optional_bytes

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_COCO_FILE_STEM = re.compile(r"(?:COCO_\w+_)?(0{4}\d{8})")  # A timestamp has no leading zeros.
_PIPELINE_KEYS = ("keyword", "box", "size", "regions")


class ResultWriter:
    """A report is `header`, one entry per image with `separator` between entries, and `footer`."""

    header = separator = footer = ""

    def format_entry(self, caption: Caption) -> str:
        """Return the entry for `caption`, or an empty string if the format cannot represent it."""
        raise NotImplementedError


class TextWriter(ResultWriter):
    """One tab-separated line per caption: the file, the text, and the box or keyword if there is one."""

    def format_entry(self, caption: Caption) -> str:
        if caption.error:
            return ""
        entries = [caption, *caption.alternatives, *caption.regions]
        if caption.regions and caption.box:  # The top-level caption duplicates the first region.
            entries = entries[1:]
        lines = []
        for entry in entries:
            text = entry.text.replace("\n", LINE_SEPARATOR)
            if entry.cut_off:
                text += "..."
            cells = [str(caption.file), text, *_format_subject(entry)]
            lines.append("\t".join(map(escape_control_characters, cells)) + "\n")
        return "".join(lines)


class JsonLinesWriter(ResultWriter):
    def format_entry(self, caption: Caption) -> str:
        return format_json_line(caption.to_row())


class CsvWriter(ResultWriter):
    """One row per image. Alternatives and regions share a cell, one per line."""

    header = "file,caption,logprob,score,cut_off,error,alternatives,subject\r\n"

    def format_entry(self, caption: Caption) -> str:
        alternatives = "\n".join(
            " @ ".join([entry.text, *_format_subject(entry)])
            for entry in (*caption.alternatives, *caption.regions)
        )
        cells = [
            _escape_formula(str(caption.file), prefix="./"),
            _escape_formula(caption.text),
            caption.logprob,
            caption.score,
            "yes" if caption.cut_off else "",
            caption.error,
            _escape_formula(alternatives),
            _escape_formula("".join(_format_subject(caption))),
        ]
        buffer = io.StringIO()
        csv.writer(buffer).writerow(cells)
        return buffer.getvalue()


class CocoWriter(ResultWriter):
    """A results file, as COCO's evaluation tools load it: the best caption of each image."""

    header = "[\n"
    separator = ",\n"
    footer = "\n]\n"

    def __init__(self) -> None:
        self._files_by_id: dict[int, Path] = {}

    def format_entry(self, caption: Caption) -> str:
        if caption.error or caption.file is None:
            return ""
        entry = {
            "image_id": self._assign_id(caption.file),
            "file_name": str(caption.file),
            "caption": caption.text,
        }
        return json.dumps(
            entry | {key: value for key, value in caption.to_row().items() if key in _PIPELINE_KEYS}
        )

    def _assign_id(self, file: Path) -> int | str:
        """Return the number in a COCO file name, or the path if there is none or another file has it."""
        match = _COCO_FILE_STEM.fullmatch(file.stem)
        if match and self._files_by_id.setdefault(int(match[1]), file) == file:
            return int(match[1])
        return str(file)


def get_journal_path(report_path: Path) -> Path:
    return report_path.with_name(f".{report_path.name}.cutline")


def is_unedited_report(path: Path) -> bool:
    """A report's journal lists the SHA-256 digest of each version that Cutline wrote."""
    with suppress(OSError):
        journal = read_optional_bytes(get_journal_path(path))
        return bool(journal) and hashlib.sha256(path.read_bytes()).hexdigest().encode() in journal
    return False


def format_json_line(row: object) -> str:
    """Return `row` as a JSON line. Only control characters and line separators are escaped."""
    return (
        _CONTROL_CHARACTER.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(row, ensure_ascii=False))
        + "\n"
    )


def escape_control_characters(text: str) -> str:
    """Return `text` with backslash escapes for line breaks and terminal control characters."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


def to_bytes(text: str) -> bytes:
    """Encode as UTF-8. Surrogates in file names become escapes, which JSON parsers restore."""
    return text.encode(errors="backslashreplace")


def _format_subject(caption: Caption) -> list[str]:
    """Return a list with the caption's box or keyword, or an empty list if it has neither."""
    if caption.box:
        return [",".join(map(str, caption.box))]
    if caption.keyword:
        return [caption.keyword]
    return []


def _escape_formula(cell: str, prefix: str = "'") -> str:
    """Prepend `prefix` if a spreadsheet would evaluate `cell` as a formula."""
    return prefix + cell if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
