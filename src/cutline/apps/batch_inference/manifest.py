"""Record the input files of each part, so that a file stays in its part when other inputs change."""

import base64
import json
import sqlite3
import zlib
from collections.abc import Iterable
from typing import Any

SourceVersions = dict[str, str]
"""The version of each source of a part. A source is the normalized URL of an image file or a shard."""

Manifest = dict[str, str]
"""Maps a unit key to its `SourceVersions`, as `pack_versions` encodes them."""

UNKNOWN_VERSION = ""


def pack_versions(versions: SourceVersions) -> str:
    return base64.b64encode(zlib.compress(json.dumps(versions).encode())).decode()


def unpack_versions(packed: str) -> SourceVersions:
    return dict(json.loads(zlib.decompress(base64.b64decode(packed))))


def normalize_source(url: str) -> str:
    """Escape the bytes of a file name that are not UTF-8, as a Parquet row does."""
    return url.encode(errors="backslashreplace").decode()


def get_source(row: dict[str, Any]) -> str:
    return normalize_source(row.get("shard") or row["file"])


class SourceIndex:
    """Maps a source to its unit key. It is a temporary database, since the sources may not fit in memory."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE sources (source TEXT PRIMARY KEY, key TEXT) WITHOUT ROWID")

    def add_sources(self, key: str, sources: Iterable[str]) -> None:
        rows = ((source, key) for source in sources)
        self._database.executemany("INSERT OR IGNORE INTO sources VALUES (?, ?)", rows)

    def get_key(self, source: str) -> str | None:
        row = self._database.execute("SELECT key FROM sources WHERE source = ?", (source,)).fetchone()
        return row[0] if row else None

    def close(self) -> None:
        self._database.close()
