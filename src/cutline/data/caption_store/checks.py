"""Refuse, before anything is written, a run whose sidecars would destroy or mix up each other."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from itertools import islice
from pathlib import Path

from cutline.data.caption_store.text_sidecar import TextSidecar
from cutline.data.file_listing import IMAGE_SUFFIXES
from cutline.errors import CutlineError

_MAX_LISTED_COLLISIONS = 5
_MAX_SAMPLED_LABEL_FILES = 200


def check_sidecar_collisions(
    images: Collection[Path], find_sidecars: Callable[[Path], list[Path]], replaces_text: bool
) -> None:
    """Raise if two images would share a sidecar: by name, in any letter case, or through a link.

    Links to one file that has text are harmless unless the run `replaces_text`.
    """
    users: defaultdict[Hashable, dict[Path, Path]] = defaultdict(dict)
    for resolved_image, image in _list_with_same_stem(images):
        for sidecar in find_sidecars(resolved_image):
            displayed_sidecar = image.with_name(sidecar.name)
            users[sidecar.parent, sidecar.name.casefold()][image] = displayed_sidecar
            try:
                status = sidecar.stat()
            except OSError:
                link_target = os.path.realpath(sidecar) if os.path.islink(sidecar) else str(sidecar)  # noqa: PTH114
                users[link_target][image] = displayed_sidecar
            else:
                if status.st_ino and (replaces_text or not status.st_size):
                    users[status.st_dev, status.st_ino][image] = displayed_sidecar
    groups = {tuple(group): next(iter(group.values())) for group in users.values() if len(group) > 1}
    lines = [f"  {' and '.join(map(str, group))} would share {sidecar}" for group, sidecar in groups.items()]
    if len(lines) > _MAX_LISTED_COLLISIONS:
        lines[_MAX_LISTED_COLLISIONS:] = [f"  and {len(lines) - _MAX_LISTED_COLLISIONS} more"]
    if lines:
        heading = "sidecars clash, so nothing was written. Rename one image of each, or remove the link:"
        raise CutlineError("\n".join([heading, *lines]))


def _list_with_same_stem(images: Collection[Path]) -> Iterator[tuple[Path, Path]]:
    """Yield the resolved and the displayed path of each image, and of other images with the same stem."""
    images_by_parent = defaultdict(list)
    for image in images:
        images_by_parent[image.parent].append(image)
    images_by_directory: defaultdict[Path, dict[str, Path]] = defaultdict(dict)
    for parent, siblings in images_by_parent.items():
        images_by_directory[Path(os.path.realpath(parent))] |= {image.name: image for image in siblings}
    for directory in sorted(filter(os.path.isdir, images_by_directory)):
        images_by_name = images_by_directory[directory]
        stems = {image.stem.casefold() for image in images_by_name.values()}
        for name in sorted(os.listdir(directory)):  # noqa: PTH208 - a directory may hold a million images
            stem, suffix = os.path.splitext(name)  # noqa: PTH122
            if name in images_by_name or (suffix.lower() in IMAGE_SUFFIXES and stem.casefold() in stems):
                path = directory / name
                yield path, images_by_name.get(name, path)


def check_label_files(images: Collection[Path], suffix: str) -> None:
    """Raise if an image's directory holds object detection labels, where an empty file means no objects."""
    for directory in sorted(filter(Path.is_dir, {image.parent for image in images})):
        with os.scandir(directory) as entries:
            files = (Path(entry) for entry in entries if entry.name.lower().endswith(suffix.lower()))
            sidecars = (TextSidecar(file, file) for file in files)
            nonempty_sidecars = (sidecar for sidecar in sidecars if sidecar.texts or sidecar.is_label_file)
            for sidecar in islice(nonempty_sidecars, _MAX_SAMPLED_LABEL_FILES):
                if sidecar.is_label_file:
                    raise CutlineError(
                        f"{sidecar.file}: this is a YOLO label file, so {suffix} files here hold no "
                        "captions, and nothing was written. Use --extension caption, or --write metadata."
                    )
