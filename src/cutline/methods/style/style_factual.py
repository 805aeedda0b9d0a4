"""The style-factual LSTM (Chen et al., ECCV 2018): styles from captions that are paired with images.

Each LSTM gate's pre-activation is  (g_x S_x + (1 - g_x) W_x) x_t + (g_h S_h + (1 - g_h) W_h) h_{t-1},
where the scalars g_x and g_h are predicted from h_{t-1}. First W is trained on factual captions, with g = 0.
Then each style's S and gate network are trained on its captions. A KL term keeps the styled distribution P_s
close to the factual one, P_r, in proportion to their agreement rho:

    rho_t = P_s . P_r        loss = sum_t [-(1 - rho_t) log P_s(y_t) + alpha rho_t KL(P_s || P_r)]
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

import torch
from torch import Tensor, nn

from cutline.decoding.decoder import DecoderOutput
from cutline.decoding.options import Options
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.layers.lstm import LSTMState
from cutline.methods.style.style_base import StyledConfig, StyledDecoder
from cutline.models.teacher_forcing import TeacherForcingOutput, run_teacher_forcing
from cutline.text.vocabulary import Vocabulary
from cutline.training.config import NonNegativeFloat, PositiveFloat, Recipe
from cutline.training.cross_entropy import build_cross_entropy_stages
from cutline.training.dataloader import Batch, TrainingData
from cutline.training.method import MethodSpec
from cutline.training.stages import OptimizationStage, Stage, StepMetrics

_GATE_HIDDEN_SIZE = 32


class StyleWeights(nn.Module):
    """One style's weights. g S + (1 - g) W equals W + g (S - W), so `delta` stores S - W, initially zero."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.gates = nn.Sequential(
            nn.Linear(hidden_size, _GATE_HIDDEN_SIZE),
            nn.Tanh(),
            nn.Linear(_GATE_HIDDEN_SIZE, 2),
            nn.Sigmoid(),
        )
        self.delta = nn.Linear(2 * hidden_size, 4 * hidden_size, bias=False)
        nn.init.zeros_(self.delta.weight)

    def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        """Return the addition to the LSTM's pre-activations `(batch, 4 * hidden)`, and g `(batch, 2)`."""
        g = self.gates(h)
        return self.delta(torch.cat([g[:, :1] * x, g[:, 1:] * h], dim=1)), g


@dataclass(frozen=True)
class StyleFactualState:
    lstm_state: LSTMState
    style_index: int | None

    def select_rows(self, rows: Tensor) -> "StyleFactualState":
        return replace(self, lstm_state=self.lstm_state.select_rows(rows))


class StyleFactual(StyledDecoder[StyleFactualState]):
    config_class = StyledConfig

    def __init__(self, config: StyledConfig, vocabulary: Vocabulary, encoder: PretrainedImageEncoder) -> None:
        super().__init__(config, vocabulary, encoder)
        self.style_weights = nn.ModuleList(StyleWeights(config.hidden_size) for _ in self.styles)

    def get_style_modules(self, style_index: int) -> Sequence[nn.Module]:
        return [*super().get_style_modules(style_index), self.style_weights[style_index]]

    def init_state(self, features: Tensor, options: Options) -> StyleFactualState:
        lstm_state = self.init_state_from_image(self.normalize_and_drop_features(features).pooled)
        return StyleFactualState(lstm_state, self.get_style_index(options))

    def decode_step(self, token_ids: Tensor, state: StyleFactualState) -> DecoderOutput[StyleFactualState]:
        word_embedding = self.dropout(self.embed_tokens(token_ids[:, 0]))
        if state.style_index is None:
            lstm_state = self.lstm([word_embedding], state.lstm_state)
            return DecoderOutput(lstm_state.h[:, None], replace(state, lstm_state=lstm_state))
        gate_bias, g = self.style_weights[state.style_index](word_embedding, state.lstm_state.h)
        lstm_state = self.lstm([word_embedding], state.lstm_state, gate_bias)
        strength = g.mean(dim=1, keepdim=True)
        hidden = self.append_style_code(lstm_state.h, state.style_index, strength)
        return DecoderOutput(hidden, replace(state, lstm_state=lstm_state), {"style": strength})


class StyleFactualRecipe(Recipe, frozen=True, kw_only=True):
    style_epochs: Annotated[PositiveFloat, "Training epochs on each style's captions."] = 6.0
    kl_weight: Annotated[NonNegativeFloat, "Weight (alpha) of the KL divergence from the factual model."] = (
        0.2
    )


def compute_adaptive_loss(
    styled_outputs: TeacherForcingOutput, factual_outputs: TeacherForcingOutput, kl_weight: float
) -> StepMetrics:
    """Return the paper's loss and the agreement rho, each averaged over tokens."""
    styled_logprobs = styled_outputs.logits.float().log_softmax(dim=1)
    factual_logprobs = factual_outputs.logits.float().log_softmax(dim=1)
    agreement = (styled_logprobs + factual_logprobs).detach().exp().sum(dim=1)
    divergence = (styled_logprobs.exp() * (styled_logprobs - factual_logprobs)).sum(dim=1)
    loss = -(1 - agreement) * styled_outputs.compute_logprobs() + kl_weight * agreement * divergence
    return {"loss": loss.mean(), "agreement": agreement.mean()}


def build_stages(model: StyleFactual, training_data: TrainingData[StyleFactualRecipe]) -> list[Stage]:
    recipe = training_data.recipe

    def compute_style_loss(style: str, batch: Batch) -> StepMetrics:
        styled_outputs = run_teacher_forcing(
            model, batch.features, batch.caption_token_ids, batch.image_indices, style=style
        )
        with torch.no_grad():
            factual_outputs = run_teacher_forcing(
                model.eval(), batch.features, batch.caption_token_ids, batch.image_indices
            )
        return compute_adaptive_loss(styled_outputs, factual_outputs, recipe.kl_weight)

    style_data = training_data.replace_recipe_fields(
        epochs=recipe.style_epochs, batch_size=2 * recipe.batch_size
    )
    style_stages = [
        OptimizationStage(
            style,
            partial(compute_style_loss, style),
            model.get_style_parameters(style_index),
            replace(style_data, examples=training_data.styles[style].paired_examples),
            is_pretraining=True,
        )
        for style_index, style in enumerate(model.styles)
    ]
    return [*build_cross_entropy_stages(model, training_data), *style_stages]


METHOD = MethodSpec(
    StyleFactual,
    StyleFactualRecipe(epochs=6, patience=0, max_validation_images=250),
    build_stages,
    style_data_type="paired",
)
