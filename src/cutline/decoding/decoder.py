"""The protocol between a model and the search: `init_state`, `decode_step` and `compute_logits`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, Self, TypeVar, runtime_checkable

from torch import Tensor

from cutline.decoding.hypothesis import Hypothesis
from cutline.decoding.options import Options
from cutline.text.tokenizer import Tokenizer

PAD_TOKEN_ID = -1
"""Pads the shorter rows of a multi-token step. The decoder's output at those positions is ignored."""


class DecoderState(Protocol):
    """A decoder's recurrent state or KV cache, with one row per hypothesis.

    `decode_step` may invalidate the state that it is passed. Continue from the one that it returns.
    """

    def select_rows(self, rows: Tensor) -> Self:
        """Return the state of the indices `rows`, in that order. An index may be repeated or omitted."""


StateT = TypeVar("StateT", bound=DecoderState)


@dataclass(frozen=True)
class DecoderOutput(Generic[StateT]):
    hidden: Tensor
    """(batch, sequence, hidden): the input of `compute_logits`.

    A decoder may append other values that `compute_logits` needs, as `WordPriorDecoder` does.
    """
    state: StateT
    extras: Mapping[str, Tensor] = field(default_factory=dict)
    """Auxiliary outputs by name, such as "attention". Each is (batch, sequence, ...)."""


class Decoder(Protocol[StateT]):
    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def decoder_start_token_id(self) -> int:
        """The input token of the first step."""

    def init_state(self, features: Tensor, options: Options) -> StateT:
        """Return the state before the first token, with one row for each image in `features`."""

    def decode_step(self, token_ids: Tensor, state: StateT) -> DecoderOutput[StateT]:
        """Run the decoder on `token_ids` (batch, sequence), and return its hidden states and new state."""

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Map `hidden` (batch, hidden) to logits (batch, vocab_size)."""


LogitsProcessor = Callable[[Sequence[Hypothesis], Tensor], Tensor]
"""Takes the active hypotheses and their next-token log-probabilities (batch, vocab_size).

Unlike transformers' class of this name, it returns an additive term and not the new scores: logit biases of
the same shape, which the search adds for ranking. It is called once per step, and may keep state that it
reorders by `Hypothesis.state_row`, as a decoder does.
"""


@runtime_checkable
class HasLogitsProcessor(Protocol):
    def create_logits_processor(self, features: Tensor, options: Options) -> LogitsProcessor | None: ...
