"""The soft prompt: tuned embeddings that are used instead of the default prompt (Lester et al., EMNLP 2021).

They replace all tokens between the image features and the start token, including the chat template's. The
default prompt's text only selects them. The model's weights are unchanged, so any other prompt is unaffected.
"""

from pathlib import Path

from torch import Tensor

from cutline.storage.fingerprint import compute_base_model_digest
from cutline.storage.model_directory import WEIGHTS_FILE, read_tensors, write_tensors

SOFT_PROMPT_PATH = Path(__file__).with_name("soft_prompt_weights") / WEIGHTS_FILE


def load_soft_prompt(model_directory: Path) -> Tensor | None:
    """Return the bundled soft prompt (prompt_length, hidden), or None if it was tuned for another model."""
    tensors, metadata = read_tensors(SOFT_PROMPT_PATH)
    if metadata["base_model_digest"] != compute_base_model_digest(model_directory):
        return None
    return tensors["soft_prompt"]


def save_soft_prompt(file: Path, soft_prompt: Tensor, model_directory: Path) -> None:
    """Write `soft_prompt` to `file`, with the digest of the model in `model_directory`."""
    metadata = {"base_model_digest": compute_base_model_digest(model_directory)}
    write_tensors(file, {"soft_prompt": soft_prompt}, metadata)
