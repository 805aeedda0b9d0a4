"""Put back the text that a run replaced."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from cutline.data.caption_store.history import History, HistoryEntry
from cutline.data.caption_store.provenance import compute_text_digest
from cutline.data.caption_store.store import CaptionStore
from cutline.data.caption_store.stored_caption import StoredCaption, get_absolute_path, get_path_key


class Replacement(NamedTuple):
    image: Path
    history: History
    entry: HistoryEntry

    def read_current(self, store: CaptionStore) -> StoredCaption:
        return store.read_location(self.image, self.history.directory / self.entry.file, self.entry.format)

    def is_applied(self, current: StoredCaption) -> bool:
        """False if the run was killed before the write, or the text was put back by other means."""
        return current.texts != self.entry.previous_texts or self.is_unedited(current)

    def is_unedited(self, current: StoredCaption) -> bool:
        return compute_text_digest(current.texts) == self.entry.provenance.digest


def find_latest_replacements(store: CaptionStore, images: Collection[Path]) -> list[Replacement]:
    """Return what the latest run to replace a caption of `images` did to them."""
    images_by_key = {get_path_key(image): image for image in images}
    parents = {get_absolute_path(parent) for parent in {image.parent for image in images}}
    directories = parents | {ancestor for parent in parents for ancestor in parent.parents}
    replacements_by_file = defaultdict(list)
    for history in map(store.open_history, sorted(directories)):
        for entry in history.list_entries():
            image = images_by_key.get(get_path_key(history.directory / entry.image))
            if image and entry.replaces_text and Path(entry.file).name == entry.file:
                replacements_by_file[image, history.directory / entry.file].append(
                    Replacement(image, history, entry)
                )
    # Only the last write to each file can be undone. Earlier ones become so in turn.
    last_writes = []
    for replacements in replacements_by_file.values():
        current = replacements[0].read_current(store)
        last_writes += [replacement for replacement in replacements if replacement.is_applied(current)][-1:]
    if not last_writes:
        return []
    latest = max(last_writes, key=lambda replacement: replacement.entry.time)
    return [replacement for replacement in last_writes if replacement.entry.run_id == latest.entry.run_id]
