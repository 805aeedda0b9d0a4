"""Load a transformers model from a directory: safetensors only, no remote code, no missing weights."""

from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from torch import Tensor, nn

from cutline.errors import CutlineError

Dtype = torch.dtype | Literal["auto"]
"""With "auto", weights keep the checkpoint's dtype."""


def load_pretrained(model_class: Any, directory: Path, dtype: Dtype, **kwargs: Any) -> Any:
    """Return the frozen model in `directory`. `model_class` is a transformers model class or Auto class."""
    transformers.logging.disable_progress_bar()
    # Otherwise, loading one tower of a model logs every unused weight of the checkpoint.
    transformers.logging.set_verbosity_error()
    try:
        model, loading_info = model_class.from_pretrained(
            directory,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # On a GPU, kernels are code that is downloaded from the hub.
            local_files_only=True,
            output_loading_info=True,
            **kwargs,
        )
    except Exception as error:  # transformers raises many types for invalid values and mismatched shapes.
        reason = " ".join(str(error).split())
        raise CutlineError(f"{directory}: config.json and the weights cannot be loaded ({reason})") from error
    if loading_info["missing_keys"]:  # transformers initializes missing weights randomly.
        raise CutlineError(f"{directory}: the weights lack {min(loading_info['missing_keys'])}")
    return model.requires_grad_(False)


class PixelNormalizer(nn.Module):
    """Maps uint8 pixels (batch, height, width, 3) to normalized pixel values (batch, 3, height, width)."""

    def __init__(self, preprocessor_config: dict[str, Any]) -> None:
        super().__init__()
        self.mean = nn.Buffer(255 * torch.tensor(preprocessor_config["image_mean"]))
        self.std = nn.Buffer(255 * torch.tensor(preprocessor_config["image_std"]))

    def forward(self, pixels: Tensor) -> Tensor:
        return ((pixels.float() - self.mean) / self.std).permute(0, 3, 1, 2)
