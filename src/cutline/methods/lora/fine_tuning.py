"""Fine-tune the pretrained model's language layers with low-rank adapters (LoRA: Hu et al., ICLR 2022).

    loss = XE + beta sum_t KL(p_t || the base model's p_t)

The KL term discourages words that are frequent in the new captions but are not true of the image.
"""

from pathlib import Path
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from cutline.decoding.decoder import DecoderOutput
from cutline.decoding.hypothesis import Hypothesis
from cutline.decoding.options import Options
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.errors import CutlineError
from cutline.layers.lora import LoRALayer, disable_adapters
from cutline.models.pretrained.builder_selection import MODELING_MODULE, create_image_encoder
from cutline.models.pretrained.smolvlm import LANGUAGE_MODULE_NAMES, SmolVLM, SmolVLMState
from cutline.models.pretrained.soft_prompt import load_soft_prompt
from cutline.models.teacher_forcing import TeacherForcingOutput, run_teacher_forcing
from cutline.runtime.device import DeviceConfig
from cutline.runtime.sessions import create_torch_sessions, load_session_factories
from cutline.storage.model_directory import read_weights
from cutline.text.vocabulary import Vocabulary
from cutline.training.config import BaseConfig, NonNegativeFloat, Recipe, SmallPositiveInt
from cutline.training.cross_entropy import build_cross_entropy_stages
from cutline.training.dataloader import Batch, TrainingData
from cutline.training.guidance_model import GuidanceModel
from cutline.training.method import MethodSpec
from cutline.training.stages import Stage
from cutline.training.trainable_model import TrainableAutoregressiveModel


class LoRAConfig(BaseConfig, frozen=True, kw_only=True):
    rank: Annotated[SmallPositiveInt, "LoRA rank of each layer."] = 8


class LoRAModel(TrainableAutoregressiveModel[SmolVLMState]):
    """SmolVLM with trainable LoRA layers. Used only in training: `from_directory` returns a merged model.

    `encoder.directory` is the base model's directory, which also holds its language model.
    """

    config_class = LoRAConfig
    supports_multi_token_steps = True

    def __init__(
        self,
        config: LoRAConfig,
        vocabulary: Vocabulary,
        encoder: PretrainedImageEncoder,
        adapter_count: int = 1,
    ) -> None:
        from cutline.models.pretrained.modeling import build_modules, get_lora_target_layers

        super().__init__(config, vocabulary, encoder)
        modules = build_modules(encoder.directory, self.device_config.dtype)
        self.lora_layers = nn.ModuleList(
            LoRALayer(layer, config.rank) for layer in get_lora_target_layers(modules) * adapter_count
        )
        self._model = SmolVLM(
            encoder,
            self.device_config,
            create_torch_sessions(modules, self.device_config, *LANGUAGE_MODULE_NAMES),
            tuning_vocabulary=vocabulary,
        )
        self.tokenizer = self._model.tokenizer
        self.decoder_start_token_id = self._model.decoder_start_token_id
        # Saved with the LoRA weights, since they are valid only for the soft prompt they were trained with.
        self.soft_prompt: Tensor | None
        self.register_buffer("soft_prompt", load_soft_prompt(encoder.directory))

    @classmethod
    def load_encoder(
        cls, directory: Path, device_config: DeviceConfig, config: Any
    ) -> PretrainedImageEncoder:
        return create_image_encoder(directory, device_config)

    @classmethod
    def from_directory(
        cls,
        model_directory: Path,
        config: Any,
        vocabulary: Vocabulary,
        encoder: PretrainedImageEncoder,
        guidance_model_class: Any,
    ) -> SmolVLM:
        """Return SmolVLM with the LoRA weights merged in, so that it runs as fast as the base model."""
        # Read first, so that an invalid weights file raises here and not in the compiler process.
        soft_prompt = read_weights(model_directory).get("soft_prompt")
        session_factories = load_session_factories(
            f"{MODELING_MODULE}:build_merged_modules",
            model_directory,
            encoder.device_config,
            *LANGUAGE_MODULE_NAMES,
        )
        return SmolVLM(
            encoder,
            encoder.device_config,
            session_factories,
            tuning_vocabulary=vocabulary,
            soft_prompt=soft_prompt,
        )

    def load_initial_weights(
        self, model_directory: Path, saved_guidance_model_class: type[GuidanceModel] | None
    ) -> None:
        self.soft_prompt = read_weights(model_directory).get("soft_prompt")
        super().load_initial_weights(model_directory, saved_guidance_model_class)

    def init_state(self, features: Tensor, options: Options) -> SmolVLMState:
        self._model.soft_prompt = self.soft_prompt
        return self._model.init_state(features, options)

    def decode_step(self, token_ids: Tensor, state: SmolVLMState) -> DecoderOutput[SmolVLMState]:
        return self._model.decode_step(token_ids, state)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self._model.compute_logits(hidden)

    def get_default_options(self, detail: bool = False) -> Options:
        return self._model.get_default_options(detail)

    def encode_caption(self, caption: str) -> list[int]:
        return self._model.encode_caption(caption)

    def format_caption(self, hypothesis: Hypothesis, options: Options) -> str:
        return self._model.format_caption(hypothesis, options)


class LoRARecipe(Recipe, frozen=True, kw_only=True):
    kl_weight: Annotated[NonNegativeFloat, "Weight (beta) of the KL divergence from the base model."] = 0.3


def compute_kl_penalty(model: LoRAModel, outputs: TeacherForcingOutput, batch: Batch) -> Tensor:
    """Return KL(adapted model || base model), summed over the tokens of `batch`."""
    with torch.no_grad(), disable_adapters(model):
        base_outputs = run_teacher_forcing(
            model, batch.features, batch.caption_token_ids, batch.image_indices
        )
        base_logprobs = base_outputs.logits.float().log_softmax(-1)
    logprobs = outputs.logits.float().log_softmax(-1)
    return (logprobs.exp() * (logprobs - base_logprobs)).sum()


def build_stages(model: LoRAModel, training_data: TrainingData[LoRARecipe]) -> list[Stage]:
    recipe = training_data.recipe
    if recipe.scheduled_sampling:
        raise CutlineError(
            "`method='adapter'` does not support `scheduled_sampling`: "
            "its KL penalty is computed on the reference tokens."
        )

    def compute_penalty(outputs: TeacherForcingOutput, batch: Batch) -> Tensor:
        return recipe.kl_weight * compute_kl_penalty(model, outputs, batch)

    return build_cross_entropy_stages(model, training_data, compute_penalty if recipe.kl_weight else None)


METHOD = MethodSpec(
    LoRAModel,
    LoRARecipe(
        epochs=2,
        min_steps=40,
        batch_size=4,
        learning_rate=1e-3,
        weight_decay=0,
        label_smoothing=0,
        max_validation_images=32,
    ),
    build_stages,
)
