"""Which cells of a `metadata.jsonl` hold captions, and how to change one without changing its type."""

from collections.abc import Mapping, Sequence
from typing import Any

from cutline.data.caption_store.stored_caption import TextTransform
from cutline.data.readers import is_label
from cutline.data.readers.captions import ParseError
from cutline.data.readers.columns import CaptionRole, extract_captions, find_columns


def has_text(cell: Any) -> bool:
    return any(text.strip() for text in _read_texts(cell) or ())


def find_label_columns(rows: Sequence[Mapping[str, Any]], role: CaptionRole) -> set[str]:
    """Return the columns that are named like captions but hold other data, as `target` may hold classes."""
    label_columns = set()
    for name in {name for row in rows for name in row}:
        if not find_columns((name,), role).captions:
            continue
        cells = [_read_texts(row.get(name)) for row in rows]
        texts = [text for cell in cells for text in cell or () if text.strip()]
        is_named_for_role = not find_columns((name,), "splits").captions  # Unlike "caption" or "text".
        holds_classes = is_named_for_role and bool(texts) and all(map(is_label, texts))
        if holds_classes or (None in cells and not texts):
            label_columns.add(name)
    return label_columns


def transform_cell(transform: TextTransform, cell: Any) -> Any:
    if isinstance(cell, str):
        return transform(cell)
    if isinstance(cell, list):
        return [transform_cell(transform, item) for item in cell]
    [text] = extract_captions(cell)
    return {key: transform(text) if value == text else value for key, value in cell.items()}


def _read_texts(cell: Any) -> list[str] | None:
    """Return None if `cell` has another type, such as a number."""
    try:
        return extract_captions(cell)
    except ParseError:
        return None
