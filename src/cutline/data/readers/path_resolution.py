"""Resolve the image names in a caption file to paths."""

import os
import unicodedata
from pathlib import Path

from cutline.data.file_listing import find_images
from cutline.data.readers import CaptionedImage, CaptionSet, read_captions
from cutline.data.readers.image_matching import match_images
from cutline.errors import CutlineError


def read_captions_with_paths(
    data_path: Path, image_directory: Path | None = None
) -> list[tuple[Path, list[str]]]:
    """Return the path and the captions of each captioned image."""
    captions = read_captions(data_path, "results")
    images = [image for image in captions.images if image.captions]
    paths = resolve_image_paths(
        CaptionSet(captions.source, images, captions.is_positional), data_path, image_directory
    )
    return [(path, image.captions) for path, image in zip(paths, images, strict=True)]


def resolve_image_paths(
    captions: CaptionSet, data_path: Path, image_directory: Path | None = None
) -> list[Path]:
    """Return the path of each image in `captions`. An image that is not found keeps its unresolved path.

    Names are resolved relative to `image_directory`, or if it is None, to the directory of `data_path` and
    then the working directory. If no file exists there, the first of these directories is searched
    recursively.
    """
    if captions.is_positional:
        raise CutlineError(f"{captions.source}: the captions do not name their images.")
    root = image_directory or (data_path if data_path.is_dir() else data_path.parent)
    names = [image.file or image.name for image in captions.images]
    candidate_paths = [
        [_find_path_variant(base, name) for name in names] for base in (root, image_directory or Path())
    ]
    existing_counts = [sum(map(os.path.isfile, paths)) for paths in candidate_paths]
    paths = candidate_paths[existing_counts.index(max(existing_counts))]
    if not any(existing_counts):
        existing_images = [CaptionedImage(file=str(path)) for path in find_images([root]).images]
        matches = match_images(captions, CaptionSet(str(root), existing_images))
        if not any(matches):
            raise CutlineError(
                f"{captions.source}: none of its images is in {root}. Set `images` to their directory."
            )
        paths = [Path(image.name) if image else path for image, path in zip(matches, paths, strict=True)]
    return paths


def _find_path_variant(directory: Path, name: str) -> Path:
    """Return the existing variant of `name`: Windows writes backslashes, and macOS decomposes accents."""
    variants = [name, *(unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))]
    return next(
        filter(os.path.isfile, (directory / variant for variant in dict.fromkeys(variants))), directory / name
    )
