"""Generate one complete sentence per image within a length limit, by retrying and never by truncating."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cutline.data.caption import Caption
from cutline.text.sentences import split_sentences

if TYPE_CHECKING:
    from cutline.pipelines.captioner import Captioner

# Each retry uses a wider beam and a stronger preference for short captions.
_RETRY_OVERRIDES: tuple[dict[str, Any], ...] = (
    {"beam": 5, "n": 5, "length_penalty": 0},
    {"beam": 12, "n": 12, "length_penalty": -1},
)


def generate_alt_texts(captioner: "Captioner", images: Sequence[Path], max_chars: int) -> Iterator[Caption]:
    """Yield a sentence of at most `max_chars` characters, or an error, for each of `images` in order."""
    length_error = f"the model generated no complete sentence within --max-chars {max_chars}"
    for batch in captioner.iter_caption_batches(images, captioner.resolve_options()):
        results = {caption.file: _select_sentence_within_limit(caption, max_chars) for caption in batch}
        for retry_overrides in _RETRY_OVERRIDES:
            pending_files = [file for file, result in results.items() if file and not result]
            if not pending_files:
                break
            unsupported = captioner.model.unsupported_options
            overrides = {name: value for name, value in retry_overrides.items() if name not in unsupported}
            options = captioner.resolve_options(**overrides)
            for retry_batch in captioner.iter_caption_batches(pending_files, options):
                for caption in retry_batch:
                    results[caption.file] = _select_sentence_within_limit(caption, max_chars)
        for file, result in results.items():
            yield result or Caption(file=file, error=length_error)


def _select_sentence_within_limit(caption: Caption, max_chars: int) -> Caption | None:
    """Return the first sentence of the best candidate in which it is complete and fits, or None.

    A `caption` that has an error is returned unchanged.
    """
    if caption.error:
        return caption
    for candidate in (caption, *caption.alternatives):
        single_line = " ".join(candidate.text.split())
        sentences = split_sentences("".join(filter(str.isprintable, single_line)))
        complete_sentences = sentences[:-1] if candidate.cut_off else sentences
        if complete_sentences and len(complete_sentences[0]) <= max_chars:
            return Caption(complete_sentences[0], file=caption.file)
    return None
