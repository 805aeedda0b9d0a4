"""Assign items to raters, in rounds. The database stores assignments in the table `turns`.

A round has `IMAGES_PER_ROUND` images, with every system's caption for each. A rater's bias thus affects
all systems equally, and the systems are compared on the same images.
"""

import json
import math
import random
import sqlite3
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cutline.apps.human_eval.questions import PAIRWISE_QUESTION, QUESTIONS
from cutline.apps.human_eval.store import compute_image_digest, open_transaction

IMAGES_PER_ROUND = 10
_ID_BITS = 53  # JavaScript represents integers of this many bits exactly.

# An image stays assignable until it has all its answers, so an abandoned round is also assigned to others.
_LEAST_ASSIGNED_IMAGES_QUERY = """
SELECT image FROM (
    SELECT image, count(turns.id) AS assignment_count, count(answer) AS answer_count,
        total(rater = :rater) AS assigned_to_rater
    FROM items LEFT JOIN turns ON item = items.id GROUP BY items.id
)
GROUP BY image HAVING NOT total(assigned_to_rater) AND min(answer_count) < (SELECT raters_wanted FROM study)
ORDER BY min(assignment_count), min(answer_count), random() LIMIT :image_count
"""
_LEAST_ASSIGNED_ITEMS_QUERY = """
SELECT items.id, image, question, caption, rival FROM items LEFT JOIN turns ON item = items.id
WHERE image IN (SELECT value FROM json_each(?))
GROUP BY items.id ORDER BY count(turns.id), count(answer), random()
"""
_ASSIGNMENT_DETAILS_QUERY = """
SELECT rater, round, place, question, image, jpeg, caption, rival, rival_first
FROM turns JOIN items ON items.id = item JOIN images ON images.id = image WHERE turns.id = ?
"""


class _AssignedItem(NamedTuple):
    id: int
    image_id: int
    question_name: str
    caption: str
    reference_caption: str | None


@dataclass(frozen=True)
class Assignment:
    """One question for one rater. These fields are all that the browser receives."""

    id: int
    """Random, so that a page left open from one study cannot answer in another."""
    image: int
    image_digest: str
    """Part of the image's URL. Every study has an image 1, and a tab reuses the image of a known URL."""
    prompt: str
    choices: list[str]
    captions: list[str]
    position: int
    """Within the round, from 1."""
    round_length: int
    round: int
    max_round_count: int


@dataclass(frozen=True)
class RaterProgress:
    answer_count: int
    last_answered_assignment: Assignment | None


def get_rater_progress(study_path: Path, rater: str) -> RaterProgress:
    with open_transaction(study_path) as db:
        rows = db.execute(
            "SELECT id FROM turns WHERE rater = ? AND answer IS NOT NULL ORDER BY round, place", [rater]
        ).fetchall()
        last_assignment = _load_assignment(db, rows[-1][0]) if rows else None
        return RaterProgress(len(rows), last_assignment)


def get_next_assignment(study_path: Path, rater: str) -> Assignment | None:
    """Return the same assignment until it is answered, or None if `rater` has nothing left to rate."""
    with open_transaction(study_path, writable=True) as db:
        [last_round] = db.execute(
            "SELECT coalesce(max(round), 0) FROM turns WHERE rater = ?", [rater]
        ).fetchone()
        assignment = _find_unanswered_assignment(db, rater, last_round)
        if assignment:
            return assignment
        _assign_round(db, rater, last_round + 1)
        return _find_unanswered_assignment(db, rater, last_round + 1)


def save_answer(study_path: Path, rater: str, assignment_id: int, choice: int) -> bool:
    """Save or replace an answer. Return False if `rater` has no such assignment, or `choice` is invalid."""
    with open_transaction(study_path, writable=True) as db:
        row = db.execute(
            "SELECT question, rival_first FROM turns JOIN items ON items.id = item"
            " WHERE turns.id = ? AND rater = ?",
            [assignment_id, rater],
        ).fetchone()
        if row is None:
            return False
        question_name, is_reference_first = row
        if choice not in QUESTIONS[question_name].choices:
            return False
        answer = choice
        if question_name == PAIRWISE_QUESTION.name and not is_reference_first:
            answer = len(PAIRWISE_QUESTION.choices) + 1 - choice  # Stored as if the reference were A.
        db.execute("UPDATE turns SET answer = ?, answered = datetime() WHERE id = ?", [answer, assignment_id])
        return True


def _find_unanswered_assignment(db: sqlite3.Connection, rater: str, round_number: int) -> Assignment | None:
    row = db.execute(
        "SELECT id FROM turns WHERE rater = ? AND round = ? AND answer IS NULL ORDER BY place",
        [rater, round_number],
    ).fetchone()
    return _load_assignment(db, row[0]) if row else None


def _load_assignment(db: sqlite3.Connection, assignment_id: int) -> Assignment:
    row = db.execute(_ASSIGNMENT_DETAILS_QUERY, [assignment_id]).fetchone()
    rater, round_number, position, question_name, image_id, jpeg, caption, reference, is_reference_first = row
    captions = [caption]
    if reference is not None:
        captions.insert(0 if is_reference_first else 1, reference)
    [round_length] = db.execute(
        "SELECT count(*) FROM turns WHERE rater = ? AND round = ?", [rater, round_number]
    ).fetchone()
    [image_count] = db.execute("SELECT max(id) FROM images").fetchone()
    question = QUESTIONS[question_name]
    return Assignment(
        id=assignment_id,
        image=image_id,
        image_digest=compute_image_digest(jpeg),
        prompt=question.prompt,
        choices=list(question.choices.values()),
        captions=captions,
        position=position,
        round_length=round_length,
        round=round_number,
        max_round_count=max(round_number, math.ceil(image_count / IMAGES_PER_ROUND)),
    )


def _assign_round(db: sqlite3.Connection, rater: str, round_number: int) -> None:
    image_rows = db.execute(_LEAST_ASSIGNED_IMAGES_QUERY, {"rater": rater, "image_count": IMAGES_PER_ROUND})
    image_ids = [image_id for (image_id,) in image_rows]
    items = [_AssignedItem(*row) for row in db.execute(_LEAST_ASSIGNED_ITEMS_QUERY, [json.dumps(image_ids)])]
    # A rater gets each reference in one pair only: repeating it would reveal that a person wrote it.
    selected_items: dict[object, _AssignedItem] = {}
    for item in items:
        key = item.id if item.reference_caption is None else (item.image_id, item.reference_caption)
        selected_items.setdefault(key, item)
    for position, item in enumerate(_order_items(list(selected_items.values())), start=1):
        is_reference_first = item.reference_caption is not None and random.random() < 0.5
        db.execute(
            "INSERT INTO turns (id, rater, round, place, item, rival_first) VALUES (?, ?, ?, ?, ?, ?)",
            [random.getrandbits(_ID_BITS), rater, round_number, position, item.id, is_reference_first],
        )


def _order_items(items: list[_AssignedItem]) -> list[_AssignedItem]:
    """Group `items` by question, in random order within a group, so that recall reveals no author.

    Pairs normally come first: later, the one caption that the rater has not seen would be the reference.
    An image's only reference is both in a pair and a single caption, so its pair comes last: earlier, a
    single caption that was not in the pair would be a machine's.
    """
    single_captions = {(item.image_id, item.caption) for item in items if item.reference_caption is None}

    def get_group_index(item: _AssignedItem) -> int:
        if (item.image_id, item.reference_caption) in single_captions:
            return len(QUESTIONS)
        return list(QUESTIONS).index(item.question_name)

    return sorted(random.sample(items, len(items)), key=get_group_index)
