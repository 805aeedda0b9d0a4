"""Train styles for the pretrained model from text alone (the method `voice`).

Each style is a LoRA adapter, trained as a language model on the style's sentences. At inference, the base
model captions the image and the adapter continues that caption, so a style removes none of its content.
"""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import msgspec
from torch import Tensor

from cutline.decoding.options import Options
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.layers.lora import LoRALayer
from cutline.methods.lora.fine_tuning import LoRAConfig, LoRAModel
from cutline.models.pretrained.smolvlm import SmolVLM, SmolVLMState, StyleAdapterSet
from cutline.models.teacher_forcing import run_teacher_forcing
from cutline.storage.model_directory import read_weights
from cutline.text.vocabulary import Vocabulary
from cutline.training.config import Recipe, SmallPositiveInt, StyleNames
from cutline.training.cross_entropy import compute_cross_entropy
from cutline.training.dataloader import Batch, TrainingData
from cutline.training.method import MethodSpec
from cutline.training.stages import OptimizationStage, Stage, StepMetrics


class StyleLoRAConfig(LoRAConfig, frozen=True, kw_only=True):
    rank: Annotated[SmallPositiveInt, "LoRA rank of each layer."] = 4
    styles: StyleNames = msgspec.field(default_factory=list)


class StyleLoRA(LoRAModel):
    """`lora_layers` holds all layers of the first style, then all layers of the second, and so on."""

    config_class = StyleLoRAConfig
    supports_warm_start = False

    def __init__(
        self, config: StyleLoRAConfig, vocabulary: Vocabulary, encoder: PretrainedImageEncoder
    ) -> None:
        super().__init__(config, vocabulary, encoder, adapter_count=len(config.styles))
        self.styles = config.styles
        self.soft_prompt = None  # A style adapter gets a text prompt and no image.

    @classmethod
    def from_directory(
        cls,
        model_directory: Path,
        config: Any,
        vocabulary: Vocabulary,
        encoder: PretrainedImageEncoder,
        guidance_model_class: Any,
    ) -> SmolVLM:
        # Read first, so that an invalid weights file raises here and not in the compiler process.
        read_weights(model_directory)
        return SmolVLM.from_directory(
            encoder.directory,
            encoder.device_config,
            StyleAdapterSet(config.styles, "build_style_modules", model_directory),
        )

    def get_style_lora_layers(self, style: str) -> list[LoRALayer]:
        layers_per_style = len(self.lora_layers) // len(self.styles)
        start = self.styles.index(style) * layers_per_style
        layers = self.lora_layers[start : start + layers_per_style]
        return [layer for layer in layers if isinstance(layer, LoRALayer)]

    def init_state(self, features: Tensor, options: Options) -> SmolVLMState:
        for style in self.styles:
            for layer in self.get_style_lora_layers(style):
                layer.enabled = style == options.style
        return super().init_state(self._model.create_empty_features(len(features)), options)


def build_stages(model: StyleLoRA, training_data: TrainingData[Recipe]) -> list[Stage]:
    def compute_loss(style: str, batch: Batch) -> StepMetrics:
        # With no images, all sentences share the same prompt, so it is encoded once.
        image_indices = [0] * len(batch.caption_token_ids)
        outputs = run_teacher_forcing(
            model, batch.features[:1], batch.caption_token_ids, image_indices, style=style
        )
        return {"loss": compute_cross_entropy(outputs, training_data.recipe)}

    return [
        OptimizationStage(
            style,
            partial(compute_loss, style),
            [parameter for layer in model.get_style_lora_layers(style) for parameter in layer.parameters()],
            training_data.create_text_only_data(training_data.styles[style].sentences),
            is_pretraining=True,
        )
        for style in model.styles
    ]


METHOD = MethodSpec(
    StyleLoRA,
    Recipe(steps=80, batch_size=12, learning_rate=2e-3, weight_decay=0, label_smoothing=0),
    build_stages,
    style_data_type="unpaired",
    needs_images=False,
)
