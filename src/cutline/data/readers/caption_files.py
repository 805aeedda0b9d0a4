"""Find the caption files of a data set's directory, and the images that they name."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from cutline.data.caption_store.text_sidecar import list_sidecar_names
from cutline.data.file_listing import IMAGE_SUFFIXES, is_visible_file
from cutline.data.readers import CaptionedImage, CaptionSet, read_captions
from cutline.data.readers.captions import normalize_split_name
from cutline.data.readers.path_resolution import resolve_image_paths
from cutline.data.readers.text_io import JSON_SUFFIXES, METADATA_FILES, TABLE_SUFFIXES
from cutline.errors import CutlineError

STRUCTURED_SUFFIXES = JSON_SUFFIXES + TABLE_SUFFIXES
SPLIT_NAME_PATTERN = "(train(?:ing)?|restval|val(?:id|idation)?|dev|eval|test(?:ing)?)"

_SUFFIXES = (*STRUCTURED_SUFFIXES, ".txt", ".token")
_EXCLUDED_NAME = re.compile(r"instances|person_keypoints|panoptic|stuff_|readme|license|~\$", re.IGNORECASE)
_SPLIT_IN_FILE_NAME = re.compile(rf"(?<![a-z]){SPLIT_NAME_PATTERN}(?![a-z])", re.IGNORECASE)


def find_caption_files(
    directory: Path,
    images: Sequence[Path],
    search_subdirectories: bool = True,
    skip: Callable[[Path], bool] | None = None,
) -> tuple[dict[Path, CaptionSet], dict[Path, CutlineError]]:
    """Return the caption files at the top, or else one level down, and the errors of unreadable files."""
    sidecars = {(image.parts[:-1], name) for image in images for name in list_sidecar_names(image)}

    def is_candidate(file: Path) -> bool:
        name = file.name
        is_sidecar = (file.parts[:-1], name) in sidecars or name in METADATA_FILES
        return name.lower().endswith(_SUFFIXES) and not is_sidecar and not _EXCLUDED_NAME.match(name)

    caption_sets: dict[Path, CaptionSet] = {}
    failures: dict[Path, CutlineError] = {}
    for pattern in ("*", "*/*") if search_subdirectories else ("*",):
        files = list_visible_files(directory, pattern, is_candidate)
        annotations = _find_image_annotations(files, images) if files else set()
        for file in files:
            if file in annotations or (skip and skip(file)):
                continue
            try:
                captions = read_captions(file)
            except CutlineError as error:
                failures[file] = error
            else:
                if not captions.is_positional:
                    caption_sets[file] = captions
        if caption_sets:
            break
    assign_splits_by_file_name(caption_sets, directory)
    return caption_sets, failures


def _find_image_annotations(files: Sequence[Path], images: Sequence[Path]) -> set[Path]:
    """Return the `files` that describe one image and are named after it, such as `1.json` for `1.jpg`."""
    candidates = [file for file in files if file.suffix.lower() in (".json", ".txt")]
    neighbors = [path for parent in {file.parent for file in candidates} for path in parent.iterdir()]
    all_images = [*images, *(path for path in neighbors if path.suffix.lower() in IMAGE_SUFFIXES)]
    names = {image.name for image in all_images}
    stems = names | {image.stem for image in all_images}
    annotations = {
        file
        for file in candidates
        if (file.stem in stems or file.stem.rpartition(".")[0] in names)
        and not _SPLIT_IN_FILE_NAME.fullmatch(file.stem)
    }
    return annotations if len(annotations) > 1 else set()  # One such name may be a coincidence.


def list_visible_files(directory: Path, pattern: str, predicate: Callable[[Path], bool]) -> list[Path]:
    """Return the sorted files that match `pattern` and `predicate`, and are not hidden."""
    return [
        file
        for file in sorted(filter(predicate, directory.glob(pattern)))
        if os.path.isfile(file) and all(map(is_visible_file, file.relative_to(directory).parts))  # noqa: PTH113
    ]


def get_file_split(file: Path, directory: Path) -> str | None:
    return extract_split(file.relative_to(directory).as_posix(), _SPLIT_IN_FILE_NAME)


def extract_split(name: str, pattern: re.Pattern[str]) -> str | None:
    words = pattern.findall(name)
    return normalize_split_name(words[-1]) if words else None


def assign_splits_by_file_name(caption_sets: dict[Path, CaptionSet], directory: Path) -> None:
    splits = {file: get_file_split(file, directory) for file in caption_sets}
    assign_splits([(row, splits[file]) for file, captions in caption_sets.items() for row in captions.images])


def assign_splits(rows: Sequence[tuple[CaptionedImage, str | None]]) -> None:
    """One name alone is no split: a directory called "train" may lie among "bus" and "car"."""
    if len({split for _, split in rows} - {None}) > 1:
        for row, split in rows:
            row.split = row.split or split


def locate_images(captions: CaptionSet, data_path: Path, image_directory: Path | None = None) -> list[Path]:
    """Return the path of each image of `captions`, which is the file `data` or one in that directory."""
    return resolve_image_paths(
        captions, data_path, _find_split_directory(captions, data_path, image_directory) or image_directory
    )


def _find_split_directory(captions: CaptionSet, data_path: Path, image_directory: Path | None) -> Path | None:
    """With a file for each split, train/1.jpg and test/1.jpg may both be listed as 1.jpg."""
    file = Path(captions.source)
    split, *other_splits = {row.split for row in captions.images}
    if not (data_path.is_dir() and data_path != file and split) or other_splits:
        return None
    candidates = [
        path for path in (image_directory or data_path).iterdir() if normalize_split_name(path.name) == split
    ]
    if not image_directory:
        candidates.append(file.parent)
    for candidate in candidates:
        if any((candidate / (row.file or "")).is_file() for row in captions.images):
            return candidate
    return None
