"""The beam search that all autoregressive models share, batched across images and beams.

Greedy search is a beam of size 1. Sampling is `n` beams of size 1 whose tokens are ranked with Gumbel noise.
"""

import secrets
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cutline.decoding.beams import Beam, ConstrainedBeam
from cutline.decoding.cancellation import check_cancelled
from cutline.decoding.decoder import Decoder, HasLogitsProcessor, LogitsProcessor, StateT
from cutline.decoding.expansion import HypothesisExpander
from cutline.decoding.guidance import StyleGuidance
from cutline.decoding.hypothesis import Hypothesis
from cutline.decoding.nbest import rerank_by_mbr, select_nbest
from cutline.decoding.options import Options
from cutline.decoding.sampling import TokenCandidates, add_gumbel_noise
from cutline.text.tokenizer import Tokenizer


def search_nbest(
    decoder: Decoder[StateT], features: Tensor, options: Options, sampling_keys: Sequence[int] | None = None
) -> list[list[Hypothesis]]:
    """Return up to `options.n` distinct hypotheses per image, best first, finished before truncated.

    `sampling_keys` has an integer for each image, by default its index. It seeds the image's random generator
    together with `options.seed`, so that the image gets the same samples in any batch.
    """
    results = run_beam_search(decoder, features, options, sampling_keys)
    if not options.best:
        return [select_nbest(hypotheses, options) for hypotheses in results]
    samples = run_beam_search(decoder, features, options.create_mbr_sampling_options(), [0] * len(features))
    return [
        rerank_by_mbr(hypotheses, image_samples, options)
        for hypotheses, image_samples in zip(results, samples, strict=True)
    ]


@torch.inference_mode()
def run_beam_search(
    decoder: Decoder[StateT], features: Tensor, options: Options, sampling_keys: Sequence[int] | None = None
) -> list[list[Hypothesis]]:
    """Return each image's finished and truncated hypotheses, unsorted and with duplicates.

    With sampling, these are `options.n` independent samples.
    """
    if sampling_keys is None:
        sampling_keys = range(len(features))
    beams_by_image = _create_initial_beams(decoder.tokenizer, options, sampling_keys)
    state = decoder.init_state(features, options)
    logits_processor = _create_logits_processor(decoder, features, options)
    start_token_ids = (decoder.decoder_start_token_id,)
    # One row may supply a whole beam, and constraints reject some tokens, so this leaves a margin.
    # It affects only speed: `TokenCandidates` sorts the rest of a row on demand.
    precomputed_token_count = 2 * options.beam_size + 3

    beams = [beam for image_beams in beams_by_image for beam in image_beams]
    while beams:
        check_cancelled()
        # The decoder's batch has one row for each active hypothesis of each beam.
        hypotheses = [hypothesis for beam in beams for hypothesis in beam.active]
        token_ids = torch.tensor([hypothesis.token_ids[-1:] or start_token_ids for hypothesis in hypotheses])
        state_rows = torch.tensor([hypothesis.state_row for hypothesis in hypotheses])
        output = decoder.decode_step(token_ids, state.select_rows(state_rows))
        state = output.state
        logprobs = decoder.compute_logits(output.hidden[:, -1]).float().log_softmax(-1)  # (batch, vocab_size)

        ranking_scores = logprobs
        if options.is_sampling:
            ranking_scores = add_gumbel_noise(logprobs, options, [beam.rng for beam in beams])
        logit_biases = logits_processor(hypotheses, logprobs) if logits_processor else None
        candidates = TokenCandidates(logprobs, ranking_scores, precomputed_token_count, logit_biases)

        first_row = 0
        for beam in beams:
            row_count = len(beam.active)  # `advance_step` replaces `beam.active`.
            beam.advance_step(candidates, first_row)
            first_row += row_count
        beams = [beam for beam in beams if beam.active]

    return [
        [hypothesis for beam in image_beams for hypothesis in beam.finished] for image_beams in beams_by_image
    ]


def restrict_vocabulary(logprobs: Tensor, allowed_mask: Tensor, special_token_id: int) -> Tensor:
    """Return `logprobs` (batch, vocab_size) with -inf outside `allowed_mask`.

    The removed probability mass goes to `special_token_id`, which the search never selects. So the allowed
    tokens keep their log-probabilities under the search's `log_softmax`.
    """
    restricted = logprobs.masked_fill(~allowed_mask, -torch.inf)
    restricted[:, special_token_id] = -torch.inf
    restricted[:, special_token_id] = (1 - restricted.exp().sum(dim=1)).clamp(min=1e-12).log()
    return restricted


def _create_logits_processor(
    decoder: Decoder[StateT], features: Tensor, options: Options
) -> LogitsProcessor | None:
    if options.is_sampling:
        return None
    if options.style and options.emphasis:
        return StyleGuidance(decoder, features, options)
    if isinstance(decoder, HasLogitsProcessor):
        return decoder.create_logits_processor(features, options)
    return None


def _create_initial_beams(
    tokenizer: Tokenizer, options: Options, sampling_keys: Sequence[int]
) -> list[list[Beam]]:
    """Return the beams of each image: one for beam search, or `options.n` of size 1 for sampling."""
    seed = secrets.randbits(64) if options.seed is None else options.seed
    beam_count = options.n if options.is_sampling else 1
    beam_size = 1 if options.is_sampling else options.beam_size
    expanders: dict[Options, HypothesisExpander] = {}
    beams_by_image = []
    for row, sampling_key in enumerate(sampling_keys):
        row_options = options.get_row_options(row)
        expander = expanders.get(row_options)
        if expander is None:
            expander = HypothesisExpander(tokenizer, row_options)
            expanders[row_options] = expander
        beam_class = ConstrainedBeam if row_options.keyword else Beam
        generators = [np.random.default_rng([seed, sampling_key, index]) for index in range(beam_count)]
        beams_by_image.append([beam_class(expander, beam_size, row, rng) for rng in generators])
    return beams_by_image
