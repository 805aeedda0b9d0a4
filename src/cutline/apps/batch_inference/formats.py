"""Serialize the rows of a part file as Parquet or JSON Lines."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from cutline.data.writers.reports import format_json_line, to_bytes

Row = dict[str, Any]

_STRING_COLUMNS = ("file", "shard", "error")
_CAPTION_COLUMN_TYPES = {
    "caption": pa.string(),
    "logprob": pa.float64(),
    "score": pa.float64(),
    "cut_off": pa.bool_(),
    "keyword": pa.string(),
    "box": pa.list_(pa.int32()),
    "size": pa.list_(pa.int32()),
}
# The schema is explicit, so that parts with and without errors can be read as one table.
_SCHEMA = pa.schema(
    dict.fromkeys(_STRING_COLUMNS, pa.string())
    | _CAPTION_COLUMN_TYPES
    | dict.fromkeys(("alternatives", "regions"), pa.list_(pa.struct(_CAPTION_COLUMN_TYPES)))
)


class PartFormat(NamedTuple):
    encode: Callable[[list[Row]], bytes]
    decode: Callable[[bytes], list[Row]]


def _to_parquet(rows: list[Row]) -> bytes:
    # Parquet strings must be valid UTF-8, which a file name may not be.
    encoded_rows = [
        row | {name: to_bytes(row[name]) for name in _STRING_COLUMNS if row.get(name)} for row in rows
    ]
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(encoded_rows, _SCHEMA), sink, compression="zstd")
    return bytes(sink.getvalue())


def _from_parquet(content: bytes) -> list[Row]:
    return list(pq.ParquetFile(pa.BufferReader(content)).read().to_pylist())


def _to_json_lines(rows: list[Row]) -> bytes:
    return to_bytes("".join(map(format_json_line, rows)))


def _from_json_lines(content: bytes) -> list[Row]:
    return list(map(json.loads, content.splitlines()))


PART_FORMATS = {
    "parquet": PartFormat(_to_parquet, _from_parquet),
    "jsonl": PartFormat(_to_json_lines, _from_json_lines),
}
