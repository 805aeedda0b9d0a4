"""Read a COCO instances file: the object categories that have a box in each image."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path

from cutline.data.readers.captions import CaptionSet, ParseError
from cutline.data.readers.columns import parse_identifier
from cutline.data.readers.json_formats import get_object_list, iterate_coco_images, parse_json
from cutline.data.readers.text_io import CaptionSource, add_error_context, read_text


def read_instances(source: CaptionSource) -> CaptionSet:
    """Return the images, each with the category names of its boxes in `captions`."""
    path = Path(source) if isinstance(source, str | PathLike) else None
    name = str(path or "the boxes")
    with add_error_context(name):
        data = parse_json(read_text(path)) if path else source
        if not isinstance(data, Mapping) or not data.keys() >= {"images", "annotations", "categories"}:
            raise ParseError("expected a COCO instances file, with 'images', 'annotations' and 'categories'")
        labels = {
            parse_identifier(category.get("id")): parse_identifier(category.get("name"))
            for category in get_object_list(data, "categories")
        }
        images = {image.id: image for image in iterate_coco_images(data)}
        for box in get_object_list(data, "annotations"):
            image_id = parse_identifier(box.get("image_id"))
            category_id = parse_identifier(box.get("category_id"))
            if image_id not in images or category_id not in labels:
                raise ParseError(
                    f"a box has image {image_id} and category {category_id}, which are not both listed"
                )
            images[image_id].captions.append(labels[category_id])
    return CaptionSet(name, list(images.values()))
