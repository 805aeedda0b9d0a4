"""Match the images of two caption sets that may name them differently."""

import re
import unicodedata
from collections.abc import Callable, Sequence

from cutline.data.readers.captions import IMAGE_SUFFIX_PATTERN, CaptionedImage, CaptionSet
from cutline.errors import CutlineError

KeyFunction = Callable[[CaptionedImage], list[str]]  # an image's keys, most specific first

_COCO_NUMBER = re.compile(r"(?:^|[_/])(\d{12})$")
_FINAL_SUFFIX = re.compile(rf"{IMAGE_SUFFIX_PATTERN.pattern}$")
_AMBIGUOUS = -1
_MAX_SUFFIX_COMPONENTS = 64  # Bounds the memory of a path's suffixes, which is quadratic in its depth.


def match_images(queries: CaptionSet, candidates: CaptionSet) -> list[CaptionedImage | None]:
    """Return the matching image in `candidates` for each image in `queries`, or None.

    The key functions (path, id, stem, COCO number) are tried in order, and one is used for all images: if
    they were mixed, an id could match another image's file name. A key function that contradicts the path
    matches is skipped.
    """
    if queries.is_positional or candidates.is_positional:
        return _match_by_position(queries, candidates)
    best_matches = path_matches = _match_by_keys(_get_path_keys, queries.images, candidates.images)
    for get_keys in (_get_id_keys, _get_stem_keys, _get_coco_number_keys):
        if all(best_matches):
            break
        matches = _match_by_keys(get_keys, queries.images, candidates.images)
        if all(
            path_match is None or path_match is image
            for path_match, image in zip(path_matches, matches, strict=True)
        ):
            best_matches = max(best_matches, matches, key=lambda images: sum(map(bool, images)))
    return best_matches


def _match_by_position(queries: CaptionSet, candidates: CaptionSet) -> list[CaptionedImage | None]:
    if queries.is_positional != candidates.is_positional:
        unnamed, named = (queries, candidates) if queries.is_positional else (candidates, queries)
        raise CutlineError(f"No image names in {unnamed.source} to match with those in {named.source}.")
    if len(queries.images) != len(candidates.images):
        raise CutlineError(
            "Captions with no image names are matched by position, but there are "
            f"{len(queries.images):,} entries in {queries.source} "
            f"and {len(candidates.images):,} in {candidates.source}."
        )
    return list(candidates.images)


def _match_by_keys(
    get_keys: KeyFunction, queries: Sequence[CaptionedImage], candidates: Sequence[CaptionedImage]
) -> list[CaptionedImage | None]:
    query_keys = [get_keys(image) for image in queries]
    key_to_index: dict[str, int] = {}
    if any(query_keys):
        for index, image in enumerate(candidates):
            for key in get_keys(image):
                key_to_index[key] = _AMBIGUOUS if key in key_to_index else index
    matches = []
    for keys in query_keys:
        index = next((key_to_index[key] for key in keys if key in key_to_index), _AMBIGUOUS)
        matches.append(None if index == _AMBIGUOUS else candidates[index])
    if get_keys is _get_id_keys or not any(matches):
        return matches
    return _drop_directory_mismatches(queries, candidates, matches)


def _drop_directory_mismatches(
    queries: Sequence[CaptionedImage],
    candidates: Sequence[CaptionedImage],
    matches: list[CaptionedImage | None],
) -> list[CaptionedImage | None]:
    """Allow a renamed directory, but do not match `dogs/2.jpg` to `cats/2.jpg` if both sets have `cats`."""
    shared_directories = set(map(_get_directory_name, queries)) & set(map(_get_directory_name, candidates))

    def is_compatible(*images: CaptionedImage) -> bool:
        directories = set(map(_get_directory_name, images)) - {""}
        return len(directories) < 2 or not directories & shared_directories

    return [
        match if match and is_compatible(query, match) else None
        for query, match in zip(queries, matches, strict=True)
    ]


def _get_directory_name(image: CaptionedImage) -> str:
    return _list_path_suffixes(image.file.replace("\\", "/").rpartition("/")[0])[-1] if image.file else ""


def _list_path_suffixes(path: str) -> list[str]:
    """Return a key for an exact match of `path` (prefixed with NUL), then its suffixes, longest first."""
    # Windows writes backslashes, and macOS decomposes accents.
    parts = unicodedata.normalize("NFC", path).replace("\\", "/").removeprefix("./").split("/")
    starts = [0, *range(max(1, len(parts) - _MAX_SUFFIX_COMPONENTS), len(parts))]
    suffixes = ["/".join(parts[start:]) for start in starts]
    return ["\0" + suffixes[0], *suffixes]


def _get_path_keys(image: CaptionedImage) -> list[str]:
    return _list_path_suffixes(image.file) if image.file else []


def _get_id_keys(image: CaptionedImage) -> list[str]:
    return [image.id] if image.id else []


def _get_stem_keys(image: CaptionedImage) -> list[str]:
    return _list_path_suffixes(_FINAL_SUFFIX.sub("", image.file or image.name))


def _get_coco_number_keys(image: CaptionedImage) -> list[str]:
    number = _COCO_NUMBER.search(_get_stem_keys(image)[-1])
    if number:
        return [str(int(number[1]))]
    return _get_id_keys(image) or _get_stem_keys(image)[-1:]
