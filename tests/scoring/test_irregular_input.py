"""Regression tests for inputs found by fuzzing and by saving the same table in different ways."""

import time
import tracemalloc

import pytest

from cutline import CutlineError
from cutline.data.dataset import read_dataset
from cutline.data.readers import read_captions
from cutline.data.readers.image_matching import match_images
from cutline.data.text_corpus import read_texts
from cutline.text.sentences import find_sentence_ends

MAX_CPU_SECONDS = 5  # These inputs take a fraction of a second in linear time, and minutes in quadratic time.


def test_read_captions_is_linear_in_leading_whitespace(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text(" " * 100_000 + "@")
    start = time.process_time()
    with pytest.raises(CutlineError, match="no header"):
        read_captions(path)
    assert time.process_time() - start < MAX_CPU_SECONDS


@pytest.mark.parametrize(
    ("text", "expected_count"),
    [("a" * 100_000, 0), ("." * 100_000 + "a", 0), ("go! " * 30_000, 30_000)],
    ids=["long_word", "long_run_of_stops", "many_sentences"],
)
def test_find_sentence_ends_is_linear(text, expected_count):
    start = time.process_time()
    assert len(find_sentence_ends(text)) == expected_count
    assert time.process_time() - start < MAX_CPU_SECONDS


def test_match_images_bounds_memory_for_deep_path():
    captions = read_captions({"a/" * 10_000 + "b.jpg": "A dog."})
    references = read_captions({"b.jpg": "A cat."})
    tracemalloc.start()
    try:
        assert match_images(captions, references) == references.images
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 10_000_000


def test_read_captions_refuses_region_with_overflowing_coordinate():
    region = {"phrase": "a dog", "x": 10**400, "y": 0, "width": 1, "height": 1}
    with pytest.raises(CutlineError, match=r"entry 1, .* as numbers"):
        read_captions([{"id": 1, "regions": [region]}])


def test_read_captions_skips_separator_declaration_without_header(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("sep=;\na.jpg;A dog, running.\n")
    assert [(image.file, image.captions) for image in read_captions(path).images] == [
        ("a.jpg", ["A dog, running."])
    ]


@pytest.mark.parametrize("split", ["Test.", "\uff54\uff45\uff53\uff54"])
def test_read_captions_normalizes_split_name(split):
    assert read_captions([{"file": "a.jpg", "caption": "A dog.", "split": split}]).images[0].split == "test"


def test_read_texts_skips_title_and_repeated_header(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("Poems\n\nauthor,text\nAnn,One.\nauthor,text\nBo,Two.\n")
    assert [text.captions for text in read_texts(path).images] == [["One."], ["Two."]]


@pytest.mark.parametrize(
    ("table", "message"),
    [("file,split\na.jpg,train\na.jpg,test\n", "two splits"), ("file,fold\na.jpg,1\n", "a 'split' column")],
)
def test_read_dataset_reports_cause_of_invalid_split_table(tmp_path, table, message):
    path = tmp_path / "splits.csv"
    path.write_text(table)
    with pytest.raises(CutlineError, match=message):
        read_dataset({"a.jpg": "A dog."}, splits_path=path)
