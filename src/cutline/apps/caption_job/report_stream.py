"""A report on standard output, a pipe or a device."""

from contextlib import nullcontext
from typing import BinaryIO

from tqdm import tqdm

from cutline.data.caption import Caption
from cutline.data.writers.reports import ResultWriter, to_bytes


class ReportStream:
    def __init__(self, stream: BinaryIO, writer: ResultWriter) -> None:
        self._stream = stream
        self._writer = writer
        self._has_started = False

    def add_row(self, caption: Caption) -> None:
        if entry := self._writer.format_entry(caption):
            self._write_text((self._writer.separator if self._has_started else self._writer.header) + entry)
            self._has_started = True

    def close(self) -> None:
        self._write_text(
            self._writer.footer if self._has_started else self._writer.header + self._writer.footer
        )

    def _write_text(self, text: str) -> None:
        with tqdm.external_write_mode() if self._stream.isatty() else nullcontext():
            self._stream.write(to_bytes(text))
            self._stream.flush()
