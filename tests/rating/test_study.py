import json
import shutil
import sqlite3
import tarfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from cutline.apps.human_eval import store
from cutline.apps.human_eval.assignment import get_next_assignment, save_answer
from cutline.apps.human_eval.normalization import normalize_typography
from cutline.apps.human_eval.questions import (
    AUTHORSHIP_QUESTION,
    DESCRIPTIVENESS_QUESTION,
    PAIRWISE_QUESTION,
    QUESTIONS,
)
from cutline.cli.rate import _QUESTION_NAMES

SCORES = {"poor": 1, "good": 3, "human": 4}


def get_author(caption):
    return caption.split()[1]


def choose_answer(assignment):
    scores = [SCORES[get_author(caption)] for caption in assignment.captions]
    if assignment.prompt == DESCRIPTIVENESS_QUESTION.prompt:
        return scores[0]
    if assignment.prompt == AUTHORSHIP_QUESTION.prompt:
        return 2 if scores[0] == SCORES["human"] else 1
    # In a pair, a poor caption loses, and any other two are equally good.
    if scores[0] == SCORES["poor"]:
        return 3
    return 1 if scores[1] == SCORES["poor"] else 2


def answer_assignments(study_path, rater, max_count=1000):
    """Answer up to `max_count` assignments as `rater`, and return them."""
    assignments = []
    while len(assignments) < max_count:
        assignment = get_next_assignment(study_path, rater)
        if assignment is None:
            break
        assert save_answer(study_path, rater, assignment.id, choose_answer(assignment))
        assignments.append(assignment)
    return assignments


def run_query(study_path, statement):
    with closing(sqlite3.connect(study_path)) as db, db:
        return db.execute(statement).fetchall()


def get_means(report):
    return {
        question["name"]: {system["name"]: system["mean"]["value"] for system in question["systems"]}
        for question in json.loads(report.stdout)["questions"]
    }


@pytest.mark.parametrize(
    "variants",
    [
        [
            "a mans t shirt isnt red",
            "A man\u2019s T-shirt isn\u2019t red.",
            "a man 's t - shirt is n't red .",
        ],
        ["a mans hat", "a man ' s hat", ' "A MAN\'S\nhat!" ', "a man's -LRB- hat -RRB-", "A man's (hat)..."],
        ["café at 10:30 3.5 % off", "Cafe\u0301 at 10:30, 3.5% off"],
        ["一只狗在跑", "一 只 狗 在 跑 。", "一只狗\uff0c在跑"],
        ["एक कुत्ता", "एक कुत्ता।"],
        ["a sign says m and stop", "A sign says 'M' and 'stop'."],
    ],
)
def test_normalization_removes_typographic_differences(variants):
    assert set(map(normalize_typography, variants)) == {variants[0]}


def test_command_offers_every_question():
    assert set(_QUESTION_NAMES) == set(QUESTIONS)


def test_pairwise_answer_is_attributed_for_either_order(create_study, run_rate):
    study_path = create_study(10)
    pairs = [
        assignment.captions
        for assignment in answer_assignments(study_path, "ann")
        if assignment.prompt == PAIRWISE_QUESTION.prompt
    ]
    sides = {
        get_author(first) == "human" for first, second in pairs if get_author(first) != get_author(second)
    }
    assert sides == {True, False}
    assert get_means(run_rate("report --json")) == {
        "describes": {"alpha": 3, "beta": 1, "people": 4},
        "person": {"alpha": 0, "beta": 0, "people": 1},
        "as-good": {"alpha": 1, "beta": 0, "people": 1},
    }


def test_item_order_is_random_per_rater(create_study):
    study_path = create_study(10, "--ask describes")
    ann, bob = (
        [assignment.captions[0] for assignment in answer_assignments(study_path, rater)]
        for rater in ("ann", "bob")
    )
    assert ann != bob and sorted(ann) == sorted(bob)
    authors_by_triple = [set(map(get_author, ann[offset : offset + 3])) for offset in range(0, 30, 3)]
    assert min(map(len, authors_by_triple)) < 3


def test_pairs_precede_single_captions(create_study):
    prompts = [
        assignment.prompt
        for assignment in answer_assignments(
            create_study(1, "--ask describes --ask person --ask as-good"), "ann"
        )
    ]
    assert prompts == [
        question.prompt
        for question in (PAIRWISE_QUESTION, AUTHORSHIP_QUESTION, DESCRIPTIVENESS_QUESTION)
        for _ in range(3)
    ]


@pytest.mark.parametrize(("reference_count", "pair_count"), [(5, 3), (2, 1), (1, 1)])
def test_pairs_never_repeat_caption(create_study, reference_count, pair_count):
    study_path = create_study(2, "--ask as-good --raters 1", reference_count)
    shown_captions = [
        caption for assignment in answer_assignments(study_path, "ann") for caption in assignment.captions
    ]
    assert len(shown_captions) == len(set(shown_captions)) == 2 * 2 * pair_count
    answer_assignments(study_path, "bob")
    answer_assignments(study_path, "cy")
    ratings = store.read_study(study_path)
    assert ratings.completion_counts[0] == ratings.completion_counts[1]
    assert any("people" in rated_caption.systems for rated_caption in ratings.rated_captions) == (
        reference_count > 1
    )


def test_identical_captions_share_one_item(write_inputs, run_rate):
    write_inputs(1)
    Path("beta.csv").write_text("file,caption\n0.jpg,a good view of 0\n")
    run_rate("new alpha.jsonl beta.csv refs.txt --ask describes")
    assert len(answer_assignments(Path("study.db"), "ann")) == 2
    assert get_means(run_rate("report --json")) == {"describes": {"alpha": 3, "beta": 3, "people": 4}}


def test_rounds_balance_images_and_systems(create_study):
    study_path = create_study(20, "--ask describes --raters 1")
    get_next_assignment(study_path, "inactive rater")
    ann = answer_assignments(study_path, "ann", max_count=30)
    bob = answer_assignments(study_path, "bob")
    for assignments in (ann, bob):
        assert Counter(get_author(assignment.captions[0]) for assignment in assignments) == {
            "good": 10,
            "poor": 10,
            "human": 10,
        }
    assert len({assignment.image for assignment in ann + bob}) == 20
    assert get_next_assignment(study_path, "ann") is get_next_assignment(study_path, "cy") is None


def test_assignment_belongs_to_rater_and_accepts_new_answer(create_study):
    study_path = create_study(1, "--ask describes")
    assignment = get_next_assignment(study_path, "ann")
    assert not save_answer(study_path, "bob", assignment.id, 1) and not save_answer(
        study_path, "ann", assignment.id, 5
    )
    assert get_next_assignment(study_path, "ann") == assignment
    assert save_answer(study_path, "ann", assignment.id, 1) and save_answer(
        study_path, "ann", assignment.id, 2
    )
    assert run_query(study_path, "SELECT rater, caption, answer FROM ratings") == [
        ("ann", assignment.captions[0], 2)
    ]


def test_assignment_id_is_invalid_in_other_study(create_study, run_rate):
    first = create_study(1)
    second = Path("second.db")
    run_rate("new beta.csv refs.txt --out second.db")
    get_next_assignment(second, "ann")
    assert not save_answer(second, "ann", get_next_assignment(first, "ann").id, 1)


def test_seed_determines_sample(write_inputs, run_rate):
    write_inputs(12)
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        run_rate(f"new alpha.jsonl refs.txt --out {name} --sample 4 --seed {seed}")
    first, repeated, other_seed = (run_query(name, "SELECT name FROM images") for name in "abc")
    assert first == repeated != other_seed and len(first) == 4


def test_new_skips_and_names_unreadable_images(write_inputs, run_rate):
    write_inputs(3)
    Path("1.jpg").write_text("not an image")
    assert "1.jpg: not an image" in run_rate("new alpha.jsonl refs.txt", exit_code=1).stderr
    assert sorted(run_query("study.db", "SELECT name FROM images")) == [("0.jpg",), ("2.jpg",)]

    Path("0.jpg").unlink()
    Path("2.jpg").unlink()
    original_files = set(Path().iterdir())
    assert (
        "none of its images can be read"
        in run_rate("new alpha.jsonl refs.txt --out b.db", exit_code=2).stderr
    )
    assert set(Path().iterdir()) == original_files


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("new beta.csv refs.txt", "never replaces"),
        ("new beta.csv refs.txt --out alpha.jsonl", "never replaces"),
        ("new study.db beta.csv refs.txt --out new.db", "study.db: this is a database"),
        ("new people.csv refs.txt --out new.db", "Rename this file"),
        ("serve alpha.jsonl", "alpha.jsonl: this is not a study"),
        ("serve other.db", "other.db: this is not a study"),
        ("report other.db", "other.db: this is not a study"),
        ("report alpha.jsonl", "alpha.jsonl: this is not a study, and line 1"),
        ("report later.db", "later.db: a later release"),
        ("report half.db", "half.db: database disk image is malformed"),
        ("report --plot study.db --overwrite", "the study itself"),
    ],
)
def test_commands_reject_wrong_file_and_change_nothing(create_study, run_rate, arguments, message):
    study_path = create_study(1)
    run_query("other.db", "CREATE TABLE turns (id)")
    run_query(shutil.copy(study_path, "later.db"), f"PRAGMA user_version = {store.FORMAT_VERSION + 1}")
    Path("half.db").write_bytes(study_path.read_bytes()[:9000])
    shutil.copy("beta.csv", "people.csv")
    original_files = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in run_rate(arguments, exit_code=2).stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == original_files


def test_format_1_study_opens_and_resumes(tmp_path, run_rate):
    """Never regenerate format-1.db: it represents the studies that users already have."""
    study_path = Path(shutil.copy(Path(__file__).with_name("format-1.db"), tmp_path))
    report = run_rate(f"report {study_path} --json")
    assert json.loads(report.stdout)["raters"] == {"ann": 18, "bob": 4}
    assert get_next_assignment(study_path, "bob").position == 5
    assert (
        len(answer_assignments(study_path, "bob")) == 14 and len(answer_assignments(study_path, "cy")) == 18
    )
    assert store.read_jpeg(study_path, 1).startswith(b"\xff\xd8")
    expected = {
        "describes": {"alpha": 3, "beta": 1, "people": 4},
        "person": {"alpha": 0, "beta": 0, "people": 1},
        "as-good": {"alpha": 1, "beta": 0, "people": 1},
    }
    assert get_means(report) == get_means(run_rate(f"report {study_path} --json")) == expected


def test_pair_with_the_only_reference_follows_all_single_captions(create_study):
    assignments = answer_assignments(create_study(2, reference_count=1), "ann")
    assert [assignment.prompt for assignment in assignments] == [AUTHORSHIP_QUESTION.prompt] * 6 + [
        DESCRIPTIVENESS_QUESTION.prompt
    ] * 6 + [PAIRWISE_QUESTION.prompt] * 2
    single_captions = {assignment.captions[0] for assignment in assignments[:12]}
    assert all(single_captions.issuperset(assignment.captions) for assignment in assignments[12:])


def test_pair_order_is_chosen_per_image(write_inputs, run_rate):
    write_inputs(2, reference_count=1)
    with Path("refs.txt").open("a") as references_file:
        references_file.write("1.jpg#1\tA human view 1 of 1 .\n")
    run_rate("new alpha.jsonl beta.csv refs.txt")
    first, *single_assignments, last = answer_assignments(Path("study.db"), "ann")
    assert [caption[-1] for caption in first.captions + last.captions] == ["1", "1", "0", "0"]
    assert all(len(assignment.captions) == 1 for assignment in single_assignments)


def test_new_samples_only_images_with_references(write_inputs, run_rate):
    write_inputs(4, reference_count=1)
    Path("refs.txt").write_text("1.jpg#0\tA human view .\n3.jpg#0\tA human view .\n9.jpg#0\tA human view .\n")
    assert "not sampled: '0.jpg', '2.jpg'" in run_rate("new alpha.jsonl beta.csv refs.txt").stderr
    rows = run_query("study.db", "SELECT name, caption FROM items JOIN images ON images.id = image")
    assert {row for row in rows if "good" in row[1]} == {
        ("1.jpg", "a good view of 1"),
        ("3.jpg", "a good view of 3"),
    }


def test_new_refuses_results_that_match_no_reference(write_inputs, run_rate):
    write_inputs(2)
    Path("refs.txt").write_text("9.jpg#0\tA human view .\n")
    assert "No references in refs.txt" in run_rate("new alpha.jsonl refs.txt", exit_code=2).stderr


def test_new_refuses_images_option_for_embedded_images(write_inputs, run_rate):
    write_inputs(1)
    Path("0.txt").write_text("A human view.")
    with tarfile.open("refs.tar", "w") as archive:
        archive.add("0.jpg")
        archive.add("0.txt")
    assert "--images does not apply" in run_rate("new alpha.jsonl refs.tar --images .", exit_code=2).stderr
    run_rate("new alpha.jsonl refs.tar")


def test_hint_and_server_name_the_study(write_inputs, run_rate, monkeypatch):
    write_inputs(1)
    assert "`cutline rate serve 'two&.db'`" in run_rate("new alpha.jsonl refs.txt --out two&.db").stderr
    monkeypatch.setattr("cutline.apps.http.run_server", lambda app, listener: listener.close())
    assert str(Path("two&.db").absolute()) in run_rate("serve two&.db --port 0").stderr
