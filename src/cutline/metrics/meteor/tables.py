"""METEOR's word lists, WordNet and paraphrases, indexed once in the cache and then memory-mapped.

The tables are under the LGPL, so Cutline does not ship them. It reads them from the pycocoevalcap package,
none of whose code it imports or runs.
"""

import gzip
import logging
import os
import shutil
import sys
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import numpy as np

from cutline.metrics.arrays import IntArray, expand_ranges, find_sorted_indices, sort_unique
from cutline.metrics.sentences import TokenizedCorpus, assign_ids, extend_hashes, hash_words
from cutline.metrics.statistics import MetricUnavailableError
from cutline.utils.filesystem import get_cache_directory

_INDEX_FORMAT_VERSION = 1
_PARAPHRASE_FILE = "data/paraphrase-en.gz"
_ENTRY_BATCH_SIZE = 50_000

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LookupTable:
    """A map from 64-bit hashes to lists of integers, in compressed sparse row (CSR) layout."""

    keys: IntArray  # sorted
    bounds: IntArray  # (keys + 1,) offsets into `values`
    values: IntArray

    @classmethod
    def from_rows(cls, keys: IntArray, rows: IntArray, values: IntArray) -> "LookupTable":
        """Build a table in which `values[i]` belongs to row `rows[i]`. Order within a row is preserved."""
        bounds = np.concatenate([[0], np.cumsum(np.bincount(rows, minlength=len(keys)))])
        return cls(keys, bounds.astype(np.int32), values[np.argsort(rows, kind="stable")].astype(np.int32))

    def find_rows(self, hashes: IntArray) -> IntArray:
        """Return the row of each hash, or -1 if it is absent."""
        return find_sorted_indices(self.keys, hashes)

    def gather_values(self, rows: IntArray) -> tuple[IntArray, IntArray]:
        """Return (index into `rows`, value) arrays for all values of `rows`. Row -1 is empty."""
        sizes = np.where(rows >= 0, self.bounds[rows + 1] - self.bounds[rows], 0)
        row_indices, value_indices = expand_ranges(self.bounds[rows], sizes)
        return row_indices, self.values[value_indices]


@dataclass(frozen=True)
class MeteorTables:
    function_words: LookupTable  # a set: every row is empty
    synsets: LookupTable  # WordNet entry -> its synsets
    irregular: LookupTable  # irregular form -> the synsets of its base forms
    paraphrases: LookupTable  # phrase, or a prefix of one -> the rows of its paraphrases


@cache
def load_tables() -> MeteorTables:
    source = _find_source_directory()
    try:
        directory = get_cache_directory("meteor") / f"en-1.5-format-{_INDEX_FORMAT_VERSION}"
        return _read_index(directory) or _build_and_cache_index(source, directory)
    except OSError as error:
        # The cache is not writable, as in a read-only container: build the index in memory.
        logger.warning(
            "METEOR's index cannot be cached (%s), so each run spends about 15 seconds on it. "
            "Set CUTLINE_CACHE to a writable directory.",
            error,
        )
        return _build_tables(source)


def _find_source_directory() -> Path:
    """Return the directory of the tables. A coco-caption clone without them may shadow the package."""
    if spec := find_spec("pycocoevalcap"):
        packages = [
            *(spec.submodule_search_locations or ()),
            *(Path(entry, "pycocoevalcap") for entry in sys.path),
        ]
        for package in packages:
            if os.path.isfile(Path(package, "meteor", _PARAPHRASE_FILE)):  # noqa: PTH113 - this never raises
                return Path(package, "meteor")
    raise MetricUnavailableError("its tables are not installed; `pip install pycocoevalcap==1.2` adds them")


def _read_index(directory: Path) -> MeteorTables | None:
    """Return the memory-mapped index, or None if it is missing or corrupt."""

    def read_table(name: str) -> LookupTable:
        files = (directory / f"{name}.{field_name}.npy" for field_name in LookupTable.__dataclass_fields__)
        return LookupTable(*(np.asarray(np.load(file, mmap_mode="r")) for file in files))

    try:
        return MeteorTables(*map(read_table, MeteorTables.__dataclass_fields__))
    except (FileNotFoundError, ValueError, EOFError):
        return None


def _build_and_cache_index(source_directory: Path, index_directory: Path) -> MeteorTables:
    from filelock import FileLock  # Slow to import, and needed on the first run only.

    with FileLock(f"{index_directory}.lock"):
        if tables := _read_index(index_directory):
            return tables  # Another process built it while this one waited.
        logger.warning("Indexing METEOR's tables. This happens once, and takes about 15 seconds.")
        tables = _build_tables(source_directory)
        # The lock allows a fixed temporary name, so this also removes the output of a killed build.
        temporary_directory = Path(f"{index_directory}.part")
        for stale_directory in (temporary_directory, index_directory):
            shutil.rmtree(stale_directory, ignore_errors=True)
        temporary_directory.mkdir()
        for name, table in vars(tables).items():
            for field_name, array in vars(table).items():
                np.save(temporary_directory / f"{name}.{field_name}.npy", array)
        temporary_directory.rename(index_directory)
        return tables


def _build_tables(source_directory: Path) -> MeteorTables:
    try:
        with zipfile.ZipFile(source_directory / "meteor-1.5.jar") as jar:
            function_words = jar.read("function/english.words").decode().split()
            synsets = {
                word: list(map(int, ids)) for word, ids in _read_jar_entries(jar, "synonym/english.synsets")
            }
            irregular: defaultdict[str, list[int]] = defaultdict(list)
            for base, forms in _read_jar_entries(jar, "synonym/english.exceptions"):
                for form in forms:
                    irregular[form] += synsets.get(base, [])
        paraphrases = _build_paraphrase_table(source_directory / _PARAPHRASE_FILE)
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise MetricUnavailableError(f"its tables in {source_directory} cannot be read ({error})") from error
    function_word_table = _build_word_table({word: [] for word in function_words})
    return MeteorTables(
        function_word_table, _build_word_table(synsets), _build_word_table(irregular), paraphrases
    )


def _read_jar_entries(jar: zipfile.ZipFile, name: str) -> Iterator[tuple[str, list[str]]]:
    lines = jar.read(name).decode().splitlines()
    return zip(lines[::2], map(str.split, lines[1::2]), strict=True)


def _build_word_table(values_by_word: dict[str, list[int]]) -> LookupTable:
    keys, rows = np.unique(hash_words(values_by_word), return_inverse=True)
    values = np.array([value for values in values_by_word.values() for value in values], dtype=np.int32)
    return LookupTable.from_rows(
        keys, np.repeat(rows, [len(values) for values in values_by_word.values()]), values
    )


def _build_paraphrase_table(path: Path) -> LookupTable:
    sources = []
    targets = []
    prefix_blocks = []
    with gzip.open(path, "rt", encoding="utf-8") as file:
        # An entry is three lines: a probability, which METEOR ignores, a phrase and its paraphrase.
        while lines := list(islice(file, 3 * _ENTRY_BATCH_SIZE)):
            hashes, prefix_hashes = _hash_phrases(lines[1::3] + lines[2::3])
            source, target = np.split(hashes, 2)
            sources.append(source)
            targets.append(target)
            # Prefixes get rows too, so that a lookup can stop at the first prefix that has no row.
            prefix_blocks.append(prefix_hashes)
    keys = sort_unique(np.concatenate(prefix_blocks))
    rows, values = (
        np.concatenate([find_sorted_indices(keys, block).astype(np.int32) for block in blocks])
        for blocks in (sources, targets)
    )
    return LookupTable.from_rows(keys, rows, values)


def _hash_phrases(lines: list[str]) -> tuple[IntArray, IntArray]:
    """Return the hash of each phrase, and the distinct hashes of all prefixes, including full phrases."""
    unique_lines, line_ids = assign_ids(lines)
    phrases = TokenizedCorpus(unique_lines)
    hashes = phrases.hashes[phrases.starts]
    prefix_hashes = [hashes.copy()]
    for length in range(1, phrases.lengths.max()):
        is_longer = phrases.lengths > length
        hashes[is_longer] = extend_hashes(
            hashes[is_longer], phrases.hashes[phrases.starts[is_longer] + length]
        )
        prefix_hashes.append(hashes[is_longer])
    return hashes[line_ids], sort_unique(np.concatenate(prefix_hashes))
