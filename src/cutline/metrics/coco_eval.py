"""A drop-in replacement for pycocoevalcap's `COCOEvalCap`."""

from collections.abc import Iterable
from typing import Any

from cutline.data.readers import CaptionedImage, CaptionSet
from cutline.data.readers.captions import merge_image_rows
from cutline.data.readers.columns import extract_captions
from cutline.data.readers.text_io import add_error_context
from cutline.metrics.corpus import align_corpus
from cutline.metrics.scoring import ScoringConfig, score_corpus

_SCORE_KEYS = ("Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "METEOR", "ROUGE_L", "CIDEr")
# These reproduce pycocoevalcap's scores, including METEOR, in any language.
_PYCOCOEVALCAP_OPTIONS: dict[str, Any] = {"tokenizer": "coco", "language": "en"}


class COCOEvalCap:
    """A drop-in replacement for pycocoevalcap's class of the same name, without SPICE.

    Args:
        coco: A pycocotools `COCO` object with the references.
        cocoRes: A pycocotools `COCO` object with the results, as returned by `coco.loadRes`.
        **options: Keyword arguments of `cutline.score`. The defaults are `tokenizer="coco"` and
            `language="en"`.
    """

    def __init__(self, coco: Any, cocoRes: Any, **options: Any) -> None:
        self.coco = coco
        self.cocoRes = cocoRes
        self.params = {"image_id": coco.getImgIds()}
        self.eval: dict[str, float] = {}
        self.imgToEval: dict[Any, dict[str, Any]] = {}
        self.evalImgs: list[dict[str, Any]] = []
        self._options = ScoringConfig(**_PYCOCOEVALCAP_OPTIONS | options)

    def evaluate(self) -> None:
        """Score `params["image_id"]`, print the scores, and set `eval`, `imgToEval` and `evalImgs`."""
        image_ids = list(dict.fromkeys(self.params["image_id"]))
        results = _read_coco_captions("cocoRes", self.cocoRes, image_ids)
        references = _read_coco_captions("coco", self.coco, image_ids)
        for image in references.images:
            # pycocoevalcap counts empty references. "." has no tokens either, but is not filtered out.
            image.captions = [caption.strip() or "." for caption in image.captions]
        [scores] = score_corpus(align_corpus([results], references), self._options)

        for key in _SCORE_KEYS:
            if key in scores:
                self.setEval(scores[key], key)
                self.setImgToEvalImgs([row[key] for row in scores.per_image.values()], image_ids, key)
            elif key == "CIDEr" and self._options.metrics is None:
                # A single image: pycocoevalcap reports 0, and a warning has explained why.
                self.setEval(0.0, key)
                self.setImgToEvalImgs([0.0], image_ids, key)
        self.setEvalImgs()
        for key, value in self.eval.items():
            print(f"{key}: {value:.3f}")

    # Existing scripts call these three methods to add custom metrics.

    def setEval(self, score: float, method: str) -> None:
        """Store the corpus-level `score` in `eval`.

        Args:
            score: The corpus-level value.
            method: The name of the metric.
        """
        self.eval[method] = score

    def setImgToEvalImgs(self, scores: Iterable[Any], imgIds: Iterable[Any], method: str) -> None:
        """Store per-image scores in `imgToEval`.

        Args:
            scores: One value per image.
            imgIds: The image ids, in the order of `scores`.
            method: The name of the metric.
        """
        for image_id, value in zip(imgIds, scores, strict=True):
            self.imgToEval.setdefault(image_id, {"image_id": image_id})[method] = value

    def setEvalImgs(self) -> None:
        """Set `evalImgs` to the values of `imgToEval`."""
        self.evalImgs = list(self.imgToEval.values())


def _read_coco_captions(name: str, coco: Any, image_ids: list[Any]) -> CaptionSet:
    """Return the captions of `image_ids`. Unlike ids in a caption file, these are used verbatim."""
    with add_error_context(name):
        rows = (
            CaptionedImage(str(image_id), captions=extract_captions(coco.imgToAnns.get(image_id)))
            for image_id in image_ids
        )
        return CaptionSet(name, merge_image_rows(rows))
