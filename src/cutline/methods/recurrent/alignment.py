"""Deep Visual-Semantic Alignments (Karpathy and Fei-Fei, CVPR 2015): two models, trained one after the other.

The aligner learns to match each word with a region a_k, from image-caption pairs only:

    r_k = W a_k        x_t = relu(W e_t)        s_t = relu(W (fw_t + bw_t))
    fw_t = relu(x_t + U fw_{t-1})        bw_t = relu(x_t + U bw_{t+1})
    s(I, y) = sum_t max_k r_k . s_t             trained with a hinge ranking loss, margin 1

The generator is an RNN:  h_t = relu(W e_{t-1} + U h_{t-1} + [t = 1] W v),  p_t = softmax(W h_t).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor, nn

from cutline.decoding.decoder import DecoderOutput
from cutline.decoding.options import Options
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.encoders.features import ImageFeatures
from cutline.layers.state import BatchedState
from cutline.methods.base import WordDecoderConfig, WordLevelDecoder
from cutline.retrieval.scorer import ImageTextScorer
from cutline.text.vocabulary import UNK_TOKEN_ID, Vocabulary
from cutline.training.config import Dimension, NonNegativeFloat, PositiveFloat, Recipe
from cutline.training.cross_entropy import build_cross_entropy_stages
from cutline.training.dataloader import Batch, TrainingData
from cutline.training.method import MethodSpec
from cutline.training.ranking_losses import compute_hinge_ranking_loss
from cutline.training.stages import OptimizationStage, Stage, StepMetrics

_MAX_DOT_PRODUCTS = 20_000_000  # Per matrix multiplication, to bound memory.


class AlignmentConfig(WordDecoderConfig, frozen=True, kw_only=True):
    hidden_size: Annotated[Dimension, "Hidden size of the generator."] = 512
    joint_embedding_size: Annotated[Dimension, "Size of the joint region-word embedding space."] = 256
    smoothness_weight: Annotated[
        NonNegativeFloat, "Bonus (beta) for aligning adjacent words with the same region."
    ] = 0.05


class Aligner(nn.Module):
    def __init__(self, feature_dim: int, vocab_size: int, hidden_size: int) -> None:
        super().__init__()
        self.global_projection = nn.Linear(feature_dim, hidden_size)
        self.region_projection = nn.Linear(feature_dim, hidden_size)
        self.token_embedding = nn.Parameter(0.3 * torch.randn(vocab_size, hidden_size))
        self.word_projection = nn.Linear(hidden_size, hidden_size)
        self.forward_recurrence = nn.Linear(hidden_size, hidden_size)
        self.backward_recurrence = nn.Linear(hidden_size, hidden_size)
        self.output_projection = nn.Linear(hidden_size, hidden_size)

    def embed_regions(self, image_features: ImageFeatures) -> Tensor:
        """Return r_k, (images, 1 + regions, hidden). The global embedding is first, and replaces padding."""
        global_embedding = self.global_projection(image_features.pooled)[:, None]
        regions = self.region_projection(image_features.regions)
        regions = regions.where(image_features.region_mask[..., None], global_embedding)
        scale: float = global_embedding.shape[2] ** -0.5
        return scale * torch.cat([global_embedding, regions], dim=1)

    def encode_words(self, captions: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """Return s_t for the words of all `captions`, (words, hidden), and each word's caption index."""
        token_ids = nn.utils.rnn.pad_sequence(list(map(torch.tensor, captions)), padding_value=-1)
        token_ids = token_ids.to(self.token_embedding.device)  # (sequence, captions)
        token_mask = token_ids >= 0
        x = self.word_projection(nn.functional.embedding(token_ids.clamp(min=0), self.token_embedding)).relu()
        forward_states = _run_rnn(self.forward_recurrence, x, token_mask)
        backward_states = _run_rnn(self.backward_recurrence, x.flip(0), token_mask.flip(0)).flip(0)
        word_embeddings = self.output_projection((forward_states + backward_states)[token_mask]).relu()
        return word_embeddings, token_mask.nonzero()[:, 1]

    def forward(self, image_features: ImageFeatures, captions: Sequence[Sequence[int]]) -> Tensor:
        """Return s(I, y), (images, captions)."""
        regions = self.embed_regions(image_features)
        word_embeddings, caption_indices = self.encode_words(captions)
        images_per_chunk = max(1, _MAX_DOT_PRODUCTS // (regions.shape[1] * len(word_embeddings)))
        word_scores = torch.cat(
            [(chunk @ word_embeddings.T).amax(dim=1) for chunk in torch.split(regions, images_per_chunk)]
        ).float()
        scores = word_scores.new_zeros(len(word_scores), len(captions))
        return scores.index_add(1, caption_indices, word_scores)


def _run_rnn(recurrence: nn.Module, inputs: Tensor, token_mask: Tensor) -> Tensor:
    """Return the states h_t = relu(x_t + U h_{t-1}), (sequence, captions, hidden), with zeros at padding."""
    h = torch.zeros_like(inputs[0])
    states = []
    for x, mask in zip(inputs, token_mask, strict=True):
        h = (x + recurrence(h)).relu() * mask[:, None]
        states.append(h)
    return torch.stack(states)


def run_viterbi(scores: Tensor, smoothness_weight: float) -> list[int]:
    """Return the regions z_t that maximize sum_t scores[t, z_t] + smoothness_weight sum_t [z_t = z_{t+1}]."""
    transitions = smoothness_weight * torch.eye(scores.shape[1], device=scores.device)
    path_scores = [scores[0]]
    for word_scores in scores[1:]:
        path_scores.append(word_scores + (path_scores[-1] + transitions).amax(dim=1))
    path = [int(path_scores.pop().argmax())]
    for previous_scores in reversed(path_scores):
        path.insert(0, int((previous_scores + transitions[path[0]]).argmax()))
    return path


@dataclass(frozen=True)
class AlignmentState(BatchedState):
    h: Tensor
    image_embedding: Tensor
    """W v before the first step, and zero after it."""


class AlignmentModel(WordLevelDecoder[AlignmentState], ImageTextScorer):
    config_class = AlignmentConfig

    def __init__(
        self, config: AlignmentConfig, vocabulary: Vocabulary, encoder: PretrainedImageEncoder
    ) -> None:
        super().__init__(config, vocabulary, encoder)
        self.aligner = Aligner(self.feature_dim, len(vocabulary), config.joint_embedding_size)
        self.image_projection = nn.Linear(self.feature_dim, config.hidden_size, bias=False)
        self.recurrence = nn.Linear(2 * config.hidden_size, config.hidden_size)  # W and U, concatenated.
        # Half of the units take small residual updates, so that they retain the image.
        # For those units, the effective U starts near the identity and W near 0.
        self.slow_unit_mask = nn.Buffer(torch.arange(config.hidden_size) >= config.hidden_size // 2)

    def get_pretrained_modules(self) -> list[nn.Module]:
        return [self.aligner]

    def init_state(self, features: Tensor, options: Options) -> AlignmentState:
        image_embedding = self.image_projection(self.normalize_and_drop_features(features).pooled)
        return AlignmentState(torch.zeros_like(image_embedding), image_embedding)

    def decode_step(self, token_ids: Tensor, state: AlignmentState) -> DecoderOutput[AlignmentState]:
        word_embedding = self.dropout(self.embed_tokens(token_ids[:, 0]))
        update = self.recurrence(torch.cat([word_embedding, state.h], dim=1))
        pre_activation = state.h.add(update, alpha=0.02).where(self.slow_unit_mask, update)
        h = (pre_activation + state.image_embedding).relu()
        return DecoderOutput(h[:, None], AlignmentState(h, h.new_zeros(len(h), 1)))

    def compute_score_matrix(self, features: Tensor, texts: Sequence[str]) -> Tensor:
        scores: Tensor = self.aligner(
            self.normalize_and_drop_features(features),
            [self.encode_caption(text) or [UNK_TOKEN_ID] for text in texts],
        )
        return scores

    def compute_alignment(self, features: Tensor, token_ids: Sequence[int]) -> Tensor:
        """Return the one-hot region of each token, (tokens, regions), for one image.

        Consecutive tokens with the same region form a snippet that describes that region.
        """
        image_features = self.normalize_and_drop_features(features)
        word_embeddings, _ = self.aligner.encode_words([token_ids])
        regions = self.aligner.embed_regions(image_features)[0, 1:]
        scores = (word_embeddings @ regions.T).float().masked_fill(~image_features.region_mask, -torch.inf)
        region_indices = torch.tensor(run_viterbi(scores, self.config.smoothness_weight))
        return nn.functional.one_hot(region_indices, scores.shape[1]).float()


class AlignmentRecipe(Recipe, frozen=True, kw_only=True):
    alignment_epochs: Annotated[PositiveFloat, "Training epochs for the alignment model."] = 6.0


def build_stages(model: AlignmentModel, training_data: TrainingData[AlignmentRecipe]) -> list[Stage]:
    def compute_alignment_loss(batch: Batch) -> StepMetrics:
        # Remove EOS, unless it is the only token.
        captions = [token_ids[:-1] or token_ids for token_ids in batch.caption_token_ids]
        scores = model.aligner(model.normalize_and_drop_features(batch.features), captions)
        return {"loss": compute_hinge_ranking_loss(scores, batch.image_indices, margin=1)}

    alignment_data = training_data.replace_recipe_fields(epochs=training_data.recipe.alignment_epochs)
    alignment_stage = OptimizationStage(
        "alignment",
        compute_alignment_loss,
        list(model.aligner.parameters()),
        alignment_data,
        is_pretraining=True,
    )
    return [alignment_stage, *build_cross_entropy_stages(model, training_data)]


METHOD = MethodSpec(AlignmentModel, AlignmentRecipe(epochs=6, learning_rate=2e-3), build_stages)
