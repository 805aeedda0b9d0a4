"""Visual Genome's region descriptions, and the lists of ids by which its splits are published."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cutline.data.readers.captions import CaptionedImage, ParseError, normalize_split_name
from cutline.data.readers.columns import create_captioned_image, extract_captions, parse_identifier

_BOX_KEYS = ("x", "y", "width", "height")
_SPLIT_NAMES = {"train", "val", "test"}


def has_regions(data: Sequence[Any]) -> bool:
    """Return whether `data` is Visual Genome regions. Cutline's results also have a "caption" key."""
    first = data[0]
    return isinstance(first, Mapping) and "regions" in first and "caption" not in first


def read_regions(data: Sequence[Any]) -> Iterator[CaptionedImage]:
    for number, entry in enumerate(data, start=1):
        try:
            regions = entry["regions"]
            image_id = entry.get(
                "id", entry.get("image_id", regions[0].get("image_id", "") if regions else "")
            )
            phrases = [extract_captions(region["phrase"])[0] for region in regions]
            image = create_captioned_image(
                parse_identifier(image_id), parse_identifier(entry.get("file_name", "")), phrases
            )
            image.boxes = [tuple(float(region[name]) for name in _BOX_KEYS) for region in regions]
            image.split = normalize_split_name(entry.get("split") or "")
            if not all(math.isfinite(sum(box)) for box in image.boxes):
                raise ParseError("a box has a coordinate that is not finite")
        except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise ParseError(
                f"in entry {number}, each region needs a phrase, and {', '.join(_BOX_KEYS)} as numbers"
            ) from error
        except ParseError as error:
            raise ParseError(f"in entry {number}, {error}") from error
        yield image


def read_id_lists(file: Path, data: Any) -> list[CaptionedImage]:
    """Return images with splits from {"train": [1, 2], "val": [3]}, or from a list in `train_split.json`.

    Returns an empty list if `data` has any other structure.
    """
    ids_by_split = data if isinstance(data, Mapping) else {file.stem.partition("_")[0]: data}
    for name, ids in ids_by_split.items():
        if normalize_split_name(name) not in _SPLIT_NAMES or not isinstance(ids, list):
            return []
        if any(isinstance(image_id, Mapping) for image_id in ids):
            return []
    images = []
    for name, ids in ids_by_split.items():
        for image_id in ids:
            image = create_captioned_image(parse_identifier(image_id), "", [])
            image.split = normalize_split_name(name)
            images.append(image)
    return images
