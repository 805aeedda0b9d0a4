"""A Transformer decoder (Vaswani et al., NeurIPS 2017) over the pooled image vector and the regions.

Each layer has three pre-norm residual blocks: causal self-attention, cross-attention to the image, and a
two-layer MLP. With a SigLIP encoder, the model also uses the prior in `layers/word_prior.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, cast

import torch
from torch import Tensor, nn

from cutline.decoding.decoder import PAD_TOKEN_ID, DecoderOutput
from cutline.decoding.options import Options
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.errors import CutlineError
from cutline.layers.dropout import Dropout
from cutline.layers.state import BatchedState, RowGrouping
from cutline.methods.word_prior_base import WordPriorConfig, WordPriorDecoder
from cutline.text.vocabulary import Vocabulary
from cutline.training.config import DropoutRate, Recipe, SmallPositiveInt
from cutline.training.cross_entropy import build_cross_entropy_stages
from cutline.training.dataloader import TrainingData
from cutline.training.method import MethodSpec
from cutline.training.stages import Stage


class TransformerConfig(WordPriorConfig, frozen=True, kw_only=True):
    num_layers: Annotated[SmallPositiveInt, "Number of decoder layers."] = 2
    num_heads: Annotated[
        SmallPositiveInt, "Number of attention heads. The width must be a multiple of twice this."
    ] = 4
    dropout: Annotated[DropoutRate, "Dropout rate for the hidden units."] = 0.1

    def __post_init__(self) -> None:
        if self.hidden_size % (2 * self.num_heads):
            raise CutlineError(
                f"`width={self.hidden_size}` must be a multiple of twice the heads (`heads={self.num_heads}`)"
            )


@dataclass(frozen=True)
class CrossAttentionCache:
    """Tensors that are computed once per image, and shared by all the rows of that image."""

    cross_attention_kv: tuple[tuple[Tensor, ...], ...]
    """For each layer, the keys and the values: (images, heads, 1 + regions, head_dim)."""
    region_mask: Tensor
    """(images, 1 + regions)"""
    word_similarities: Tensor
    """(images, vocab_size), or (images, 0) without a word prior."""
    row_to_image: RowGrouping

    def select_rows(self, rows: Tensor) -> "CrossAttentionCache":
        return replace(self, row_to_image=self.row_to_image.select_rows(rows))


@dataclass(frozen=True)
class TransformerState(BatchedState):
    cross_attention_cache: CrossAttentionCache
    kv_cache: tuple[Tensor, ...]
    """For each layer, the concatenated self-attention keys and values: (batch, sequence, 2 * hidden)."""


class DecoderLayer(nn.Module):
    """A pre-norm decoder layer over packed tokens, (tokens, hidden), without padding.

    Only attention pads them: self-attention groups the tokens by caption, and cross-attention by image.
    """

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        self.num_heads = config.num_heads
        self.self_attention_qkv = nn.Sequential(
            nn.LayerNorm(hidden_size), nn.Linear(hidden_size, 3 * hidden_size)
        )
        self.self_attention_out = nn.Linear(hidden_size, hidden_size)
        self.cross_attention_kv = nn.Linear(hidden_size, 2 * hidden_size)
        self.cross_attention_q = nn.Sequential(nn.LayerNorm(hidden_size), nn.Linear(hidden_size, hidden_size))
        self.cross_attention_out = nn.Linear(hidden_size, hidden_size)
        self.mlp = nn.Sequential(
            nn.LayerNorm(hidden_size),
            nn.Linear(hidden_size, 4 * hidden_size),
            nn.ReLU(),
            nn.Linear(4 * hidden_size, hidden_size),
        )
        self.dropout = Dropout(config.dropout)

    def precompute_cross_attention_kv(self, image_embeddings: Tensor) -> tuple[Tensor, ...]:
        keys, values = self.cross_attention_kv(image_embeddings).chunk(2, dim=2)
        return self._split_heads(keys).contiguous(), self._split_heads(values).contiguous()

    def forward(
        self,
        x: Tensor,
        token_to_caption: RowGrouping,
        kv_cache: Tensor,
        token_to_image: RowGrouping,
        cross_attention_kv: Sequence[Tensor],
        region_mask: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the new `x`, the extended `kv_cache`, and the cross-attention weights.

        The weights are (images, heads, max_tokens_per_image, 1 + regions).
        """
        qkv = token_to_caption.group_rows(self.self_attention_qkv(x))  # (batch, sequence, 3 * hidden)
        queries, new_kv = qkv.tensor_split([x.shape[1]], dim=2)
        past_length = kv_cache.shape[1]
        kv_cache = torch.cat([kv_cache, new_kv], dim=1)
        causal_mask = region_mask.new_ones(new_kv.shape[1], kv_cache.shape[1]).tril(past_length)
        keys, values = map(self._split_heads, kv_cache.chunk(2, dim=2))
        attention_output, _ = self._compute_attention(queries, keys, values, causal_mask)
        x = x + self.dropout(self.self_attention_out(token_to_caption.ungroup_rows(attention_output)))

        queries = token_to_image.group_rows(self.cross_attention_q(x))
        keys, values = cross_attention_kv
        attention_output, weights = self._compute_attention(queries, keys, values, region_mask[:, None, None])
        x = x + self.dropout(self.cross_attention_out(token_to_image.ungroup_rows(attention_output)))

        x = x + self.dropout(self.mlp(x))
        return x, kv_cache, weights

    def _compute_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the output and the weights. `keys` and `values` are split into heads; `queries` is not."""
        # At these sequence lengths, `scaled_dot_product_attention` is several times slower on a CPU.
        scores = self._split_heads(queries * keys.shape[3] ** -0.5) @ keys.mT
        weights = scores.masked_fill_(~attention_mask, -torch.inf).softmax(-1)
        return (weights @ values).transpose(1, 2).flatten(2), weights

    def _split_heads(self, vectors: Tensor) -> Tensor:
        """Return `vectors` (batch, sequence, hidden) as (batch, heads, sequence, head_dim)."""
        return vectors.view(*vectors.shape[:2], self.num_heads, -1).transpose(1, 2)


class Transformer(WordPriorDecoder[TransformerState]):
    config_class = TransformerConfig
    supports_multi_token_steps = True

    def __init__(
        self, config: TransformerConfig, vocabulary: Vocabulary, encoder: PretrainedImageEncoder
    ) -> None:
        super().__init__(config, vocabulary, encoder)
        self.global_projection = nn.Linear(self.feature_dim, config.hidden_size)
        self.region_projection = nn.Linear(self.feature_dim, config.hidden_size)
        self.box_embedding = nn.Linear(4, config.hidden_size, bias=False)
        self.image_norm = nn.LayerNorm(config.hidden_size)
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.num_layers))
        self.final_norm = nn.LayerNorm(config.hidden_size)
        del self.token_embedding  # The input embeddings are tied to `lm_head.weight`.

    def init_state(self, features: Tensor, options: Options) -> TransformerState:
        image_features = self.normalize_and_drop_features(features)
        boxes = image_features.boxes.to(image_features.regions.dtype)
        regions = self.region_projection(image_features.regions) + self.box_embedding(boxes)
        global_embedding = self.global_projection(image_features.pooled)[:, None]
        image_embeddings = self.dropout(self.image_norm(torch.cat([global_embedding, regions], dim=1)))
        cache = CrossAttentionCache(
            cross_attention_kv=tuple(
                cast(DecoderLayer, layer).precompute_cross_attention_kv(image_embeddings)
                for layer in self.layers
            ),
            region_mask=nn.functional.pad(image_features.region_mask, (1, 0), value=True),
            word_similarities=self.compute_word_similarities(features),
            row_to_image=RowGrouping.create_identity(image_embeddings),
        )
        empty_kv_cache = image_embeddings.new_zeros(len(image_embeddings), 0, 2 * self.config.hidden_size)
        return TransformerState(cache, (empty_kv_cache,) * len(self.layers))

    def decode_step(self, token_ids: Tensor, state: TransformerState) -> DecoderOutput[TransformerState]:
        cache = state.cross_attention_cache
        token_ids = token_ids.to(cache.region_mask.device)
        rows, positions = (token_ids != PAD_TOKEN_ID).nonzero(as_tuple=True)
        token_to_caption = RowGrouping(rows, len(token_ids))
        token_to_image = cache.row_to_image.select_rows(rows)

        x = self.embed_tokens(token_ids[rows, positions])  # (tokens, hidden)
        past_length = state.kv_cache[0].shape[1]
        x = self.dropout(x + _compute_sinusoidal_positions(positions + past_length, x.shape[1]).to(x.dtype))
        kv_cache = []
        for layer, past_kv, image_kv in zip(
            self.layers, state.kv_cache, cache.cross_attention_kv, strict=True
        ):
            x, layer_kv, weights = layer(
                x, token_to_caption, past_kv, token_to_image, image_kv, cache.region_mask
            )
            kv_cache.append(layer_kv)

        # `compute_logits` expects the word similarities after each hidden state.
        word_similarities = cache.word_similarities[cache.row_to_image.group_indices, None]
        word_similarities = word_similarities.expand(-1, token_ids.shape[1], -1)
        hidden = torch.cat([token_to_caption.group_rows(self.final_norm(x)), word_similarities], dim=2)
        # The last layer's cross-attention over the regions, averaged over the heads.
        attention = token_to_image.ungroup_rows(weights.detach().mean(dim=1)[..., 1:])
        extras = {"attention": token_to_caption.group_rows(attention)}
        return DecoderOutput(hidden, TransformerState(cache, tuple(kv_cache)), extras)

    def lookup_embeddings(self, token_ids: Tensor) -> Tensor:
        embeddings = nn.functional.embedding(token_ids, self.lm_head.weight)
        if self.word_prior:
            embeddings = embeddings + self.word_prior.embed_tokens(token_ids)
        scale: float = embeddings.shape[-1] ** 0.5 / 2  # Matches the scale of untied token embeddings.
        return scale * embeddings


def _compute_sinusoidal_positions(positions: Tensor, hidden_size: int) -> Tensor:
    """Return position embeddings (tokens, hidden_size), on the scale of the token embeddings."""
    angles = positions[:, None] * torch.logspace(0, -3, hidden_size // 2, device=positions.device)
    return 0.4 * torch.cat([angles.sin(), angles.cos()], dim=1)


def build_stages(model: Transformer, training_data: TrainingData[Recipe]) -> list[Stage]:
    return [*model.build_word_prior_stages(), *build_cross_entropy_stages(model, training_data)]


METHOD = MethodSpec(Transformer, Recipe(learning_rate=3e-3), build_stages)
