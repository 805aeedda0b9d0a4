"""Which metadata files describe an image, and which of them Hugging Face's `datasets` reads."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from cutline.data.caption_store.metadata_file import METADATA_FILE_NAME, MetadataFile
from cutline.data.caption_store.stored_caption import StoredCaption, get_absolute_path, get_path_key
from cutline.data.caption_store.tables import CaptionTable, read_metadata_table
from cutline.data.readers.captions import format_name_list
from cutline.data.readers.columns import CaptionRole
from cutline.errors import CutlineError

log = logging.getLogger(__name__)

# `datasets` finds splits by these words in directory names, or else in file names.
_SPLIT_KEYWORD = "(?:^|[-._ 0-9])(?:train|training|validation|valid|dev|val|test|testing|eval|evaluation)"
_SPLIT_DIRECTORY_NAME = re.compile(f"{_SPLIT_KEYWORD}(?:$|[-._ 0-9])")
_SPLIT_FILE_NAME = re.compile(f"{_SPLIT_KEYWORD}[-._ 0-9]")


class MetadataLayout:
    def __init__(self, roots: Mapping[Path, Path], role: CaptionRole, is_target: bool) -> None:
        """`roots` maps each image to the directory that it was found from."""
        self._role = role
        self._files: dict[Path, MetadataFile] = {}
        self._sources: dict[Path, list[MetadataFile | CaptionTable]] = {}
        self._targets: dict[Path, list[MetadataFile]] = {}
        if is_target:
            for directory, root in {image.parent: root for image, root in roots.items()}.items():
                paths = self._select_targets(get_absolute_path(directory), get_absolute_path(root))
                self._targets[directory] = [self.open_file(path) for path in paths]
            self._share_column()
            _warn_of_ignored_images(roots)

    def open_file(self, path: Path) -> MetadataFile:
        if path not in self._files:
            self._files[path] = MetadataFile(path, self._role)
        return self._files[path]

    def read_captions(self, image: Path) -> list[StoredCaption]:
        """Return what the metadata files at and above the image's directory say, nearest first."""
        directory = image.parent
        targets = self._targets.get(directory, [])
        captions = []
        for source in dict.fromkeys([*targets, *self._list_sources(directory)]):
            caption = source.read_caption(image)
            caption.is_target = source in targets
            captions.append(caption)
        return captions

    def list_target_paths(self) -> set[Path]:
        return {file.path for files in self._targets.values() for file in files}

    def save_changes(self) -> None:
        for file in self._files.values():
            file.save_changes()

    def _list_sources(self, directory: Path) -> list[MetadataFile | CaptionTable]:
        if directory not in self._sources:
            absolute = get_absolute_path(directory)
            if absolute != directory:
                self._sources[directory] = self._list_sources(absolute)
            else:
                above = self._list_sources(directory.parent) if directory.parent != directory else []
                self._sources[directory] = [*self._open_sources(directory), *above]
        return self._sources[directory]

    def _open_sources(self, directory: Path) -> list[MetadataFile | CaptionTable]:
        sources: list[MetadataFile | CaptionTable] = []
        for path in (directory / METADATA_FILE_NAME, directory / "metadata.csv"):
            with suppress(CutlineError, OSError):  # Training reports a damaged one. Others are not ours.
                if path.is_file():
                    sources.append(self._open_source(path))
        return sources

    def _open_source(self, path: Path) -> MetadataFile | CaptionTable:
        if path.name == METADATA_FILE_NAME:
            with suppress(CutlineError):  # The readers accept more shapes than can be merged into.
                return self.open_file(path)
        return read_metadata_table(path, self._role)

    def _select_targets(self, directory: Path, root: Path) -> list[Path]:
        """Return the nearest existing file, and one inside the split, since `datasets` looks only there."""
        ancestors = [path for path in (directory, *directory.parents) if path.is_relative_to(root)]
        splits = [path for path in ancestors[:-1] if _SPLIT_DIRECTORY_NAME.search(path.name)]
        existing = self._find_existing(ancestors)
        if not splits:
            return [(existing or root) / METADATA_FILE_NAME]
        if existing and existing.is_relative_to(splits[-1]):
            return [existing / METADATA_FILE_NAME]
        return [path / METADATA_FILE_NAME for path in (splits[-1], existing) if path]

    def _find_existing(self, ancestors: list[Path]) -> Path | None:
        """Return the nearest directory with a metadata file. Above the root, it must list images below it."""
        for directory in ancestors:
            for other_format in (directory / "metadata.csv", directory / "metadata.parquet"):
                if other_format.exists():
                    raise CutlineError(
                        f"{other_format}: a data set cannot have both this and a {METADATA_FILE_NAME}"
                    )
            if (directory / METADATA_FILE_NAME).exists():
                return directory
        return self._find_enclosing_dataset(ancestors[-1])

    def _find_enclosing_dataset(self, root: Path) -> Path | None:
        prefix = get_path_key(root / "_")[:-1]
        for source in self._list_sources(root.parent):
            if isinstance(source, MetadataFile) and any(
                key.startswith(prefix) for key in source.list_image_keys()
            ):
                return source.path.parent
        return None

    def _share_column(self) -> None:
        """`datasets` needs every split to have the same caption column, of the same type."""
        columns = [column for file in self._files.values() if (column := file.get_column())]
        for file in self._files.values():
            file.default_column = next(iter(columns), file.default_column)


def _warn_of_ignored_images(roots: Mapping[Path, Path]) -> None:
    """Once `datasets` sees a split's name in a path, it loads only the files that have one."""
    directories = {image.parent: root for image, root in roots.items()}
    in_splits = {
        directory
        for directory, root in directories.items()
        if any(map(_SPLIT_DIRECTORY_NAME.search, directory.relative_to(root).parts))
    }
    if in_splits:
        ignored = [str(image) for image in roots if image.parent not in in_splits]
        if ignored:
            log.warning(
                "Hugging Face datasets takes %s for a split, and will not load images outside splits: %s",
                min(in_splits),
                format_name_list(ignored),
            )
    elif named := [str(image) for image in roots if _SPLIT_FILE_NAME.search(image.name)]:
        log.warning(
            "Hugging Face datasets takes these file names for splits, and will then load no captions. "
            "Rename them, or move all images into a directory named train: %s",
            format_name_list(named),
        )
