"""`cutline.score`: read and tokenize results and references, and compute every applicable metric."""

import logging
import operator
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from itertools import chain, islice
from typing import Any

from cutline.data.readers import CaptionedImage, CaptionSource, read_captions
from cutline.data.readers.captions import format_name_list
from cutline.data.readers.image_matching import match_images
from cutline.data.readers.instances import read_instances
from cutline.errors import CutlineError
from cutline.metrics import METRICS, TOKENIZERS, diversity
from cutline.metrics.bleu import compute_bleu
from cutline.metrics.chair import compute_chair, find_reference_objects
from cutline.metrics.cider import DocumentFrequencies, compute_cider
from cutline.metrics.coco_categories import get_category
from cutline.metrics.corpus import AlignedCorpus, align_corpus
from cutline.metrics.language import is_english, is_english_code
from cutline.metrics.meteor import compute_meteor
from cutline.metrics.pairs import CandidateReferencePairs
from cutline.metrics.rouge import compute_rouge_l
from cutline.metrics.scores import Scores
from cutline.metrics.statistics import MetricUnavailableError
from cutline.text.ptb import is_segmented, tokenize_lines

# Increment whenever a code change can alter a score.
_REVISION = 1

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ScoringConfig:
    """The keyword arguments of `cutline.score` and `cutline.compare`. `score` documents each field."""

    metrics: Collection[str] | None = None
    frequencies: CaptionSource | None = None
    train: CaptionSource | None = None
    boxes: CaptionSource | None = None
    language: str | None = None
    tokenizer: str | None = None

    def __post_init__(self) -> None:
        if self.metrics is not None and (not self.metrics or set(self.metrics) - set(METRICS)):
            raise CutlineError(
                f"`metrics` must list one or more of {', '.join(METRICS)}, not {self.metrics!r}."
            )
        if self.tokenizer not in (None, *TOKENIZERS):
            raise CutlineError(
                f"`tokenizer` must be one of {format_name_list(TOKENIZERS)}, not {self.tokenizer!r}."
            )
        for option, metric in (("frequencies", "cider"), ("train", "diversity"), ("boxes", "chair")):
            if getattr(self, option) is not None and metric not in (self.metrics or METRICS):
                raise CutlineError(f"`{option}` is for the metric {metric}, which is not in `metrics`.")


def score(results: CaptionSource, references: CaptionSource, **options: Any) -> Scores:
    """Score one caption per image against its references.

    Skipped images and metrics are logged as warnings, and listed in the result's `notes`.

    Args:
        results: The path of a caption file, or the same data as dicts and lists, such as `{id: caption}`.
        references: A path or data in the same forms, such as `{id: [captions]}`.
        **options: Any of the keyword arguments below.

    Keyword Args:
        metrics: Names out of "bleu", "meteor", "rouge", "cider", "diversity" and "chair". A listed metric
            that cannot be computed is an error. By default, all that can be computed.
        frequencies: Captions that provide CIDEr's document frequencies. By default, `references`.
        train: Training captions, for the fraction of results that occur among them.
        boxes: A COCO instances file, as additional ground truth for CHAIR.
        language: A language code, such as "en". By default, detected from `references`.
        tokenizer: "ptb", "coco" or "none". By default "ptb", or "coco" for word-segmented captions.

    Returns:
        A dict of corpus scores with coco-caption's keys, which also has `per_image`, `intervals()`,
            `signature` and `notes`.
    """
    corpus = align_corpus([read_captions(results, "results")], read_captions(references))
    return score_corpus(corpus, ScoringConfig(**options))[0]


def score_corpus(corpus: AlignedCorpus, options: ScoringConfig) -> list[Scores]:
    """Return the scores of each system in `corpus`, and log the notes as warnings."""
    scorer = _Scorer(corpus, options)
    systems = [scorer.score_system(captions) for captions in corpus.captions]
    for note in scorer.notes:
        logger.warning(note)
    return systems


class _Scorer:
    """State shared by all systems: the tokenized references, and the files that `options` names."""

    def __init__(self, corpus: AlignedCorpus, options: ScoringConfig) -> None:
        self.corpus = corpus
        self.options = options
        self.notes = list(corpus.notes)
        # Keep existing word segmentation, as coco-caption does, if all results and the references have it.
        caption_groups = [
            *corpus.captions,
            (text for image in corpus.references.images for text in image.captions),
        ]
        self.tokenizer = options.tokenizer or ("coco" if all(map(is_segmented, caption_groups)) else "ptb")
        self.references = self._tokenize_images(corpus.references.images)
        if options.language:
            self.is_english = is_english_code(options.language)
        else:
            self.is_english = is_english(list(chain.from_iterable(self.references)))

    def score_system(self, captions: list[str]) -> Scores:
        pairs = CandidateReferencePairs(self._tokenize_captions(captions), self.references)
        scores = Scores(self.corpus.image_names, captions, self.corpus.failed_names, self.notes)
        scores.missing = self.corpus.missing_names
        for metric in (name for name in METRICS if name in (self.options.metrics or METRICS)):
            try:
                self._compute_metric(metric, pairs, scores)
            except MetricUnavailableError as reason:
                if self.options.metrics:
                    raise CutlineError(f"{METRICS[metric]} cannot be computed: {reason}.") from reason
                self._add_note(f"{METRICS[metric]} is skipped: {reason}.")
        if all(map(operator.contains, self.references, pairs.candidates)):
            self._add_note(
                "Every result equals one of its references. Check the names of the columns or keys."
            )
        scores.signature = self._signature
        return scores

    def _compute_metric(self, metric: str, pairs: CandidateReferencePairs, scores: Scores) -> None:
        match metric:
            case "meteor" | "chair" if not self.is_english:
                raise MetricUnavailableError(
                    "it supports only English, and these captions seem not to be (`language='en'` overrides)"
                )
            case "cider" if len(self.references) < 2 and self.options.frequencies is None:
                raise MetricUnavailableError(
                    "it weights n-grams by inverse document frequency, so for one image it is always 0. "
                    "Supply document frequencies from more captions with `frequencies`"
                )
            case "bleu":
                scores.add_statistics(compute_bleu(pairs))
            case "meteor":
                scores.add_statistics(compute_meteor(pairs))
            case "rouge":
                scores.add_statistics(compute_rouge_l(pairs))
            case "cider":
                scores.add_statistics(compute_cider(pairs, self._frequencies))
            case "diversity":
                scores.update(diversity.compute_diversity(pairs.candidates))
                if self._training_lines is not None:
                    scores.add_statistics(
                        diversity.compute_seen_fraction(pairs.candidates, self._training_lines)
                    )
                if self.is_english:
                    scores.add_statistics(diversity.compute_bad_ending_fraction(pairs.candidates))
            case "chair":
                statistics, scores.invented_objects = compute_chair(pairs.candidates, self._reference_objects)
                scores.add_statistics(*statistics)

    def _add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _tokenize_captions(self, captions: Iterable[str]) -> list[str]:
        if self.tokenizer == "none":
            return [" ".join(caption.split()) for caption in captions]
        return tokenize_lines(captions, multilingual=self.tokenizer == "ptb")

    def _tokenize_images(self, images: Sequence[CaptionedImage]) -> list[list[str]]:
        lines = iter(self._tokenize_captions(caption for image in images for caption in image.captions))
        return [list(islice(lines, len(image.captions))) for image in images]

    @cached_property
    def _frequencies(self) -> DocumentFrequencies | None:
        if self.options.frequencies is None:
            return None
        captions = read_captions(self.options.frequencies)
        images = self._tokenize_images(captions.get_training_images())
        if len(images) < 2:
            raise CutlineError(f"{captions.source}: document frequencies need more than one image.")
        return DocumentFrequencies.from_pairs(CandidateReferencePairs([], images))

    @cached_property
    def _training_lines(self) -> set[str] | None:
        if self.options.train is None:
            return None
        images = read_captions(self.options.train).get_training_images()
        return set(chain.from_iterable(self._tokenize_images(images)))

    @cached_property
    def _reference_objects(self) -> list[set[str]]:
        """The COCO categories in each image, according to its references and boxes."""
        image_objects = [find_reference_objects(lines) for lines in self.references]
        if self.options.boxes is None:
            return image_objects
        boxes = read_instances(self.options.boxes)
        references = self.corpus.references
        matches = match_images(references, boxes)
        if not any(matches):
            raise CutlineError(f"{boxes.source}: none of the scored images is listed.")
        unlisted_names = [
            image.name for image, match in zip(references.images, matches, strict=True) if not match
        ]
        if unlisted_names:
            self._add_note(
                f"{boxes.source} does not list {format_name_list(unlisted_names)}; "
                "CHAIR uses only their references."
            )
        for objects, match in zip(image_objects, matches, strict=True):
            if match:
                objects.update(map(get_category, match.captions))
        return image_objects

    @cached_property
    def _signature(self) -> str:
        """The settings that must be equal for two scores to be comparable. Independent of image order."""
        text = "\n".join(sorted("\t".join(sorted(lines)) for lines in self.references))
        min_count = min(map(len, self.references))
        max_count = max(map(len, self.references))
        parts = {
            "cutline": _REVISION,
            "images": len(self.references),
            "refs": min_count if min_count == max_count else f"{min_count}-{max_count}",
            "refs-hash": sha256(text.encode(errors="surrogatepass")).hexdigest()[:8],
            "tok": self.tokenizer,
            "df": self._frequencies.compute_fingerprint() if self._frequencies else "refs",
            "boxes": "no" if self.options.boxes is None else "yes",
        }
        return "|".join(f"{name}:{value}" for name, value in parts.items())
