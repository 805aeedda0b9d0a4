"""StyleNet (Gan, Gan, He, Gao and Deng, CVPR 2017): styles from unpaired text.

Each gate's input matrix is U S V, and each style has its own S. h_t = o * c_t. Training alternates between:

1. captioning, which updates the shared weights and the factual S;
2. for each style, language modeling on its text, which updates only that style's weights.

The paper initializes task 2 from noise, which trains a style to ignore the image. By default, each sentence
is instead paired with the training image whose captions are most similar to it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal

import torch
from torch import Tensor, nn

from cutline.data.dataset import Example
from cutline.decoding.decoder import DecoderOutput
from cutline.decoding.options import Options
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.layers.lstm import LSTMCell, LSTMState
from cutline.layers.tfidf import compute_idf, compute_tfidf, pad_sequences
from cutline.methods.style.style_base import StyledConfig, StyledDecoder
from cutline.models.teacher_forcing import run_teacher_forcing_from_state
from cutline.text.vocabulary import Vocabulary
from cutline.training.config import Dimension, Recipe
from cutline.training.cross_entropy import build_cross_entropy_stages, compute_cross_entropy
from cutline.training.dataloader import Batch, TrainingData
from cutline.training.method import MethodSpec
from cutline.training.stages import AlternatingStage, OptimizationStage, Phase, Stage, StepMetrics

_GATE_COUNT = 4
_FACTUAL_STEPS = 2
_MAX_CANDIDATE_IMAGES = 10_000


class StyleNetConfig(StyledConfig, frozen=True, kw_only=True):
    num_factors: Annotated[Dimension, "Size of each style matrix S."] = 256


@dataclass(frozen=True)
class StyleNetState:
    lstm_state: LSTMState
    style_index: int | None
    input_matrix: Tensor
    """U S V of all gates, `(4 * hidden, hidden)`, computed once and shared by all rows."""

    def select_rows(self, rows: Tensor) -> "StyleNetState":
        return replace(self, lstm_state=self.lstm_state.select_rows(rows))


class StyleNet(StyledDecoder[StyleNetState]):
    config_class = StyleNetConfig

    def __init__(
        self, config: StyleNetConfig, vocabulary: Vocabulary, encoder: PretrainedImageEncoder
    ) -> None:
        super().__init__(config, vocabulary, encoder)
        hidden_size = config.hidden_size
        num_factors = config.num_factors
        # U S V replaces the LSTM's input weights. The base class's bias initialization is kept.
        gate_bias = self.lstm.gates.bias
        self.lstm = LSTMCell(0, hidden_size, use_output_tanh=False)
        self.lstm.gates.bias = gate_bias
        self.u = nn.Linear(num_factors, _GATE_COUNT * hidden_size, bias=False)
        self.v = nn.Linear(hidden_size, _GATE_COUNT * num_factors, bias=False)
        # s[0] is the factual S minus the identity. s[1 + i] is the S of style i minus the factual S.
        self.s = nn.ModuleList(
            nn.Linear(num_factors, _GATE_COUNT * num_factors, bias=False) for _ in range(1 + len(self.styles))
        )
        for weight in self.s.parameters():
            nn.init.zeros_(weight)

    def get_style_modules(self, style_index: int) -> Sequence[nn.Module]:
        return [*super().get_style_modules(style_index), self.s[1 + style_index]]

    def compute_input_matrix(self, style_index: int | None) -> Tensor:
        """Return U S V `(4 * hidden, hidden)`, with the factual S if `style_index` is None."""
        delta: Tensor = self.s[0].get_parameter("weight")  # S minus the identity
        if style_index is not None:
            delta = delta + self.s[1 + style_index].get_parameter("weight")
        u, delta, v = (
            weight.view(_GATE_COUNT, -1, weight.shape[1]) for weight in (self.u.weight, delta, self.v.weight)
        )
        matrix: Tensor = u @ (v + delta @ v)
        return matrix.flatten(0, 1)

    def init_state(self, features: Tensor, options: Options) -> StyleNetState:
        return self.init_state_from_vector(self.normalize_and_drop_features(features).pooled, options)

    def init_state_from_vector(self, image_vector: Tensor, options: Options) -> StyleNetState:
        """Return the state after the image step, which uses the factual S for every style."""
        factual_matrix = self.compute_input_matrix(None)
        gates = self.image_projection(image_vector) @ factual_matrix.T + self.image_bias.to(
            image_vector.dtype
        )
        lstm_state = self.lstm([], self.lstm.create_zero_state(len(image_vector)), gates)
        style_index = self.get_style_index(options)
        input_matrix = factual_matrix if style_index is None else self.compute_input_matrix(style_index)
        return StyleNetState(lstm_state, style_index, input_matrix)

    def decode_step(self, token_ids: Tensor, state: StyleNetState) -> DecoderOutput[StyleNetState]:
        word_embedding = self.dropout(self.embed_tokens(token_ids[:, 0]))
        lstm_state = self.lstm([], state.lstm_state, word_embedding @ state.input_matrix.T)
        hidden = self.append_style_code(lstm_state.h, state.style_index)
        return DecoderOutput(hidden, replace(state, lstm_state=lstm_state))


class StyleNetRecipe(Recipe, frozen=True, kw_only=True):
    style_lm_init: Annotated[
        Literal["image", "noise"], "First LSTM input when training on styled sentences: image or noise."
    ] = "image"


def assign_nearest_images(training_data: TrainingData[Any], sentences: Sequence[str]) -> list[Example]:
    """Return an example per sentence, with the training image whose captions are nearest in tf-idf cosine."""
    examples = training_data.examples[:_MAX_CANDIDATE_IMAGES]
    encode_caption = training_data.model.encode_caption
    documents = [
        [token_id for caption in example.captions[:5] for token_id in encode_caption(caption)]
        for example in examples
    ]
    idf = compute_idf(documents)
    image_tfidf = compute_tfidf(pad_sequences(documents), idf)
    sentence_token_ids = pad_sequences([encode_caption(sentence) for sentence in sentences])
    nearest_indices = []
    for chunk in torch.split(sentence_token_ids, 1024):
        nearest_indices += (compute_tfidf(chunk, idf) @ image_tfidf.T).argmax(dim=1).tolist()
    return [
        replace(examples[index], captions=[sentence])
        for index, sentence in zip(nearest_indices, sentences, strict=True)
    ]


def build_stages(model: StyleNet, training_data: TrainingData[StyleNetRecipe]) -> list[Stage]:
    recipe = training_data.recipe

    def compute_style_loss(style: str, batch: Batch) -> StepMetrics:
        image_vector = model.normalize_and_drop_features(batch.features).pooled
        if recipe.style_lm_init == "noise":
            image_vector = torch.randn_like(image_vector)
        state = model.init_state_from_vector(image_vector, model.create_style_options(style))
        outputs = run_teacher_forcing_from_state(model, state, batch.caption_token_ids, batch.image_indices)
        return {"loss": compute_cross_entropy(outputs, recipe)}

    [factual_phase] = build_cross_entropy_stages(model, training_data)
    assert isinstance(factual_phase, OptimizationStage)
    phases = [Phase(factual_phase, _FACTUAL_STEPS)]
    for style_index, style in enumerate(model.styles):
        examples = assign_nearest_images(training_data, training_data.styles[style].sentences)
        style_data = replace(training_data, examples=examples).replace_recipe_fields(
            batch_size=2 * recipe.batch_size
        )
        style_phase = OptimizationStage(
            style, partial(compute_style_loss, style), model.get_style_parameters(style_index), style_data
        )
        phases.append(Phase(style_phase, 1))
    return [AlternatingStage("captions and styles", phases)]


# Validation on factual captions does not measure the styles, so `patience=0` keeps the last weights.
METHOD = MethodSpec(
    StyleNet,
    StyleNetRecipe(epochs=6, patience=0, max_validation_images=250),
    build_stages,
    style_data_type="unpaired",
)
