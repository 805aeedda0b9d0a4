"""Image Captioning with Semantic Attention (You, Jin, Wang, Fang and Luo, CVPR 2016).

The q_j are the embeddings of the most probable detected words (attributes). After a first input W v:

    alpha_t = softmax_j(e_{t-1}' U q_j)        x_t = W (e_{t-1} + w_in * sum_j alpha_tj q_j)
    h_t     = LSTM(x_t)                        beta_t = softmax_j(h_t' U sig(q_j))
    p_t     = softmax(E' W (h_t + w_out * sum_j beta_tj sig(q_j)))
    G(A)    = (sum_j (sum_t A_tj)^2)^(1/2) + sum_t (sum_j A_tj^(1/2))^2
    loss    = XE + lambda (G(alpha) + G(beta))
"""

from dataclasses import dataclass, replace
from typing import Annotated

import torch
from torch import Tensor, nn

from cutline.decoding.decoder import DecoderOutput
from cutline.decoding.options import Options
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.encoders.features import Detection
from cutline.layers.lstm import LSTMState
from cutline.layers.state import BatchedState
from cutline.methods.concepts.concept_base import (
    ConceptConfig,
    ConceptDetectorMixin,
    ConceptRecipe,
    build_detector_pretraining_stage,
)
from cutline.methods.recurrent.show_tell import ImageInitializedLSTM
from cutline.models.teacher_forcing import TeacherForcingOutput
from cutline.text.vocabulary import Vocabulary
from cutline.training.config import Dimension, NonNegativeFloat, SmallPositiveInt
from cutline.training.cross_entropy import build_cross_entropy_stages
from cutline.training.dataloader import Batch, TrainingData
from cutline.training.method import MethodSpec
from cutline.training.stages import Stage


class SemanticAttentionConfig(ConceptConfig, frozen=True, kw_only=True):
    hidden_size: Annotated[Dimension, "Size of the word embeddings and the LSTM state."] = 384
    num_attributes: Annotated[SmallPositiveInt, "Number of detected words to attend to."] = 10


@dataclass(frozen=True)
class AttributeMemory(BatchedState):
    """Keys and values of the input or the output attention, each `(batch, attributes, hidden)`."""

    keys: Tensor
    values: Tensor

    def compute_attention(self, query: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights `(batch, attributes)` and the context `(batch, hidden)`."""
        scores = (self.keys * query[:, None]).sum(dim=2).float() / query.shape[1] ** 0.5
        weights = scores.softmax(dim=1)
        return weights, (weights[..., None].to(query.dtype) * self.values).sum(dim=1)


@dataclass(frozen=True)
class SemanticAttentionState(BatchedState):
    lstm_state: LSTMState
    input_memory: AttributeMemory
    output_memory: AttributeMemory


class SemanticAttention(ConceptDetectorMixin, ImageInitializedLSTM[SemanticAttentionState]):
    config_class = SemanticAttentionConfig

    def __init__(
        self, config: SemanticAttentionConfig, vocabulary: Vocabulary, encoder: PretrainedImageEncoder
    ) -> None:
        super().__init__(config, vocabulary, encoder)
        hidden_size = config.hidden_size
        self.input_key = nn.Linear(hidden_size, hidden_size)
        self.output_key = nn.Linear(hidden_size, hidden_size)
        self.input_projection = nn.Linear(hidden_size, hidden_size)
        self.output_projection = nn.Linear(hidden_size, hidden_size)
        self.input_scale = nn.Parameter(torch.ones(hidden_size))  # w_in
        self.output_scale = nn.Parameter(torch.ones(hidden_size))  # w_out
        del self.token_embedding  # E is tied to `lm_head.weight`.

    def lookup_embeddings(self, token_ids: Tensor) -> Tensor:
        # Scales the rows of `lm_head.weight` to the magnitude of other methods' word embeddings.
        scale: float = self.config.hidden_size**0.5 / 2
        return scale * nn.functional.embedding(token_ids, self.lm_head.weight)

    def init_state(self, features: Tensor, options: Options) -> SemanticAttentionState:
        image_features = self.normalize_and_drop_features(features)
        attribute_count = min(self.config.num_attributes, int(self.detector.concept_mask.sum()))
        top_indices = self.predict_concept_probabilities(image_features).topk(attribute_count).indices
        return SemanticAttentionState(
            self.init_state_from_image(image_features.pooled),
            *self.build_attribute_memories(self.detector.concept_token_ids[top_indices]),
        )

    def get_detections(self, features: Tensor) -> list[Detection]:
        return self.get_top_concepts(features, self.config.num_attributes)

    def build_attribute_memories(
        self, attribute_token_ids: Tensor
    ) -> tuple[AttributeMemory, AttributeMemory]:
        """Return the input memory and the output memory for token ids `(batch, attributes)`."""
        embeddings = self.lookup_embeddings(attribute_token_ids)
        # sig(q), up to a shift and a scale that other weights absorb.
        activations = 4 * embeddings.sigmoid() - 2
        input_memory = AttributeMemory(self.input_key(embeddings), embeddings)
        output_memory = AttributeMemory(self.output_key(activations), activations)
        return input_memory, output_memory

    def decode_step(
        self, token_ids: Tensor, state: SemanticAttentionState
    ) -> DecoderOutput[SemanticAttentionState]:
        word_embedding = self.dropout(self.embed_tokens(token_ids[:, 0]))
        alpha, input_context = state.input_memory.compute_attention(word_embedding)
        x = self.input_projection(word_embedding + self.input_scale * input_context)
        lstm_state = self.lstm([x], state.lstm_state)
        beta, output_context = state.output_memory.compute_attention(lstm_state.h)
        extras = {"input_concepts": alpha[:, None], "concepts": beta[:, None]}
        hidden = lstm_state.h + self.output_scale * output_context
        return DecoderOutput(hidden[:, None], replace(state, lstm_state=lstm_state), extras)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return super().compute_logits(self.output_projection(hidden))


class SemanticAttentionRecipe(ConceptRecipe, frozen=True, kw_only=True):
    attention_regularization_weight: Annotated[
        NonNegativeFloat, "Weight (lambda) of the attention regularizer G."
    ] = 0.005


def compute_attention_regularization(outputs: TeacherForcingOutput, weights: Tensor) -> Tensor:
    """Return G, summed over captions, for attention `weights` of shape `(tokens, attributes)`.

    G is lowest when each token attends to one attribute, and a caption uses all attributes equally.
    """
    coverage_term = outputs.sum_by_caption(weights).square().sum(dim=1).sqrt()
    sparsity_term = (weights + 1e-6).sqrt().sum(dim=1).square()
    return coverage_term.sum() + sparsity_term.sum()


def build_stages(
    model: SemanticAttention, training_data: TrainingData[SemanticAttentionRecipe]
) -> list[Stage]:
    def compute_penalty(outputs: TeacherForcingOutput, batch: Batch) -> Tensor:
        input_penalty = compute_attention_regularization(outputs, outputs.extras["input_concepts"])
        output_penalty = compute_attention_regularization(outputs, outputs.extras["concepts"])
        return training_data.recipe.attention_regularization_weight * (input_penalty + output_penalty)

    return [
        build_detector_pretraining_stage(model, training_data),
        *build_cross_entropy_stages(model, training_data, compute_penalty),
    ]


METHOD = MethodSpec(SemanticAttention, SemanticAttentionRecipe(epochs=9, detector_epochs=2), build_stages)
