"""A partial or finished caption in a search."""

from enum import Enum, auto
from typing import NamedTuple


class HypothesisStatus(Enum):
    ACTIVE = auto()
    FINISHED = auto()
    TRUNCATED = auto()


class Hypothesis(NamedTuple):
    state_row: int
    """The row of the decoder state that has consumed `token_ids[:-1]`."""
    token_ids: tuple[int, ...] = ()
    text: str = ""
    logprob: float = 0.0
    status: HypothesisStatus = HypothesisStatus.ACTIVE
    rerank_score: float | None = None
    """If set, it replaces the length-normalized log-probability as the score."""
    box: tuple[float, ...] | None = None
    """The region that it describes: left, top, right and bottom, in normalized coordinates."""
    bonus: float = 0.0
    """The sum of the logits processor's logit biases over `token_ids`."""

    @property
    def adjusted_logprob(self) -> float:
        return self.logprob + self.bonus

    @property
    def normalized_text(self) -> str:
        """The key for deduplication: `text` without differences in case, spacing or end punctuation."""
        return " ".join(self.text.casefold().rstrip(".,;: ").split())

    def compute_score(self, length_penalty: float) -> float:
        """Return the ranking score. With `length_penalty=1`, it is the mean log-probability per token."""
        if self.rerank_score is not None:
            return self.rerank_score
        return float(self.adjusted_logprob / max(len(self.token_ids), 1) ** length_penalty)
