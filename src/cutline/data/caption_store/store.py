"""Read every caption that an image has, put them in order of precedence, and write new ones."""

import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from pathlib import Path

import msgspec

from cutline.data.caption_store.checks import check_label_files, check_sidecar_collisions
from cutline.data.caption_store.history import History
from cutline.data.caption_store.metadata_layout import MetadataLayout
from cutline.data.caption_store.provenance import Origin, Provenance, compute_text_digest, resolve_provenance
from cutline.data.caption_store.stored_caption import (
    CaptionFormat,
    StoredCaption,
    TextTransform,
    get_absolute_path,
)
from cutline.data.caption_store.tables import CaptionTable, find_tables
from cutline.data.caption_store.text_sidecar import (
    DEFAULT_SUFFIX,
    TextSidecar,
    find_text_sidecars,
    parse_extension,
    read_text_sidecars,
)
from cutline.data.file_listing import ImageListing
from cutline.data.readers.columns import CaptionRole
from cutline.errors import ImageError
from cutline.utils.filesystem import remove_stale_temporary_files

_ORIGIN_RANKS = {origin: rank for rank, origin in enumerate(Origin)}


class CaptionStore:
    def __init__(
        self,
        listing: ImageListing,
        target_formats: Collection[str] = (),
        extension: str = "txt",
        role: CaptionRole = "references",
    ) -> None:
        """Open the captions of the images in `listing`.

        `target_formats` are those that will be written: "txt", "metadata" or "xmp". The store reads them, and
        all that training reads. Text sidecars with another `extension` are not training data, so when they
        are the only target, the store reads nothing else.
        """
        self.run_id = secrets.token_hex(6)
        self._listing = listing
        self._target_formats = set(target_formats)
        self._suffix = parse_extension(extension)
        self._reads_training_files = self._suffix == DEFAULT_SUFFIX or self._target_formats != {"txt"}
        self._source_suffixes = [self._suffix]
        if self._reads_training_files and self._suffix != DEFAULT_SUFFIX:
            self._source_suffixes.insert(0, DEFAULT_SUFFIX)
        # A table beside a model's results holds their references.
        self._reads_tables = self._reads_training_files and role == "references"
        self._metadata = MetadataLayout(listing.roots, role, is_target="metadata" in target_formats)
        self._histories: dict[Path, History] = {}
        self._tables: dict[Path, list[CaptionTable]] = {}
        self._images_by_root: defaultdict[Path, list[Path]] = defaultdict(list)
        for image, root in listing.roots.items():
            self._images_by_root[root].append(image)

    def read_locations(self, image: Path) -> list[StoredCaption]:
        """Return every location that holds a caption of `image` or could be given one."""
        locations: list[StoredCaption] = []
        if self._reads_training_files:
            locations += self._metadata.read_captions(image)
        for suffix in self._source_suffixes:
            for sidecar in read_text_sidecars(image, suffix):
                sidecar.is_target = "txt" in self._target_formats and suffix == self._suffix
                if sidecar.is_target and sidecar.is_label_file:
                    sidecar.error = f"{sidecar.file.name} is a YOLO label file, and is left alone"
                locations.append(sidecar)
        records = []
        for caption in locations:
            if caption.is_writable and (caption.texts or self._target_formats):
                caption_records = self.open_history(caption.file.parent).get_records(caption)
                caption.provenance = resolve_provenance(caption_records, caption.texts)
                records += caption_records
        # A reader searches for tables only where Cutline's own writes could shadow one.
        if self._reads_tables and (self._target_formats or records):
            locations += self._read_tables(image, records)
        if "xmp" in self._target_formats:
            from cutline.data.caption_store.xmp_sidecar import read_xmp_captions  # Needs the xmp extra.

            for caption in read_xmp_captions(image):
                caption.is_target = caption.is_writable
                locations.append(caption)
        return locations

    def get_caption(self, image: Path) -> StoredCaption | None:
        """Return the caption of `image`, or raise `ImageError` if an unreadable file may hold it."""
        return next(iter(rank_captions(self.read_locations(image))), None)

    def read_location(self, image: Path, file: Path, file_format: CaptionFormat) -> StoredCaption:
        """Return what one writable `file` says about `image`."""
        if file_format == "metadata":
            return self._metadata.open_file(file).read_caption(image)
        if file_format == "xmp":
            from cutline.data.caption_store.xmp_sidecar import XmpSidecar  # Needs the xmp extra.

            return XmpSidecar(image, file)
        return TextSidecar(image, file)

    def write_location(self, location: StoredCaption, texts: Sequence[str], provenance: Provenance) -> None:
        """Write `texts`, after recording their provenance and whatever they replace."""
        texts = location.format_texts(texts)
        provenance = msgspec.structs.replace(provenance, digest=compute_text_digest(texts))
        if texts == location.texts and provenance == location.provenance:
            return
        # XMP carries its own provenance, so a photo archive gets a history only when text is replaced.
        if location.format != "xmp" or location.texts or provenance.superseded:
            self.open_history(location.file.parent).record_write(location, provenance, self.run_id)
        location.write(texts, provenance)

    def edit_location(
        self, location: StoredCaption, transform: TextTransform, provenance: Provenance
    ) -> None:
        """Apply `transform` to the texts of `location`, after recording them."""
        digest = compute_text_digest(location.transform_texts(transform))
        provenance = msgspec.structs.replace(provenance, digest=digest)
        self.open_history(location.file.parent).record_write(location, provenance, self.run_id)
        location.edit_texts(transform, provenance)

    def save_changes(self) -> None:
        """Write the metadata files, whose changes are held back."""
        self._metadata.save_changes()

    def open_history(self, directory: Path) -> History:
        if directory not in self._histories:
            absolute = get_absolute_path(directory)
            self._histories[directory] = self._histories.setdefault(absolute, History(absolute))
        return self._histories[directory]

    def prepare_targets(self, replaces_text: bool) -> None:
        """Refuse targets that cannot be written safely, and remove what killed runs left beside them."""
        images = self._listing.images
        if "txt" in self._target_formats:
            check_label_files(images, self._suffix)
            check_sidecar_collisions(images, partial(find_text_sidecars, suffix=self._suffix), replaces_text)
        if "xmp" in self._target_formats:
            from cutline.data.xmp import find_sidecar_paths  # Needs the xmp extra.

            check_sidecar_collisions(images, find_sidecar_paths, replaces_text)
        for directory in {path.parent for path in (*images, *self._metadata.list_target_paths())}:
            remove_stale_temporary_files(directory.resolve())

    def is_target_path(self, path: Path) -> bool:
        """Whether a target has this path, or could not coexist with it."""
        if "metadata" in self._target_formats and path.name in ("metadata.jsonl", "metadata.csv"):
            return True
        images = (image for image in self._listing.roots if path.name.startswith(image.stem))
        targets = (caption for image in images for caption in self.read_locations(image) if caption.is_target)
        return any(target.file.resolve() == path.resolve() for target in targets)

    def _read_tables(self, image: Path, records: Iterable[Provenance]) -> list[StoredCaption]:
        root = self._listing.roots.get(image)
        if root is None:
            return []
        if root not in self._tables:
            self._tables[root] = find_tables(
                root, self._images_by_root[root], root in self._listing.directories
            )
        captions = [table.read_caption(image) for table in self._tables[root]]
        drafts = [record for record in records if record.origin is Origin.MODEL]
        model_digests = {digest for record in drafts for digest in (record.digest, record.draft_digest)}
        for caption in captions:
            if compute_text_digest(caption.texts) in model_digests:  # An unedited row of an edited report.
                caption.provenance = Provenance(Origin.MODEL)
        return captions


def rank_captions(
    locations: Sequence[StoredCaption], discarded_keys: Collection[str] = ()
) -> list[StoredCaption]:
    """Return the captions that no other supersedes: people's, then copies, then the model's.

    Raises `ImageError` if a target, or a file that takes precedence over the rest, cannot be read,
    unless its key is among `discarded_keys`.
    """
    captions = [location for location in locations if location.texts or location.error]
    # What an XMP sidecar supersedes must not become hidden from training, which does not read XMP.
    is_xmp_only = all(location.format == "xmp" for location in locations if location.is_target)
    current = [
        caption
        for caption in captions
        if not any(
            other.has_superseded(caption)
            and (other.format != "xmp" or caption.format == "xmp" or is_xmp_only)
            for other in captions
        )
    ]
    ranked = sorted(current or captions, key=lambda caption: _ORIGIN_RANKS[caption.origin])
    for caption in (*ranked[:1], *(caption for caption in captions if caption.is_target)):
        if caption.error and caption.key not in discarded_keys:
            raise ImageError(str(caption.image), caption.error)
    return [caption for caption in ranked if caption.texts]
