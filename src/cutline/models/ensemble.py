"""An ensemble: one search over the mean of several models' next-token probabilities."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cutline.decoding.decoder import DecoderOutput, DecoderState
from cutline.decoding.hypothesis import Hypothesis
from cutline.decoding.options import Options
from cutline.encoders.encoder import combine_encoders, select_member_features
from cutline.errors import CutlineError
from cutline.models.caption_model import AutoregressiveModel, CaptionModel


@dataclass(frozen=True)
class _EnsembleState:
    member_states: list[DecoderState]

    def select_rows(self, rows: Tensor) -> "_EnsembleState":
        return _EnsembleState([state.select_rows(rows) for state in self.member_states])


class Ensemble(AutoregressiveModel[_EnsembleState]):
    """`members` are `(name, model)` pairs. The first gives the default options and the caption format."""

    def __init__(self, members: Sequence[tuple[str, CaptionModel]]) -> None:
        first_name, first_member = members[0]
        self._members: list[AutoregressiveModel[Any]] = []
        for name, member in members:
            if not isinstance(member, AutoregressiveModel):
                raise CutlineError(f"{name} is not autoregressive, so it cannot join an ensemble.")
            if member.tokenizer != first_member.tokenizer:
                raise CutlineError(
                    f"{first_name} and {name} have different vocabularies. "
                    "The models of an ensemble must be trained on the same captions."
                )
            self._members.append(member)
        self.encoder = combine_encoders([member.encoder for member in self._members])
        self.device_config = first_member.device_config
        self.tokenizer = first_member.tokenizer
        self.decoder_start_token_id = self._members[0].decoder_start_token_id
        self.styles = [
            style for style in first_member.styles if all(style in member.styles for member in self._members)
        ]
        self.styles_in_second_pass = any(member.styles_in_second_pass for member in self._members)
        self.unsupported_options = {}
        if self.styles_in_second_pass:
            self.unsupported_options = {"style": "an ensemble cannot run this model's second generation pass"}
        elif not self.styles:
            self.unsupported_options = {"emphasis": "an ensemble applies emphasis only to a shared style"}

    def init_state(self, features: Tensor, options: Options) -> _EnsembleState:
        member_states = []
        for member in self._members:
            member_features = select_member_features(member.encoder, self.encoder, features)
            member_states.append(member.init_state(member_features, options))
        return _EnsembleState(member_states)

    def decode_step(self, token_ids: Tensor, state: _EnsembleState) -> DecoderOutput[_EnsembleState]:
        """Return the log of the mean probabilities as `hidden`, with shape (batch, 1, vocab_size)."""
        member_logprobs = []
        member_states = []
        for member, member_state in zip(self._members, state.member_states, strict=True):
            output = member.decode_step(token_ids, member_state)
            member_logprobs.append(member.compute_logits(output.hidden[:, -1]).float().log_softmax(-1))
            member_states.append(output.state)
        logprobs = torch.stack(member_logprobs).logsumexp(0) - math.log(len(member_logprobs))
        return DecoderOutput(logprobs[:, None], _EnsembleState(member_states))

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return hidden

    def get_default_options(self, detail: bool = False) -> Options:
        # A critic's value estimates hold only for the model that it was trained with.
        return self._members[0].get_default_options(detail).apply_overrides(lookahead=0)

    def encode_caption(self, caption: str) -> list[int]:
        return self._members[0].encode_caption(caption)

    def format_caption(self, hypothesis: Hypothesis, options: Options) -> str:
        return self._members[0].format_caption(hypothesis, options)

    @property
    def max_decoder_rows(self) -> int:
        return self._members[0].max_decoder_rows
