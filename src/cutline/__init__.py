"""Caption images offline, train a captioner on your own, and score captions as the papers do."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # For editors and type checkers, which cannot follow the table below.
    from cutline.apps.explain import explain as explain
    from cutline.apps.image_search import Index as Index
    from cutline.data.caption import Caption as Caption
    from cutline.decoding.options import Options as Options
    from cutline.errors import CutlineError as CutlineError
    from cutline.errors import ImageError as ImageError
    from cutline.jobs.evaluate import evaluate as evaluate
    from cutline.jobs.train import train as train
    from cutline.metrics.cider import CiderReward as CiderReward
    from cutline.metrics.coco_eval import COCOEvalCap as COCOEvalCap
    from cutline.metrics.comparison import compare as compare
    from cutline.metrics.scoring import score as score
    from cutline.pipelines.captioner import Captioner as Captioner
    from cutline.pipelines.captioner import load as load
    from cutline.retrieval.siglip_scorer import Matcher as Matcher

# Each name is imported on first use, so that importing Cutline costs nothing.
_LAZY_IMPORTS = {
    "load": "cutline.pipelines.captioner",
    "train": "cutline.jobs.train",
    "evaluate": "cutline.jobs.evaluate",
    "explain": "cutline.apps.explain",
    "Index": "cutline.apps.image_search",
    "Captioner": "cutline.pipelines.captioner",
    "Caption": "cutline.data.caption",
    "Options": "cutline.decoding.options",
    "ImageError": "cutline.errors",
    "CutlineError": "cutline.errors",
    "CiderReward": "cutline.metrics.cider",
    "COCOEvalCap": "cutline.metrics.coco_eval",
    "compare": "cutline.metrics.comparison",
    "Matcher": "cutline.retrieval.siglip_scorer",
    "score": "cutline.metrics.scoring",
}

__all__ = list(_LAZY_IMPORTS)


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'cutline' has no attribute {name!r}")
    return getattr(import_module(_LAZY_IMPORTS[name]), name)
