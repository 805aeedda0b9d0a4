"""One writer for each format of a run's report."""

from pathlib import Path

from cutline.data.writers.html_gallery import HtmlWriter
from cutline.data.writers.reports import CocoWriter, CsvWriter, JsonLinesWriter, ResultWriter, TextWriter
from cutline.errors import ImageError

_WRITERS_BY_FORMAT = {
    "text": TextWriter,
    "jsonl": JsonLinesWriter,
    "csv": CsvWriter,
    "coco": CocoWriter,
    "html": HtmlWriter,
}
_FORMATS_BY_SUFFIX = {".jsonl": "jsonl", ".csv": "csv", ".json": "coco", ".html": "html", ".htm": "html"}


def create_result_writer(format_name: str | None, output_path: Path | None) -> ResultWriter:
    """Return the writer for `format_name`, or if that is None, for the suffix of `output_path`."""
    suffix = output_path.suffix.lower() if output_path else ""
    return _WRITERS_BY_FORMAT[format_name or _FORMATS_BY_SUFFIX.get(suffix, "text")]()


def try_read_tags(image: Path | None) -> list[str] | ImageError:
    """Return the image's XMP keywords, or the error from reading them."""
    from cutline.data.xmp import read_tags  # Needs the xmp extra.

    try:
        return read_tags(image) if image else []
    except ImageError as error:
        return error
