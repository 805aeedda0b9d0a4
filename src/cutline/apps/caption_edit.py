"""Change many stored captions at once, or undo the latest change."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cutline.data.caption_store.provenance import Origin, Provenance
from cutline.data.caption_store.store import CaptionStore, rank_captions
from cutline.data.caption_store.stored_caption import StoredCaption
from cutline.data.caption_store.undo import Replacement, find_latest_replacements
from cutline.data.caption_store.updates import add_prefix
from cutline.data.file_listing import ImageListing
from cutline.errors import CutlineError, ImageError


@dataclass(frozen=True)
class TextEdit:
    replacements: Sequence[tuple[str, str]] = ()
    prefix: str = ""
    suffix: str = ""

    def transform_text(self, text: str) -> str:
        for old, new in self.replacements:
            text = new.join(re.split(_create_word_pattern(old), text)).strip()
        text = add_prefix(text, self.prefix) if text else text
        ending = self.suffix if self.suffix.startswith((",", ".", ";")) else f" {self.suffix}"
        return text if not self.suffix or text.endswith(ending) else text + ending


def _create_word_pattern(text: str) -> str:
    """Match "man" but not "woman". Scripts without letter case, such as Chinese, have no word boundaries."""

    def get_boundary(character: str) -> str:
        return r"\b" if character.isdigit() or character.lower() != character.upper() else ""

    return get_boundary(text[0]) + re.escape(text) + get_boundary(text[-1])


@dataclass(frozen=True)
class CaptionChange:
    image: Path
    file: Path | None = None
    old_texts: Sequence[str] = ()
    new_texts: Sequence[str] = ()
    error: str | None = None
    """Why the change cannot be made."""


class CaptionEditor:
    def __init__(self, listing: ImageListing, extension: str = "txt", dry_run: bool = True) -> None:
        self._images = listing.images
        self._dry_run = dry_run
        self._edited_files: set[Path] = set()
        directories = {image.parent for image in self._images}
        has_xmp = extension == "txt" and any(any(path.glob("*.[xX][mM][pP]")) for path in directories)
        self._store = CaptionStore(listing, ["txt", "xmp"] if has_xmp else ["txt"], extension)

    def edit_captions(self, edit: TextEdit) -> Iterator[CaptionChange]:
        try:
            for image in self._images:
                yield from _catch_errors(image, partial(self._edit_image, image, edit))
        finally:
            self._store.save_changes()

    def undo_latest_run(self) -> Iterator[CaptionChange]:
        handled: list[Replacement] = []
        try:
            for replacement in find_latest_replacements(self._store, self._images):
                yield from _catch_errors(
                    replacement.image, partial(self._restore_caption, replacement, handled)
                )
        finally:
            self._store.save_changes()
            for replacement in () if self._dry_run else handled:
                replacement.history.record_undo(replacement.entry)

    def _edit_image(self, image: Path, edit: TextEdit) -> list[CaptionChange]:
        locations = self._store.read_locations(image)
        for location in locations:
            location.is_target = location.is_target and bool(location.texts)  # No new file is written.
        captions = rank_captions(locations)
        new_texts = {caption: caption.transform_texts(edit.transform_text) for caption in captions}
        changed = [caption for caption in captions if new_texts[caption] != caption.texts]
        writable = [caption for caption in changed if caption.is_writable]
        if changed and not any(caption.is_writable for caption in captions):
            raise ImageError(str(image), f"its caption is in {changed[0].file}, which Cutline does not write")
        if not all(new_texts[caption] for caption in writable):
            raise ImageError(str(image), "the edit would leave its caption empty")
        new_keys = {caption.key: caption.compute_key(new_texts[caption]) for caption in writable}
        read_only_keys = [caption.key for caption in changed if not caption.is_writable]
        changes = []
        for caption in filter(self._is_first_link, writable):
            provenance = Provenance(
                Origin.PERSON if caption.origin is Origin.PERSON else Origin.COPY,
                source=new_keys.get(caption.provenance.source, caption.provenance.source),
                superseded=(*caption.provenance.superseded, *read_only_keys),
                edited=caption.provenance.edited,
            )
            if not self._dry_run:
                self._store.edit_location(caption, edit.transform_text, provenance)
            changes.append(CaptionChange(image, caption.file, caption.texts, new_texts[caption]))
        return changes

    def _is_first_link(self, caption: StoredCaption) -> bool:
        """A sidecar that several images share is edited once."""
        if caption.format == "metadata":
            return True
        path = caption.file.resolve()
        is_first = path not in self._edited_files
        self._edited_files.add(path)
        return is_first

    def _restore_caption(self, replacement: Replacement, handled: list[Replacement]) -> list[CaptionChange]:
        current = replacement.read_current(self._store)
        if current.error:
            raise ImageError(str(replacement.image), current.error)
        previous_texts = replacement.entry.previous_texts
        changes = []
        if replacement.is_unedited(current) or (previous_texts and not current.texts):
            if not self._dry_run:
                current.restore_value(replacement.entry.previous_value)
            changes.append(CaptionChange(replacement.image, current.file, current.texts, previous_texts))
        elif replacement.is_applied(current):
            cause = f"{current.file.name} was edited since, and is kept. It had: {' '.join(previous_texts)!r}"
            changes.append(CaptionChange(replacement.image, error=cause))
        handled.append(replacement)
        return changes


def _catch_errors(image: Path, change_image: Callable[[], list[CaptionChange]]) -> list[CaptionChange]:
    try:
        return change_image()
    except ImageError as error:
        return [CaptionChange(image, error=error.reason)]
    except (CutlineError, OSError) as error:
        return [CaptionChange(image, error=str(error))]
