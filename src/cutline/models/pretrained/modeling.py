"""SmolVLM's vision encoder, language model and LM head: traceable wrappers of transformers' modules."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import repeat_kv

from cutline.errors import CutlineError
from cutline.models.pretrained.builder_selection import get_image_size
from cutline.models.pretrained.smolvlm import BUNDLED_STYLE_ADAPTERS_DIRECTORY
from cutline.runtime.quantization import quantize_language_model, quantize_vision_tower
from cutline.runtime.sessions import ModuleSpec, TensorSpec
from cutline.runtime.transformers_loading import Dtype, PixelNormalizer, load_pretrained
from cutline.storage.hub import read_json_config, resolve_model_directory
from cutline.storage.model_directory import (
    WEIGHTS_FILE,
    check_stored_names,
    read_config,
    read_encoder_reference,
    read_weights,
)


class VisionEncoder(nn.Module):
    """Maps uint8 pixels (batch, height, width, 3) to language model inputs (batch, patches, hidden).

    A lower `image_size` gives a smaller feature map. That is upsampled to the default grid size, because the
    language model performs badly on any other number of image tokens.
    """

    def __init__(self, model: Any, preprocessor_config: dict[str, Any], image_size: int) -> None:
        super().__init__()
        self.tower = model.vision_model
        self.connector = model.connector
        self.normalize = PixelNormalizer(preprocessor_config)
        embeddings = self.tower.embeddings
        self.default_grid_size = embeddings.num_patches_per_side
        grid_size = image_size // embeddings.patch_size
        resized = _resize_feature_map(embeddings.position_embedding.weight[None], grid_size, "nearest-exact")
        embeddings.position_embedding = nn.Embedding.from_pretrained(resized[0])  # type: ignore[no-untyped-call]

    def forward(self, pixels: Tensor) -> tuple[Tensor]:
        embeddings = self.tower.embeddings
        position_embeddings = embeddings.position_embedding.weight
        pixel_values = self.normalize(pixels).to(position_embeddings.dtype)
        patches = embeddings.patch_embedding(pixel_values).flatten(2).transpose(1, 2) + position_embeddings
        patches = self.tower.post_layernorm(self.tower.encoder(inputs_embeds=patches).last_hidden_state)
        return (self.connector(_resize_feature_map(patches, self.default_grid_size, "bilinear")),)


def _resize_feature_map(feature_map: Tensor, grid_size: int, mode: str) -> Tensor:
    """Interpolate a square map (batch, patches, hidden) to (batch, grid_size ** 2, hidden)."""
    input_grid_size = math.isqrt(int(feature_map.shape[1]))
    if input_grid_size == grid_size:
        return feature_map
    grid = torch.unflatten(feature_map, 1, (input_grid_size, input_grid_size)).permute(0, 3, 1, 2)
    return nn.functional.interpolate(grid, grid_size, mode=mode).flatten(2).transpose(1, 2).contiguous()


class LanguageModel(nn.Module):
    """The Llama decoder, with its KV cache as explicit inputs and outputs."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.llama = model.text_model
        self.input_transform: nn.Module = nn.Identity()

    def quantize(self) -> None:
        self.input_transform = quantize_language_model(self.llama)

    def forward(
        self,
        prefix_ids: Tensor,
        features: Tensor,
        suffix_ids: Tensor,
        beam_indices: Tensor,
        *past_key_values: Tensor,
    ) -> tuple[Tensor, ...]:
        """Return the hidden states (batch, sequence, hidden) of the new inputs, then the extended KV cache.

        Args:
            prefix_ids: Tokens (batch, prefix_length) before the image. May have length 0.
            features: Embeddings (batch, patches, hidden). May have length 0.
            suffix_ids: Tokens (batch, suffix_length) after the image.
            beam_indices: For each row, the row of `past_key_values` that it continues.
            past_key_values: Each layer's keys, then its values: (rows, kv_heads, past_length, head_dim).
        """
        embed_tokens = self.llama.embed_tokens
        inputs_embeds = self.input_transform(
            torch.cat([embed_tokens(prefix_ids), features, embed_tokens(suffix_ids)], dim=1)
        )
        past_length = past_key_values[0].shape[2]
        key_positions = torch.arange(past_length + inputs_embeds.shape[1], device=inputs_embeds.device)
        query_positions = key_positions[past_length:]
        is_visible = key_positions <= query_positions[:, None]
        causal_mask = torch.where(is_visible, 0.0, -torch.inf).to(inputs_embeds.dtype)
        kv_cache = [tensor.index_select(0, beam_indices) for tensor in past_key_values]
        # transformers passes `kv_cache` and `causal_mask` on to `_compute_cached_attention`.
        hidden = self.llama(
            inputs_embeds=inputs_embeds,
            position_ids=query_positions.expand(inputs_embeds.shape[0], -1),
            use_cache=False,
            kv_cache=kv_cache,
            # OpenVINO gives wrong results for a mask that is broadcast over the batch.
            causal_mask=causal_mask.expand(inputs_embeds.shape[0], 1, -1, -1),
        ).last_hidden_state
        return hidden, *kv_cache


class LMHead(nn.Module):
    """Maps hidden states (batch, hidden) to logits (batch, vocab_size)."""

    def __init__(self, linear: nn.Module) -> None:
        super().__init__()
        self.linear = linear

    def forward(self, hidden: Tensor) -> tuple[Tensor]:
        return (self.linear(hidden),)


def _compute_cached_attention(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    kv_cache: list[Tensor] | None = None,
    causal_mask: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Compute attention, and extend `kv_cache` in place. Unlike a `Cache` object, a list can be traced."""
    if kv_cache is not None:
        key_index = 2 * layer.layer_idx
        value_index = key_index + 1
        kv_cache[key_index] = torch.cat([kv_cache[key_index], key], dim=2)
        kv_cache[value_index] = torch.cat([kv_cache[value_index], value], dim=2)
        key = repeat_kv(kv_cache[key_index], layer.num_key_value_groups)
        value = repeat_kv(kv_cache[value_index], layer.num_key_value_groups)
    output = nn.functional.scaled_dot_product_attention(query, key, value, causal_mask, scale=scaling)
    return output.transpose(1, 2), None


transformers.AttentionInterface.register("cutline", _compute_cached_attention)


def build_modules(model_directory: Path, dtype: Dtype, low_resolution: bool = False) -> dict[str, ModuleSpec]:
    """Load a SmolVLM checkpoint, and return its "vision", "language" and "head" modules."""
    model = load_pretrained(
        transformers.AutoModelForImageTextToText, model_directory, dtype, attn_implementation="cutline"
    )
    text_config = model.config.text_config
    image_size = get_image_size(model_directory, low_resolution)
    preprocessor_config = read_json_config(model_directory / "preprocessor_config.json")
    vision = VisionEncoder(model.model, preprocessor_config, image_size)
    language = LanguageModel(model.model)

    pixels = TensorSpec((1, image_size, image_size, 3), torch.uint8)
    token_ids = TensorSpec((-1, -1), torch.int64)
    features = TensorSpec((-1, -1, text_config.hidden_size))
    beam_indices = TensorSpec((-1,), torch.int32)
    cache_tensor = TensorSpec((-1, text_config.num_key_value_heads, -1, text_config.head_dim))
    return {
        "vision": ModuleSpec(vision, (pixels,), quantize=partial(quantize_vision_tower, vision.tower)),
        "language": ModuleSpec(
            language,
            inputs=(token_ids, features, token_ids, beam_indices),
            kv_cache=(cache_tensor,) * (2 * text_config.num_hidden_layers),
            quantize=language.quantize,
        ),
        "head": ModuleSpec(LMHead(model.lm_head), (TensorSpec((-1, text_config.hidden_size)),)),
    }


build_low_resolution_modules = partial(build_modules, low_resolution=True)


def get_lora_target_layers(module_specs: dict[str, ModuleSpec]) -> list[nn.Linear]:
    return [layer for layer in module_specs["language"].module.modules() if isinstance(layer, nn.Linear)]


def build_merged_modules(adapter_directory: Path, dtype: Dtype) -> dict[str, ModuleSpec]:
    """Return the "language" and "head" modules of the adapter's base model, with the adapter merged in."""
    base_directory = _resolve_base_directory(adapter_directory)
    module_specs = _merge_lora_weights(base_directory, adapter_directory, 0, dtype)
    del module_specs["vision"]
    return module_specs


def build_style_modules(
    adapter_directory: Path, dtype: Dtype, base_directory: Path | None = None
) -> dict[str, ModuleSpec]:
    """Return a merged language model for each style in `adapter_directory`: "style0", "style1" and so on."""
    styles = read_config(adapter_directory).model_config["styles"]
    base_directory = base_directory or _resolve_base_directory(adapter_directory)
    return {
        f"style{index}": _merge_lora_weights(base_directory, adapter_directory, index, dtype)["language"]
        for index in range(len(styles))
    }


def build_bundled_style_modules(model_directory: Path, dtype: Dtype) -> dict[str, ModuleSpec]:
    """Return `build_style_modules` of the bundled styles. `model_directory` holds the default model."""
    return build_style_modules(BUNDLED_STYLE_ADAPTERS_DIRECTORY, dtype, model_directory)


def _resolve_base_directory(adapter_directory: Path) -> Path:
    base_model = read_encoder_reference(adapter_directory)
    return resolve_model_directory(base_model.name, base_model.revision)


def _merge_lora_weights(
    base_directory: Path, adapter_directory: Path, adapter_index: int, dtype: Dtype
) -> dict[str, ModuleSpec]:
    """Return the base model's modules, with `lora_B @ lora_A` of one adapter added to each target layer."""
    module_specs = build_modules(base_directory, torch.float32 if dtype == "auto" else dtype)
    weights = read_weights(adapter_directory)
    weights_path = adapter_directory / WEIGHTS_FILE
    layers = get_lora_target_layers(module_specs)
    styles = read_config(adapter_directory).model_config.get("styles")
    adapter_count = len(styles) if styles else 1
    required_names = [
        f"lora_layers.{index}.{matrix}"
        for index in range(adapter_count * len(layers))
        for matrix in ("lora_B", "lora_A")
    ]
    optional_names = [] if styles else ["soft_prompt"]
    check_stored_names(weights_path, "tensor", weights, required_names, optional=optional_names)
    try:
        for index, layer in enumerate(layers, start=adapter_index * len(layers)):
            layer.weight.add_(weights[f"lora_layers.{index}.lora_B"] @ weights[f"lora_layers.{index}.lora_A"])
    except RuntimeError as error:
        base_name = read_encoder_reference(adapter_directory).name
        raise CutlineError(
            f"{weights_path}: the adapter does not fit the layer shapes of {base_name}"
        ) from error
    return module_specs
