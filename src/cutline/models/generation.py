"""Call a model's `generate` in batches, and convert its hypotheses to `Caption` objects."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from cutline.data.caption import Caption
from cutline.decoding.hypothesis import Hypothesis, HypothesisStatus
from cutline.decoding.options import Options
from cutline.models.caption_model import CaptionModel


def generate_captions(
    model: CaptionModel, features: Tensor, options: Options, sampling_keys: Sequence[int] | None = None
) -> list[Caption]:
    """Return a `Caption` for each row of `features`, in batches that fit `model.max_decoder_rows`."""
    batch_size = max(1, model.max_decoder_rows // options.rows_per_image)
    captions = []
    for start in range(0, len(features), batch_size):
        rows = slice(start, start + batch_size)
        batch_options = replace(options, per_image_options=options.per_image_options[rows])
        batch_keys = None if sampling_keys is None else sampling_keys[rows]
        with model.device_config.acquire_compute_lock():
            results = model.generate(features[rows], batch_options, batch_keys)
        captions += [select_caption(model, hypotheses, options) for hypotheses in results]
    return captions


def to_caption(model: CaptionModel, hypothesis: Hypothesis, options: Options) -> Caption:
    return Caption(
        text=model.format_caption(hypothesis, options),
        logprob=None if math.isnan(hypothesis.logprob) else round(hypothesis.logprob, 4),
        score=round(hypothesis.compute_score(options.length_penalty), 4),
        cut_off=hypothesis.status is HypothesisStatus.TRUNCATED,
    )


def select_caption(model: CaptionModel, hypotheses: list[Hypothesis], options: Options) -> Caption:
    """Return the first hypothesis that reaches `min_score`, with the others as its alternatives.

    If there is none, return a `Caption` whose `error` gives the reason.
    """
    if not hypotheses:
        return Caption(error="the model generated no caption that the options allow")
    min_score = -math.inf if options.min_score is None else options.min_score
    captions = [
        to_caption(model, hypothesis, options)
        for hypothesis in hypotheses
        if hypothesis.compute_score(options.length_penalty) >= min_score
    ]
    if not captions:
        return Caption(error=f"no caption scored at least `min_score` ({options.min_score})")
    return replace(captions[0], alternatives=tuple(captions[1:]))
