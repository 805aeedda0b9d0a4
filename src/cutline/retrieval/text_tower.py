"""A traceable wrapper of transformers' SigLIP text tower."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from cutline.runtime.sessions import ModuleSpec, TensorSpec
from cutline.runtime.transformers_loading import Dtype, load_pretrained


class TextTower(nn.Module):
    """Maps token IDs (batch, sequence) to unnormalized text embeddings (batch, embedding_dim)."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, token_ids: Tensor) -> tuple[Tensor]:
        return (self.model(token_ids).pooler_output.float(),)


def build_text_tower(directory: Path, dtype: Dtype) -> dict[str, ModuleSpec]:
    model = load_pretrained(transformers.SiglipTextModel, directory, dtype)
    token_ids_spec = TensorSpec((-1, model.config.max_position_embeddings), torch.int64)
    return {"text": ModuleSpec(TextTower(model), (token_ids_spec,))}
