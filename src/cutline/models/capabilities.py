"""The options that an architecture cannot apply, each with the reason that its error message gives."""

from collections.abc import Mapping
from typing import Any

NO_MBR = {"best": "this model ranks captions by its own score, not by their agreement with samples"}
NO_LENGTH_PENALTY = {"length_penalty": "this model ranks captions by a score that has no length penalty"}
_NO_SAMPLING = dict.fromkeys(
    ("temperature", "top_k", "top_p"), "this model does not generate left to right, so it cannot sample"
)
_NO_DECODER = {
    **NO_MBR,
    **NO_LENGTH_PENALTY,
    **_NO_SAMPLING,
    "beam": "this model selects among complete captions, without a beam search",
}

# By architecture, for each method whose model class overrides `generate`. The shared search supports all
# options. `SmolVLM` and `RerankedModel` override it too, but are not architectures, and have no entry.
UNSUPPORTED_OPTIONS: dict[str, Mapping[str, str]] = {
    "retrieval": _NO_DECODER,
    "template": _NO_DECODER,
    "phrase": {**NO_MBR, **NO_LENGTH_PENALTY, **_NO_SAMPLING},
    "cdb-lstm": {**NO_MBR, **_NO_SAMPLING, "opening": "cdb-lstm generates the first words last"},
    "visual-concepts": {**NO_MBR, **NO_LENGTH_PENALTY},
    "glstm": NO_MBR,
    "minds-eye": NO_MBR,
    "paragraph": {"rerank": "this model generates one paragraph, so there are no candidates to rank"},
    "dense": {},
}


def get_unsupported_options(architecture: str, config: Mapping[str, Any]) -> Mapping[str, str]:
    """Return the entry for a trained model, given its `architecture` and its model `config`."""
    if architecture == "glstm" and config.get("normalisation", "polynomial") != "polynomial":
        return {**UNSUPPORTED_OPTIONS[architecture], **NO_LENGTH_PENALTY}
    return UNSUPPORTED_OPTIONS.get(architecture, {})
