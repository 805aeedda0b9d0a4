"""Who wrote a stored caption."""

from collections.abc import Sequence
from enum import StrEnum

import msgspec

from cutline.utils.filesystem import compute_cache_key


class Origin(StrEnum):
    """In order of precedence."""

    PERSON = "person"
    """Cutline has no record of writing this text here."""
    COPY = "copy"
    """Cutline wrote it, from a person's text or on a person's instruction."""
    MODEL = "model"


class Provenance(msgspec.Struct, frozen=True, omit_defaults=True):
    origin: Origin
    digest: str = ""
    """Of the text as Cutline wrote it. Any edit breaks the match."""
    draft_digest: str = ""
    """Of the model's text without the prefix, as a report lists it. Empty if there was no prefix."""
    source: str = ""
    """The key of the caption that this one was copied from."""
    superseded: tuple[str, ...] = ()
    """The keys of captions in other files that this one takes precedence over, as after `--overwrite`."""
    edited: bool = False
    """A person changed what Cutline wrote here."""


def compute_text_digest(texts: Sequence[str]) -> str:
    # Repeated rows of one image get the same text. Unlike repr, ascii does not depend on the Unicode version.
    return compute_cache_key(ascii(list(dict.fromkeys(texts))))


def resolve_provenance(records: Sequence[Provenance], texts: Sequence[str]) -> Provenance:
    """Return the provenance of `texts`, given the `records` of Cutline's writes there, oldest first."""
    if not records:
        return Provenance(Origin.PERSON)
    digest = compute_text_digest(texts)
    for record in reversed(records):
        if record.digest == digest:
            return record
    # A person edited what Cutline wrote, so the edit is newer than the caption that was copied.
    last = records[-1]
    return Provenance(
        Origin.PERSON, superseded=tuple(filter(None, (*last.superseded, last.source))), edited=True
    )
