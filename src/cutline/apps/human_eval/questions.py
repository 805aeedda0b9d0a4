"""The rating questions. Study files store their names and answer numbers, so neither may change."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Question:
    name: str
    prompt: str
    choices: Mapping[int, str]
    title: str
    """The heading of the question's table in the report."""
    min_positive_answer: int | None = None
    """If set, the report gives the fraction of answers that are at least this, instead of a mean score."""


# The answer is stored as if the system's caption had been B.
PAIRWISE_QUESTION = Question(
    "as-good",
    "Which caption is better?",
    {1: "A is better", 2: "They are equally good", 3: "B is better"},
    "As good as a person's, or better (M1)",
    min_positive_answer=2,
)
AUTHORSHIP_QUESTION = Question(
    "person",
    "Was this caption written by a person?",
    {1: "No, by a machine", 2: "Yes, by a person"},
    "Taken for a person's (M2)",
    min_positive_answer=2,
)
DESCRIPTIVENESS_QUESTION = Question(
    "describes",
    "How well does the caption describe the picture?",
    {
        1: "It is unrelated to the picture",
        2: "It is somewhat related, but does not describe it",
        3: "It describes it, with minor errors",
        4: "It describes it, with no errors",
    },
    "Descriptiveness, from 1 to 4",
)

# In the default order of asking, which keeps the study blind: see `assignment._order_items`.
QUESTIONS = {
    question.name: question for question in (PAIRWISE_QUESTION, AUTHORSHIP_QUESTION, DESCRIPTIVENESS_QUESTION)
}


class RatedCaption(NamedTuple):
    """One caption, with all its answers to one question."""

    question: Question
    image: str
    caption: str
    systems: tuple[str, ...]
    answers: tuple[int, ...]
