"""Check that the model's output language matches the language of a page."""

import re
from collections.abc import Sequence

from cutline.errors import CutlineError
from cutline.metrics.language import is_english, is_english_code
from cutline.storage.model_directory import is_cutline_model, read_vocabulary

_FREQUENT_WORD_COUNT = 50
_MIN_DETECTION_LETTERS = 15
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


def detect_model_language(models: Sequence[str]) -> str:
    """Return "en", or raise `CutlineError` if the vocabulary of a trained model is not English."""
    from cutline.storage.hub import resolve_model_directory

    for name in models:
        if name == "default":
            continue
        directory = resolve_model_directory(name)
        if not is_cutline_model(directory):
            continue
        tokens = read_vocabulary(directory).tokens
        # The most frequent tokens come first, but fine-tuning appends new ones, so check both.
        if not (is_english(tokens[:_FREQUENT_WORD_COUNT]) and is_english(tokens)):
            raise CutlineError(
                f"{name}: the vocabulary does not appear to be English. Set its language with --language."
            )
    return "en"


def describe_language_mismatch(model_language: str, page_language: str, text_sample: str) -> str:
    """Return why alt text in `model_language` does not suit the page, or "" if it does.

    If `page_language` is empty, the language is detected from `text_sample`.
    """
    if page_language:
        if _get_primary_subtag(page_language) == _get_primary_subtag(model_language):
            return ""
        return f"the page is in {page_language}, and the model generates {model_language}"
    # In a legacy encoding, the bytes that are not valid UTF-8 are non-ASCII letters.
    text_sample = _UNDECODED_BYTE.sub("\u00e9", text_sample)
    if sum(map(str.isalpha, text_sample)) < _MIN_DETECTION_LETTERS:
        return ""
    if is_english_code(model_language) and is_english([text_sample]):
        return ""
    return (
        f"the page declares no language, and may not be in {model_language}. "
        f"If it is, add --page-language {model_language}"
    )


def _get_primary_subtag(language_code: str) -> str:
    return "en" if is_english_code(language_code) else re.split("[-_]", language_code.lower())[0]
