"""The study file: one SQLite database with the images, the captions and every answer.

The schema's names are part of the file format. Some differ from the Python names:

    turns                   assignments; `place` is the position in the round
    items.rival             the reference caption of a pairwise item
    authors                 the systems that generated each item's caption
    study.raters_wanted     raters per item
"""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from cutline.apps.human_eval.questions import QUESTIONS, Question, RatedCaption
from cutline.data.writers.reports import to_bytes
from cutline.errors import CutlineError
from cutline.utils.filesystem import replace_atomically

FORMAT_VERSION = 1
"""Ratings cannot be regenerated, so a release that increments this must still open every earlier format."""

LOCK_TIMEOUT_SECONDS = 30

_APPLICATION_ID = int.from_bytes(b"CutR")
_SCHEMA = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE study (raters_wanted INTEGER NOT NULL);
CREATE TABLE systems (id INTEGER PRIMARY KEY, name TEXT NOT NULL);
CREATE TABLE images (id INTEGER PRIMARY KEY, name TEXT NOT NULL, jpeg BLOB NOT NULL);
CREATE TABLE items (
    id INTEGER PRIMARY KEY, image INTEGER NOT NULL REFERENCES images, question TEXT NOT NULL,
    caption TEXT NOT NULL, rival TEXT
);
CREATE TABLE authors (
    item INTEGER NOT NULL REFERENCES items, system INTEGER NOT NULL REFERENCES systems,
    PRIMARY KEY (item, system)
);
CREATE TABLE turns (
    id INTEGER PRIMARY KEY, rater TEXT NOT NULL, round INTEGER NOT NULL, place INTEGER NOT NULL,
    item INTEGER NOT NULL REFERENCES items, rival_first INTEGER NOT NULL, answer INTEGER, answered TEXT,
    UNIQUE (item, rater)
);
CREATE INDEX rounds ON turns (rater, round);
CREATE VIEW ratings AS
    SELECT rater, question, images.name AS image, systems.name AS system, caption, rival, answer, answered
    FROM turns JOIN items ON items.id = turns.item JOIN images ON images.id = items.image
    JOIN authors ON authors.item = items.id JOIN systems ON systems.id = authors.system
    WHERE answer IS NOT NULL;
"""


class StudyFileError(CutlineError):
    """The study file cannot be read or written. The message names the file, so it is not for raters."""


class StudyItem(NamedTuple):
    """One question on one caption. Systems that generated identical captions share an item."""

    question: Question
    caption: str
    reference_caption: str | None  # Set only for the pairwise question.
    system_ids: list[int]


class StudyImage(NamedTuple):
    name: str
    jpeg: bytes
    items: list[StudyItem]


class Ratings(NamedTuple):
    rated_captions: list[RatedCaption]
    systems: list[str]
    answer_counts_by_rater: Mapping[str, int] | None = None
    """None if the raters are unknown, as in Flickr8k."""
    completion_counts: tuple[int, int] | None = None
    """The number of items that have all their answers, and the total number of items."""


def create_database(
    path: Path, systems: Iterable[str], images: Iterable[StudyImage], raters_per_item: int
) -> None:
    with (
        replace_atomically(path) as temporary_path,
        _wrap_database_errors(path),
        closing(sqlite3.connect(temporary_path)) as db,
        db,
    ):
        db.executescript(f"BEGIN; {_SCHEMA}")
        db.execute("INSERT INTO study VALUES (?)", [raters_per_item])
        db.executemany("INSERT INTO systems VALUES (?, ?)", enumerate(map(_escape_non_utf8, systems)))
        for name, jpeg, items in images:
            image_row = (_escape_non_utf8(name), jpeg)
            image_id = db.execute("INSERT INTO images VALUES (NULL, ?, ?)", image_row).lastrowid
            for item in items:
                item_row = (image_id, item.question.name, item.caption, item.reference_caption)
                item_id = db.execute("INSERT INTO items VALUES (NULL, ?, ?, ?, ?)", item_row).lastrowid
                author_rows = [(item_id, system_id) for system_id in item.system_ids]
                db.executemany("INSERT INTO authors VALUES (?, ?)", author_rows)


def is_database(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(16) == b"SQLite format 3\0"


@contextmanager
def open_transaction(path: Path, *, writable: bool = False) -> Iterator[sqlite3.Connection]:
    """Yield a connection. Its transaction is committed when the block ends, or rolled back on an error."""
    not_study_error = StudyFileError(f"{path}: this is not a study. Create one with `cutline rate new`.")
    if not is_database(path):
        raise not_study_error
    uri = f"{path.resolve().as_uri()}?mode=rw"
    with (
        _wrap_database_errors(path),
        closing(sqlite3.connect(uri, timeout=LOCK_TIMEOUT_SECONDS, uri=True)) as db,
        db,
    ):
        if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise not_study_error
        if db.execute("PRAGMA user_version").fetchone()[0] > FORMAT_VERSION:
            raise StudyFileError(
                f"{path}: a later release of Cutline created this study. Upgrade to open it."
            )
        db.execute("BEGIN IMMEDIATE" if writable else "BEGIN")
        yield db


def check_writable(path: Path) -> None:
    with open_transaction(path, writable=True) as db:
        db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        db.rollback()


def read_jpeg(path: Path, image_id: int) -> bytes | None:
    with open_transaction(path) as db:
        row = db.execute("SELECT jpeg FROM images WHERE id = ?", [image_id]).fetchone()
        return row[0] if row else None


def compute_image_digest(jpeg: bytes) -> str:
    return hashlib.sha256(jpeg).hexdigest()


def read_study(path: Path) -> Ratings:
    with open_transaction(path) as db:
        system_names = dict(db.execute("SELECT id, name FROM systems ORDER BY id"))
        system_ids_by_item = _group_by_key(db.execute("SELECT item, system FROM authors"))
        answers_by_item = _group_by_key(
            db.execute("SELECT item, answer FROM turns WHERE answer IS NOT NULL ORDER BY rater")
        )
        answer_counts_by_rater = dict(
            db.execute("SELECT rater, count(*) FROM turns WHERE answer IS NOT NULL GROUP BY rater")
        )
        [raters_per_item] = db.execute("SELECT raters_wanted FROM study").fetchone()
        item_rows = db.execute(
            "SELECT items.id, question, name, caption FROM items JOIN images ON images.id = image ORDER BY 1"
        ).fetchall()
    rated_captions = []
    for item_id, question_name, image_name, caption in item_rows:
        if item_id in answers_by_item:
            systems = tuple(system_names[system_id] for system_id in system_ids_by_item[item_id])
            answers = tuple(answers_by_item[item_id])
            rated_captions.append(
                RatedCaption(QUESTIONS[question_name], image_name, caption, systems, answers)
            )
    complete_item_count = sum(len(answers) >= raters_per_item for answers in answers_by_item.values())
    completion_counts = (complete_item_count, len(system_ids_by_item))
    return Ratings(rated_captions, list(system_names.values()), answer_counts_by_rater, completion_counts)


def _group_by_key(rows: Iterable[tuple[int, int]]) -> dict[int, list[int]]:
    groups: dict[int, list[int]] = {}
    for key, value in rows:
        groups.setdefault(key, []).append(value)
    return groups


def _escape_non_utf8(name: str) -> str:
    """SQLite requires valid UTF-8, which a file name need not be."""
    return to_bytes(name).decode()


@contextmanager
def _wrap_database_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise StudyFileError(f"{path}: {error}") from error
