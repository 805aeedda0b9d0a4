"""Files that hold images together with their captions: Parquet, and WebDataset's tar archives."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from cutline.data.readers.captions import CaptionedImage, ParseError, format_name_list
from cutline.data.readers.columns import CaptionRole, find_columns
from cutline.data.readers.json_formats import parse_json, read_json_data
from cutline.data.readers.tar import LINK_ERROR
from cutline.data.readers.text_io import add_error_context
from cutline.data.readers.webdataset import iterate_images, read_samples

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")

_ROW_BATCH_SIZE = 16
_IMAGE_COLUMNS = ("image", "img", "jpg", "jpeg", "png", "webp", "bytes")


@dataclass(frozen=True, eq=False)
class _Shard:
    path: Path
    iterate_images: Callable[[], Iterator[bytes]]


@dataclass(frozen=True, slots=True)
class ShardImage:
    """An image inside a shard. Shards are streams: sequential reads are fast, and random access is slow."""

    shard: _Shard
    index: int

    def read_bytes(self) -> bytes:
        with add_error_context(str(self.shard.path)):
            return _get_cursor(self.shard).read_image(self.index)


class _ShardCursor:
    def __init__(self, shard: _Shard) -> None:
        self._shard = shard
        self._iterator = shard.iterate_images()
        self._next_index = 0

    def read_image(self, index: int) -> bytes:
        if index < self._next_index:
            self._iterator = self._shard.iterate_images()
            self._next_index = 0
        image = next(islice(self._iterator, index - self._next_index, None), None)
        self._next_index = index + 1
        if image is None:
            raise ParseError("the file changed while it was being read")
        return image


_get_cursor = lru_cache(maxsize=1)(_ShardCursor)  # One shard is open at a time.


def is_shard(path: Path) -> bool:
    return path.name.lower().endswith((".parquet", *TAR_SUFFIXES))


def read_shard(path: Path, role: CaptionRole) -> Iterator[CaptionedImage]:
    return _read_parquet(path, role) if path.suffix.lower() == ".parquet" else _read_tar(path, role)


def _read_parquet(path: Path, role: CaptionRole) -> Iterator[CaptionedImage]:
    with _open_parquet(path) as file:
        binary_columns = [column.path for column in file.schema if _is_binary_column(column)]
        other_columns = [column.path for column in file.schema if column.path not in binary_columns]
        rows = file.read(
            list(dict.fromkeys(name.partition(".list.")[0] for name in other_columns))
        ).to_pylist()
    named_columns = [name for name in binary_columns if name.partition(".")[0].lower() in _IMAGE_COLUMNS]
    image_columns = named_columns or binary_columns
    if len(image_columns) > 1:
        raise ParseError(f"any of {format_name_list(image_columns)} could hold the images")
    column = image_columns[0].partition(".")[0] if image_columns else ""
    shard = _Shard(path, partial(_iterate_parquet_images, path, column))
    if not (image_columns and any(shard.iterate_images())):  # The rows refer to external image files.
        names = ({column: row[column].get("path")} if row.get(column) else {} for row in rows)
        yield from read_json_data([row | name for row, name in zip(rows, names, strict=True)], role)
        return
    for index, row in enumerate(rows):
        file_name = (row.pop(column, None) or {}).get("path")
        columns = find_columns(tuple(row), role)
        if not columns.captions:
            raise ParseError(
                f"expected a column such as 'caption' or 'text'; found {format_name_list(list(row), 8)}"
            )
        # File names in Parquet are often missing or identical, so the row number identifies the image.
        image = replace(columns, id=len(row)).parse_row([*row.values(), f"{path}, row {index + 1}"])
        yield replace(image, file=image.file or file_name, stored_image=ShardImage(shard, index))


def _is_binary_column(column: Any) -> bool:
    return bool(column.physical_type == "BYTE_ARRAY" and column.logical_type.type == "NONE")


def _iterate_parquet_images(path: Path, column: str) -> Iterator[bytes]:
    with _open_parquet(path) as file:
        for batch in file.iter_batches(_ROW_BATCH_SIZE, columns=[column]):
            for cell in batch[column].to_pylist():
                yield (cell.get("bytes") if isinstance(cell, dict) else cell) or b""


@contextmanager
def _open_parquet(path: Path) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise ParseError("reading Parquet needs an extra: pip install 'cutline[parquet]'") from error
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        raise ParseError(f"not a valid Parquet file ({error})") from error


def _read_tar(path: Path, role: CaptionRole) -> Iterator[CaptionedImage]:
    shard = _Shard(path, partial(_iterate_tar_images, path))
    occurrences: Counter[str] = Counter()
    for sample in read_samples(path, role):
        occurrences[sample.name] += 1
        image_id = f"{path}: {sample.name}"
        if occurrences[sample.name] > 1:
            image_id += f" ({occurrences[sample.name]})"
        with add_error_context(f"{path}: the JSON of {sample.name}"):
            row = parse_json(sample.json)
            row = row if isinstance(row, dict) else {"caption": row}
            columns = replace(find_columns(tuple(row), role), id=len(row), file=None, directory=None)
            image = columns.parse_row([*row.values(), image_id])
        image = replace(image, file=sample.name, stored_image=ShardImage(shard, sample.image_index))
        if sample.is_link:
            yield replace(image, captions=[], error=LINK_ERROR)
        else:
            yield replace(image, captions=sample.captions or image.captions)


def _iterate_tar_images(path: Path) -> Iterator[bytes]:
    return (b"" if member.is_link else member.read_bytes() for member in iterate_images(path))
