"""The second generation pass, in which a style adapter continues a finished caption."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from cutline.decoding.constraints import compile_phrase_pattern
from cutline.decoding.hypothesis import Hypothesis, HypothesisStatus
from cutline.decoding.options import Options
from cutline.metrics.coco_categories import list_category_names
from cutline.text.sentences import count_words, find_sentence_ends

log = logging.getLogger(__name__)

StyleGenerator = Callable[[Options, Sequence[int]], list[list[Hypothesis]]]
"""Takes options and sampling keys, and generates with a style adapter and no image: one row for each key."""

_MIN_CONTINUATION_WORDS = 4
_MAX_CONTINUATION_WORDS = 24
# Nouns for people, in addition to the synonyms of COCO's "person" category.
_IMPLIED_PERSON_NOUNS = """friend friends owner owners wife husband lover lovers boyfriend girlfriend mom dad
    parents neighbor neighbors neighbour neighbours boss guest guests stranger strangers""".split()  # noqa: SIM905


def append_style_continuations(
    hypotheses: list[list[Hypothesis]],
    options: Options,
    sampling_keys: Sequence[int],
    prompt: str,
    generate_with_style: StyleGenerator,
) -> None:
    """Append a styled clause to each image's `hypotheses`, in place. Their scores are not changed."""
    requests: dict[tuple[int, int], Options] = {}  # By image index and rank.
    for image_index, image_hypotheses in enumerate(hypotheses):
        image_options = options.get_row_options(image_index)
        for rank, hypothesis in enumerate(image_hypotheses):
            continuation_options = create_continuation_options(hypothesis, image_options, prompt)
            if continuation_options is not None:
                requests[image_index, rank] = continuation_options

    unstyled_count = sum(map(len, hypotheses))
    if requests:
        row_options = tuple(requests.values())
        results = generate_with_style(
            replace(row_options[0], style="", per_image_options=row_options),
            [sampling_keys[image_index] + rank for image_index, rank in requests],
        )
        for (image_index, rank), styled in zip(requests, results, strict=True):
            if styled and styled[0].status is HypothesisStatus.FINISHED:
                hypotheses[image_index][rank] = hypotheses[image_index][rank]._replace(text=styled[0].text)
                unstyled_count -= 1
    if unstyled_count:
        log.warning(
            "%d captions stay unstyled: no style continuation ended within `max_length`.", unstyled_count
        )


def create_continuation_options(caption: Hypothesis, options: Options, prompt: str) -> Options | None:
    """Return the options that continue the last sentence of `caption`, with it as the forced prefix.

    Return None if it is truncated, a single word, or too near `options.max_length`. The style model has no
    image input, so it generates a separate clause, and nouns for people that the caption lacks are banned.
    """
    if caption.status is not HypothesisStatus.FINISHED:
        return None
    prefix = caption.text.rstrip(".!?, ") + ","
    word_count = count_words(prefix)
    if not 1 < word_count < options.max_length - _MIN_CONTINUATION_WORDS:
        return None
    folded_prefix = prefix.casefold()
    absent_person_nouns = [
        noun
        for noun in (*list_category_names("person"), *_IMPLIED_PERSON_NOUNS)
        if not compile_phrase_pattern(noun).search(folded_prefix)
    ]
    return replace(
        options,
        prompt=prompt,
        beam=1,  # A wider beam finds the most generic continuation.
        n=1,
        best=False,
        opening=prefix,
        keyword=(),
        sentences=1 + len(find_sentence_ends(prefix)),
        min_length=word_count + _MIN_CONTINUATION_WORDS,
        max_length=min(options.max_length, word_count + _MAX_CONTINUATION_WORDS),
        ban=[*options.ban, *absent_person_nouns],
    )
