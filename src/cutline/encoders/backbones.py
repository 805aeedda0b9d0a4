"""Traceable wrappers of transformers' vision backbones. They output the packed features of `features.py`."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from cutline.encoders.boxes import compute_intersection
from cutline.encoders.encoder import read_image_size
from cutline.runtime.sessions import ModuleSpec, TensorSpec
from cutline.runtime.transformers_loading import Dtype, PixelNormalizer, load_pretrained
from cutline.storage.hub import read_json_config

_GRID_SIZE = 7

# The selection of detected regions, as in Anderson et al., 2018.
_MIN_REGIONS = 10
_MAX_REGIONS = 36
_CONFIDENCE_THRESHOLD = 0.2

BackboneForward = Callable[[Any, Tensor], tuple[Tensor, Tensor, Tensor]]
"""Maps `(model, pixel_values)` to three tensors: the pooled vector (batch, feature_dim), the feature map
(batch, cells, feature_dim), and the boxes of the regions, (regions, 4) or (batch, regions, 4)."""


class FeatureExtractor(nn.Module):
    """Maps pixels (batch, height, width, 3) to packed features (batch, 1 + regions, feature_dim + 4)."""

    def __init__(
        self, model: Any, backbone_forward: BackboneForward, preprocessor_config: dict[str, Any]
    ) -> None:
        super().__init__()
        self.model = model
        self.backbone_forward = backbone_forward
        self.normalizer = PixelNormalizer(preprocessor_config)

    def forward(self, pixels: Tensor) -> tuple[Tensor]:
        pixel_values = self.normalizer(pixels).to(self.model.dtype)
        pooled, feature_map, boxes = self.backbone_forward(self.model, pixel_values)
        batch_size = feature_map.shape[0]
        grid_size = round(int(feature_map.shape[1]) ** 0.5)
        boxes = boxes.to(feature_map.device, torch.float32).expand(batch_size, -1, -1)
        regions = _compute_pooling_weights(boxes, grid_size).to(feature_map.dtype) @ feature_map
        image_box = _create_grid_boxes(1).to(boxes).expand(batch_size, -1, -1)
        vectors = torch.cat([pooled[:, None], regions], dim=1).float()
        return (torch.cat([vectors, torch.cat([image_box, boxes], dim=1)], dim=2),)


def _create_grid_boxes(grid_size: int) -> Tensor:
    """Return the normalized boxes (grid_size ** 2, 4) of a square grid, in row-major order."""
    corners = [[x, y, x + 1, y + 1] for y in range(grid_size) for x in range(grid_size)]
    return torch.tensor(corners) / grid_size


def _compute_pooling_weights(boxes: Tensor, grid_size: int) -> Tensor:
    """Return (batch, boxes, cells): the fraction of each box's area in each cell of the feature map."""
    intersection = compute_intersection(boxes[:, :, None], _create_grid_boxes(grid_size).to(boxes))
    return intersection / intersection.sum(-1, keepdim=True).clamp(min=1e-9)


def _run_siglip(model: Any, pixel_values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    output = model(pixel_values)
    return output.pooler_output, output.last_hidden_state, _create_grid_boxes(_GRID_SIZE)


def _run_vit(model: Any, pixel_values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    hidden_states = model(pixel_values).last_hidden_state
    first_patch_index = 1 + getattr(model.config, "num_register_tokens", 0)  # After CLS and the registers.
    return hidden_states[:, 0], hidden_states[:, first_patch_index:], _create_grid_boxes(_GRID_SIZE)


def _run_resnet(model: Any, pixel_values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    feature_map = model(pixel_values).last_hidden_state.flatten(2).transpose(1, 2)
    return feature_map.mean(1), feature_map, _create_grid_boxes(_GRID_SIZE)


def _run_resnet_intermediate(model: Any, pixel_values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The feature map is the input of the last convolution, concatenated with the last block's shortcut."""
    last_block = model.encoder.stages[-1].layers[-1]
    activations: list[Tensor] = []
    with (
        last_block.layer[-1].register_forward_pre_hook(lambda _, inputs: activations.extend(inputs)),
        last_block.shortcut.register_forward_hook(lambda _, inputs, output: activations.append(output)),
    ):
        model(pixel_values)
    feature_map = torch.cat(activations, dim=1).flatten(2).transpose(1, 2)
    return feature_map.mean(1), feature_map, _create_grid_boxes(_GRID_SIZE)


def load_last_convolution(directory: Path) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of ResNet's last 1x1 convolution, with its batch norm folded in."""
    model = load_pretrained(transformers.AutoModel, directory, torch.float32)
    last_layer = model.encoder.stages[-1].layers[-1].layer[-1]
    fused = nn.utils.fuse_conv_bn_eval(last_layer.convolution, last_layer.normalization)
    return fused.weight.flatten(1), fused.bias


def _run_detr(model: Any, pixel_values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The regions are the most confident detections, and the feature map is the backbone's last one."""
    activations: list[Tensor] = []
    with model.model.input_projection.register_forward_pre_hook(lambda _, inputs: activations.extend(inputs)):
        outputs = model(pixel_values)
    confidences, _, boxes = _decode_detections(outputs)
    confidences, top_indices = confidences.topk(min(_MAX_REGIONS, model.config.num_queries))
    boxes = boxes.gather(1, top_indices[..., None].expand(-1, -1, 4))
    ranks = torch.arange(top_indices.shape[1], device=top_indices.device)
    region_mask = (confidences > _CONFIDENCE_THRESHOLD) | (ranks < _MIN_REGIONS)
    feature_map = activations[0].flatten(2).transpose(1, 2)
    return feature_map.mean(1), feature_map, boxes * region_mask[..., None]


def _decode_detections(outputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return the confidences (batch, queries), class IDs (batch, queries) and boxes (batch, queries, 4)."""
    probabilities = outputs.logits.float().softmax(-1)[..., :-1]  # The last class is "no object".
    confidences, class_ids = probabilities.max(-1)
    center, size = outputs.pred_boxes.float().chunk(2, dim=-1)
    return confidences, class_ids, torch.cat([center - size / 2, center + size / 2], dim=-1).clamp(0, 1)


class DetrDetector(nn.Module):
    """Maps pixels (batch, height, width, 3) to detections (batch, queries, 6): confidence, class ID, box."""

    def __init__(self, model: Any, preprocessor_config: dict[str, Any]) -> None:
        super().__init__()
        self.model = model
        self.normalizer = PixelNormalizer(preprocessor_config)

    def forward(self, pixels: Tensor) -> tuple[Tensor]:
        outputs = self.model(self.normalizer(pixels).to(self.model.dtype))
        confidences, class_ids, boxes = _decode_detections(outputs)
        return (torch.cat([confidences[..., None], class_ids[..., None].float(), boxes], dim=2),)


def _load_detr(directory: Path, dtype: Dtype) -> Any:
    """Load DETR with transformers' ResNet. The published weights are for timm's, which needs torchvision."""
    config = read_json_config(directory / "config.json")
    if (config.get("backbone_config") or {}).get("model_type") == "resnet":
        return load_pretrained(transformers.DetrForObjectDetection, directory, dtype)
    is_resnet_101 = "101" in (config.get("backbone") or "")
    depths = [3, 4, 23, 3] if is_resnet_101 else [3, 4, 6, 3]
    detr_config = {name: value for name, value in config.items() if not re.search("backbone|dilation", name)}
    backbone_config = transformers.AutoConfig.for_model("resnet", depths=depths, out_features=["stage4"])
    return load_pretrained(
        transformers.DetrForObjectDetection,
        directory,
        dtype,
        config=transformers.DetrConfig(**detr_config, backbone_config=backbone_config),
        key_mapping=_build_timm_key_mapping(),
    )


def _build_timm_key_mapping() -> dict[str, str]:
    """Return regular expressions for timm's ResNet tensor names, with transformers' names as replacements."""
    key_mapping = {
        r"model\.conv1\.": "model.embedder.embedder.convolution.",
        r"model\.bn1\.": "model.embedder.embedder.normalization.",
    }
    block_mapping = {r"downsample\.0": "shortcut.convolution", r"downsample\.1": "shortcut.normalization"}
    for index in range(3):
        block_mapping[f"conv{index + 1}"] = f"layer.{index}.convolution"
        block_mapping[f"bn{index + 1}"] = f"layer.{index}.normalization"
    for stage in range(4):
        for timm_name, transformers_name in block_mapping.items():
            pattern = rf"layer{stage + 1}\.(\d+)\.{timm_name}\."
            key_mapping[pattern] = rf"encoder.stages.{stage}.layers.\1.{transformers_name}."
    return key_mapping


def build_feature_extractor(directory: Path, dtype: Dtype) -> dict[str, ModuleSpec]:
    match read_json_config(directory / "config.json")["model_type"]:
        case "siglip" | "siglip_vision_model":
            model = load_pretrained(transformers.SiglipVisionModel, directory, dtype)
            backbone_forward = _run_siglip
        case "vit":
            model = load_pretrained(transformers.AutoModel, directory, dtype, add_pooling_layer=False)
            backbone_forward = _run_vit
        case "resnet":
            model = load_pretrained(transformers.AutoModel, directory, dtype)
            backbone_forward = _run_resnet
        case "detr":
            model = _load_detr(directory, dtype)
            backbone_forward = _run_detr
        case _:  # DINOv2, with or without registers.
            model = load_pretrained(transformers.AutoModel, directory, dtype)
            backbone_forward = _run_vit
    return _create_module_specs(partial(FeatureExtractor, model, backbone_forward), directory)


def build_intermediate_extractor(directory: Path, dtype: Dtype) -> dict[str, ModuleSpec]:
    model = load_pretrained(transformers.AutoModel, directory, dtype)
    return _create_module_specs(partial(FeatureExtractor, model, _run_resnet_intermediate), directory)


def build_detector(directory: Path, dtype: Dtype) -> dict[str, ModuleSpec]:
    return _create_module_specs(partial(DetrDetector, _load_detr(directory, dtype)), directory)


def _create_module_specs(
    create_module: Callable[[dict[str, Any]], nn.Module], directory: Path
) -> dict[str, ModuleSpec]:
    module = create_module(read_json_config(directory / "preprocessor_config.json"))
    image_size = read_image_size(directory)
    pixels_spec = TensorSpec((-1, image_size, image_size, 3), torch.uint8)
    return {"vision": ModuleSpec(module, (pixels_spec,))}
