"""Read text that need not be paired with images: style sentences, domain text or poems."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from cutline.data.dataset import Dataset, Example, StrPath, StyleCorpus
from cutline.data.readers import CaptionedImage, CaptionSet, read_captions
from cutline.data.readers.captions import IMAGE_SUFFIX_PATTERN, MAX_CAPTION_LENGTH
from cutline.data.readers.columns import find_columns
from cutline.data.readers.csv_formats import read_table, read_unnamed_table
from cutline.data.readers.image_matching import match_images
from cutline.data.readers.json_formats import parse_json
from cutline.data.readers.spreadsheets import read_workbook_texts
from cutline.data.readers.text_io import (
    JSON_SUFFIXES,
    TABLE_SUFFIXES,
    WORKBOOK_SUFFIXES,
    add_error_context,
    read_text,
    split_nonempty_lines,
)
from cutline.errors import CutlineError
from cutline.text.sentences import has_words

StyleFiles = Mapping[str, StrPath]


def read_texts(file: Path, is_poetry: bool = False) -> CaptionSet:
    """Read a caption file, or texts without image names, for which `is_positional` is True.

    In plain text, each line is one text. With `is_poetry`, texts are separated by blank lines.
    """
    if file.suffix.lower() in WORKBOOK_SUFFIXES:
        with add_error_context(str(file)):
            texts = read_workbook_texts(file)
    else:
        text = read_text(file)
        with add_error_context(str(file)):
            texts = _parse_texts(text, file.suffix.lower(), is_poetry)
    if texts is None:
        return read_captions(file)
    if any(len(caption) > MAX_CAPTION_LENGTH for entry in texts for caption in entry.captions):
        raise CutlineError(f"{file}: a text exceeds the limit of {MAX_CAPTION_LENGTH:,} characters.")
    return CaptionSet(str(file), texts, is_positional=True)


def _parse_texts(text: str, suffix: str, is_poetry: bool) -> list[CaptionedImage] | None:
    """Return None if the text names images, and so is a caption file."""
    if suffix in JSON_SUFFIXES:
        return _extract_unnamed_texts(parse_json(text))
    if suffix in TABLE_SUFFIXES:
        return None if read_table(text, "references") else read_unnamed_table(text)
    lines = split_nonempty_lines(text)
    if 2 * sum(bool(IMAGE_SUFFIX_PATTERN.search(line)) for line in lines) > len(lines):
        return None
    parts = filter(None, map(str.strip, re.split(r"\n\s*\n", text))) if is_poetry else lines
    return [CaptionedImage(captions=[part]) for part in parts]


def _extract_unnamed_texts(data: Any) -> list[CaptionedImage] | None:
    """Return the texts of JSON objects that name no image, or None for any other data."""
    rows = data if isinstance(data, list) else [data]
    if not all(isinstance(row, dict) for row in rows):
        return None
    row_columns = [find_columns(tuple(row), "references") for row in rows]
    if any(columns.has_image_column for columns in row_columns) or not any(
        columns.captions for columns in row_columns
    ):
        return None
    return [
        columns.parse_unnamed_row(list(row.values())) for columns, row in zip(row_columns, rows, strict=True)
    ]


def create_style_corpus(style_captions: CaptionSet, dataset: Dataset) -> StyleCorpus:
    """Return the style's sentences, except those of images that `style_captions` or `dataset` holds out."""
    images = [image for image in style_captions.images if image.split in (None, "train", "restval")]
    dataset_images = [CaptionedImage(example.id, example.name) for example in dataset.examples]
    examples = {id(image): example for image, example in zip(dataset_images, dataset.examples, strict=True)}
    if not style_captions.is_positional and images and dataset_images:
        matches = match_images(
            replace(style_captions, images=images), CaptionSet(dataset.source, dataset_images)
        )
    else:
        matches = [None] * len(images)

    sentences: list[str] = []
    paired_examples: list[Example] = []
    for image, match in zip(images, matches, strict=True):
        captions = list(filter(has_words, image.captions))
        example = examples.get(id(match))
        if captions and (example is None or example.split == "train"):
            sentences += captions
            if example:
                paired_examples.append(replace(example, captions=captions))
    if not sentences:
        raise CutlineError(f"{style_captions.source}: it has no sentence to train on.")
    return StyleCorpus(style_captions.source, sentences, paired_examples)
