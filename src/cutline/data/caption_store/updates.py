"""Bring an image's target files up to date, with a draft or with the caption that the image already has."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from cutline.data.caption_store.provenance import Origin, Provenance, compute_text_digest
from cutline.data.caption_store.store import CaptionStore, rank_captions
from cutline.data.caption_store.stored_caption import StoredCaption
from cutline.errors import ImageError


class ReplacePolicy(Enum):
    KEEP = auto()
    REGENERATE = auto()
    """Replace the model's unedited captions."""
    OVERWRITE = auto()


@dataclass(frozen=True)
class UpdateResult:
    existing: StoredCaption | None
    """The caption that was kept. None if the draft was used."""
    replaced_person_text: bool
    lacks_prefix: bool
    """A target keeps a caption without the prefix."""


def add_prefix(text: str, prefix: str) -> str:
    return text if text.startswith(f"{prefix} ") else f"{prefix} {text}".lstrip()


def select_discarded_keys(locations: Sequence[StoredCaption], policy: ReplacePolicy) -> frozenset[str]:
    """Return the keys of the captions that a run may replace. Text that is written later is always kept."""
    unreadable_keys = frozenset(
        location.key
        for location in locations
        # A photo is never written, so superseding the description inside it loses nothing.
        if location.error and not location.is_writable and policy is ReplacePolicy.OVERWRITE
    )
    ranked = rank_captions(locations, unreadable_keys)
    is_draft = bool(ranked) and ranked[0].origin is Origin.MODEL
    if policy is ReplacePolicy.OVERWRITE or (policy is ReplacePolicy.REGENERATE and is_draft):
        return unreadable_keys | {location.key for location in locations if location.texts}
    return frozenset()


def update_targets(
    store: CaptionStore,
    image: Path,
    generated_text: str | None,
    prefix: str,
    policy: ReplacePolicy,
    discarded_keys: frozenset[str],
) -> UpdateResult:
    """Write the image's existing caption, or else `generated_text`, to each target that lacks it."""
    locations = store.read_locations(image)
    ranked = rank_captions(locations, discarded_keys)
    kept = [caption for caption in ranked if caption.key not in discarded_keys]
    if generated_text is not None:  # Another run's draft does not replace a discarded caption.
        kept = [caption for caption in kept if caption.origin is not Origin.MODEL or not discarded_keys]
    if not kept and not generated_text:
        cause = (
            "its caption was deleted during the run" if generated_text is None else "the model wrote no text"
        )
        raise ImageError(str(image), cause)

    targets = [target for target in locations if _needs_update(target, kept, policy, discarded_keys)]
    targets.sort(key=lambda target: target.format == "metadata")  # No row if a sidecar cannot be written.
    unchanged = [
        caption for caption in locations if (caption.texts or caption.error) and caption not in targets
    ]
    superseded = tuple(caption.key for caption in unchanged if caption.key in discarded_keys)
    for target in targets:
        if kept:
            source = _select_source(target, kept)
            texts = source.texts
            if (source.format, target.format) == ("txt", "xmp"):  # One description takes every line.
                texts = ("\n".join(texts),)
            origin = Origin.MODEL if source.origin is Origin.MODEL else Origin.COPY
            provenance = Provenance(origin, source=source.key, superseded=superseded)
        else:
            texts = (generated_text or "",)
            draft_digest = compute_text_digest(texts) if prefix else ""
            provenance = Provenance(Origin.MODEL, draft_digest=draft_digest, superseded=superseded)
        store.write_location(target, [add_prefix(text, prefix) for text in texts], provenance)

    discarded = [caption for caption in locations if caption.key in discarded_keys]
    unchanged_texts = [text for caption in unchanged if caption.is_target for text in caption.texts]
    person_targets = [caption for caption in kept if caption.is_target and caption.origin is Origin.PERSON]
    return UpdateResult(
        existing=next(iter(person_targets or kept), None),
        replaced_person_text=policy is ReplacePolicy.OVERWRITE
        and any(caption.origin is not Origin.MODEL for caption in discarded),
        lacks_prefix=any(add_prefix(text, prefix) != text for text in unchanged_texts),
    )


def _needs_update(
    target: StoredCaption,
    kept_captions: Sequence[StoredCaption],
    policy: ReplacePolicy,
    discarded_keys: frozenset[str],
) -> bool:
    if not target.is_target:
        return False
    if target.texts and target.origin is Origin.PERSON:
        return policy is ReplacePolicy.OVERWRITE and target.key in discarded_keys
    if not kept_captions:
        return True
    source = _select_source(target, kept_captions)
    if not target.texts:
        return not source.format == target.format == "xmp"  # Photo libraries already find that description.
    is_outranked = target not in kept_captions or target.origin is not source.origin
    return is_outranked and source.key != target.provenance.source and not target.has_superseded(source)


def _select_source(target: StoredCaption, kept_captions: Sequence[StoredCaption]) -> StoredCaption:
    """Prefer a person's text in the target's own format, which a copy from elsewhere would hide."""
    same_format = (
        caption
        for caption in kept_captions
        if caption.format == target.format and caption.origin is Origin.PERSON
    )
    return next(same_format, kept_captions[0])
