"""Logits processors for `emphasis`. Without them, beam search prefers the most generic sentence."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from cutline.decoding.decoder import Decoder, StateT
from cutline.decoding.hypothesis import Hypothesis
from cutline.decoding.options import Options

_GUIDANCE_SCALE = 0.5


class StyleGuidance:
    """A logits processor whose bonus is proportional to log p(token | style) - log p(token | no style).

    The total bonus of a caption is capped at `options.emphasis`, so one styled phrase is enough.
    """

    def __init__(self, decoder: Decoder[StateT], features: Tensor, options: Options) -> None:
        self._decoder = decoder
        self._max_bonus = options.emphasis
        self._unstyled_state = decoder.init_state(features, replace(options, style=""))

    def __call__(self, hypotheses: Sequence[Hypothesis], logprobs: Tensor) -> Tensor:
        start_token_ids = (self._decoder.decoder_start_token_id,)
        token_ids = torch.tensor([hypothesis.token_ids[-1:] or start_token_ids for hypothesis in hypotheses])
        state_rows = torch.tensor([hypothesis.state_row for hypothesis in hypotheses])
        output = self._decoder.decode_step(token_ids, self._unstyled_state.select_rows(state_rows))
        self._unstyled_state = output.state
        unstyled_logprobs = self._decoder.compute_logits(output.hidden[:, -1]).float().log_softmax(-1)
        logit_biases = _GUIDANCE_SCALE * (logprobs - unstyled_logprobs)
        return logit_biases.minimum(_compute_remaining_bonuses(hypotheses, self._max_bonus, logprobs))


class WordBonusProcessor:
    """A logits processor that adds `word_bonuses` (batch, vocab_size) to each word's first occurrence.

    The total bonus of a caption is capped at `max_bonus`.
    """

    def __init__(self, word_bonuses: Tensor, max_bonus: float) -> None:
        self._word_bonuses = word_bonuses
        self._max_bonus = max_bonus

    def __call__(self, hypotheses: Sequence[Hypothesis], logprobs: Tensor) -> Tensor:
        self._word_bonuses = self._word_bonuses[[hypothesis.state_row for hypothesis in hypotheses]]
        if hypotheses[0].token_ids:
            last_token_ids = [hypothesis.token_ids[-1] for hypothesis in hypotheses]
            self._word_bonuses[range(len(hypotheses)), last_token_ids] = 0
        return self._word_bonuses.minimum(_compute_remaining_bonuses(hypotheses, self._max_bonus, logprobs))


def _compute_remaining_bonuses(
    hypotheses: Sequence[Hypothesis], max_bonus: float, logprobs: Tensor
) -> Tensor:
    """Return `max_bonus` minus each hypothesis's bonus so far: (batch, 1), on the device of `logprobs`."""
    return logprobs.new_tensor([[max_bonus - hypothesis.bonus] for hypothesis in hypotheses])
