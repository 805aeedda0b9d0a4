"""Compose a paragraph from the caption of an image and the captions of its regions."""

from collections.abc import Sequence

from cutline.data.caption import Caption
from cutline.metrics.language import is_english
from cutline.metrics.meteor.stemmer import stem_word
from cutline.text.ptb import tokenize_lines

_MIN_NEW_WORD_FRACTION = 0.4
_MAX_LOCATED_AREA_FRACTION = 0.6
_STOP_STEMS = {"the", "and", "with", "imag"}


def compose_paragraph(
    image_caption: Caption, region_captions: Sequence[Caption], image_size: tuple[int, int]
) -> Caption:
    """Return `image_caption` followed by each region caption that adds enough new content words.

    The result has the sum of their log-probabilities and the mean of their scores.
    """
    captions = [image_caption]
    sentences = [image_caption.text]
    used_stems = _extract_content_stems(image_caption)
    for region in region_captions:
        stems = _extract_content_stems(region)
        if len(stems - used_stems) < max(1, _MIN_NEW_WORD_FRACTION * len(stems)):
            continue
        sentence = region.text
        if is_english([image_caption.text, region.text]):
            position = _describe_box_position(region.box or (), image_size)
            if position:
                sentence = f"{position}, {sentence[0].lower()}{sentence[1:]}"
        sentences.append(sentence)
        captions.append(region)
        used_stems |= stems
    logprobs = [caption.logprob for caption in captions if caption.logprob is not None]
    return Caption(
        text=" ".join(sentences),
        logprob=round(sum(logprobs), 4) if logprobs else None,
        score=round(sum(caption.score or 0 for caption in captions) / len(captions), 4),
        cut_off=any(caption.cut_off for caption in captions),
    )


def _extract_content_stems(caption: Caption) -> set[str]:
    """Return the stems of the content words. ASCII words of one or two letters count as function words."""
    words = tokenize_lines([caption.text])[0].split()
    return {stem_word(word) for word in words if len(word) > 2 or not word.isascii()} - _STOP_STEMS


def _describe_box_position(box: Sequence[int], image_size: tuple[int, int]) -> str:
    """Return a phrase such as "On the left", or "" if `box` covers most of the image."""
    left, top, width, height = box
    image_width, image_height = image_size
    if width * height > _MAX_LOCATED_AREA_FRACTION * image_width * image_height:
        return ""
    # The box's center relative to the image's, from -0.5 to 0.5.
    offset_x = (left + width / 2) / image_width - 0.5
    offset_y = (top + height / 2) / image_height - 0.5
    if max(abs(offset_x), abs(offset_y)) < 1 / 6:
        return "In the middle"
    if abs(offset_x) > abs(offset_y):
        return "On the left" if offset_x < 0 else "On the right"
    return "At the top" if offset_y < 0 else "At the bottom"
