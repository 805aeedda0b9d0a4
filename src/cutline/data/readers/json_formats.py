"""Captions as JSON, JSON Lines, or Python dicts and lists: COCO, Karpathy, rows and maps."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from cutline.data.readers.captions import (
    IMAGE_SUFFIX_PATTERN,
    CaptionedImage,
    ParseError,
    format_name_list,
    normalize_split_name,
)
from cutline.data.readers.columns import (
    CaptionRole,
    create_captioned_image,
    extract_captions,
    find_columns,
    parse_identifier,
)
from cutline.data.readers.visual_genome import has_regions, read_regions

_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_FILE_NAME = re.compile(rf"\S+{IMAGE_SUFFIX_PATTERN.pattern}")
_MAX_ROW_KEY_COUNT = 100


def parse_json(text: str) -> Any:
    """Return one JSON document, or a list of documents for JSON Lines and concatenated JSON."""
    decoder = json.JSONDecoder(object_pairs_hook=_create_unique_key_dict)
    documents = []
    offset = 0
    try:
        while start := _NOT_SPACE.search(text, offset):
            document, offset = decoder.raw_decode(text, start.start())
            documents.append(document)
    except json.JSONDecodeError as error:
        raise ParseError(
            f"line {error.lineno}, column {error.colno} is not valid JSON: {error.msg}"
        ) from error
    except (RecursionError, ValueError) as error:
        raise ParseError(f"the JSON exceeds Python's limits on nesting or size ({error})") from error
    return documents[0] if len(documents) == 1 else documents


def _create_unique_key_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        repeated = [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]
        raise ParseError(f"a JSON object repeats {format_name_list(repeated)}")
    return mapping


def is_positional_list(data: object) -> bool:
    """Return whether `data` is a list whose images are identified only by index."""
    return isinstance(data, Sequence) and not any(isinstance(item, Mapping) for item in data)


def read_json_data(data: object, role: CaptionRole) -> Iterable[CaptionedImage]:
    if isinstance(data, Mapping):
        return _read_mapping(data, role)
    if not isinstance(data, Sequence):
        raise ParseError(f"expected a path, a dict or a list, not {type(data).__name__}")
    if is_positional_list(data):
        return (_read_positional_item(index, extract_captions(item)) for index, item in enumerate(data))
    return read_regions(data) if has_regions(data) else _read_rows(data, role)


def _read_positional_item(index: int, captions: list[str]) -> CaptionedImage:
    if captions and _FILE_NAME.fullmatch(captions[0]):
        raise ParseError(
            f"{captions[0]!r} is a file name, not a caption. Use a map from file names to captions"
        )
    return CaptionedImage(str(index), captions=captions)


def _read_mapping(data: Mapping[Any, Any], role: CaptionRole) -> Iterable[CaptionedImage]:
    if isinstance(data.get("regions"), list) and has_regions([data]):  # JSON Lines with one line.
        return read_regions([data])
    if "annotations" in data:
        return _read_coco(data, role)
    if objects := get_object_list(data, "images"):
        return map(_read_karpathy, objects) if "sentences" in objects[0] else _read_rows(objects, role)
    columns = find_columns(tuple(data), role) if len(data) <= _MAX_ROW_KEY_COUNT else None
    if columns and columns.has_image_column and (columns.captions or columns.error is not None):
        return _read_rows([data], role)  # JSON Lines with one line.
    for wrapper in ("results", "predictions", "data"):
        if wrapper in data:
            return _read_rows(get_object_list(data, wrapper), role)
    return (_read_item(key, value, role) for key, value in data.items())


def _read_item(key: object, value: object, role: CaptionRole) -> CaptionedImage:
    try:
        if isinstance(value, Mapping):
            columns = find_columns(tuple(value), role)
            if columns.captions:
                return replace(columns, id=len(value)).parse_row([*value.values(), key])
        return create_captioned_image(parse_identifier(key), "", extract_captions(value))
    except ParseError as error:
        raise ParseError(f"under {key!r}, {error}") from error


def get_object_list(data: Mapping[Any, Any], key: str) -> Sequence[Mapping[str, Any]]:
    objects = data.get(key, [])
    if not isinstance(objects, list) or not all(isinstance(item, dict) for item in objects):
        raise ParseError(f"{key!r} must be a list of objects")
    return objects


def iterate_coco_images(data: Mapping[Any, Any]) -> Iterator[CaptionedImage]:
    for image in get_object_list(data, "images"):
        yield create_captioned_image(
            parse_identifier(image.get("id")), parse_identifier(image.get("file_name") or ""), []
        )


def _read_coco(data: Mapping[Any, Any], role: CaptionRole) -> Iterator[CaptionedImage]:
    captioned = list(_read_rows(get_object_list(data, "annotations"), role))
    ids = {image.id for image in captioned}
    yield from (image for image in iterate_coco_images(data) if image.id in ids)
    yield from captioned


def _read_karpathy(image: Mapping[str, Any]) -> CaptionedImage:
    def get_first_value(*keys: str) -> str:
        return next((parse_identifier(image[key]) for key in keys if image.get(key) is not None), "")

    file = "/".join(filter(None, (get_first_value("filepath"), get_first_value("filename", "file_name"))))
    result = create_captioned_image(
        get_first_value("cocoid", "imgid"), file, extract_captions(image.get("sentences"))
    )
    result.split = normalize_split_name(get_first_value("split"))
    return result


def _read_rows(rows: Iterable[object], role: CaptionRole) -> Iterator[CaptionedImage]:
    for number, row in enumerate(rows, start=1):
        try:
            if not isinstance(row, Mapping):
                raise ParseError(f"expected an object, not {row!r:.60}")
            columns = find_columns(tuple(row), role)
            if not columns.has_image_column or not (columns.captions or columns.error is not None):
                raise ParseError(
                    f"expected an 'image_id' or 'file', and a 'caption'; "
                    f"found {format_name_list(list(row), 8)}"
                )
            yield columns.parse_row(list(row.values()))
        except ParseError as error:
            raise ParseError(f"in entry {number}, {error}") from error
