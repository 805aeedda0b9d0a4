"""Show, Attend and Tell (Xu et al., ICML 2015), with hard attention: one sampled region per word.

    k_t ~ alpha_t        z_t = a_{k_t}        L = log p(y | k_1 .. k_T, I)
    loss = -L - lambda_r stopgrad(L - b) sum_t log alpha_{t,k_t} - lambda_e sum_t entropy(alpha_t)

b is a moving average of L. The rest is as in `soft_attention.py`. In training, a random half of the images
use the expected context instead of a sample. Inference uses the most probable region.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor, nn

from cutline.decoding.decoder import DecoderOutput
from cutline.decoding.options import Options
from cutline.methods.attention.soft_attention import AttendAndTell, AttendAndTellState
from cutline.models.teacher_forcing import TeacherForcingOutput, sample_categorical
from cutline.training.config import NonNegativeFloat, Recipe
from cutline.training.cross_entropy import build_cross_entropy_stages
from cutline.training.dataloader import Batch, TrainingData
from cutline.training.method import MethodSpec
from cutline.training.policy_gradient import MovingAverageBaseline
from cutline.training.stages import Stage


@dataclass(frozen=True)
class HardAttentionState(AttendAndTellState):
    hard_attention_mask: Tensor
    """(batch, 1): False for the rows that use the expected context."""


class HardAttention(AttendAndTell):
    def init_state(self, features: Tensor, options: Options) -> HardAttentionState:
        state = super().init_state(features, options)
        hard_attention_mask = state.lstm_state.h.new_ones(len(features), 1, dtype=torch.bool)
        if self.training:
            hard_attention_mask = hard_attention_mask.bernoulli(0.5)
        return HardAttentionState(state.lstm_state, state.memory, hard_attention_mask)

    def decode_step(self, token_ids: Tensor, state: AttendAndTellState) -> DecoderOutput[AttendAndTellState]:
        assert isinstance(state, HardAttentionState)
        weights = self.attention(state.lstm_state.h, state.memory)
        region_indices = sample_categorical(weights) if self.training else weights.argmax(dim=1)
        hard_weights = nn.functional.one_hot(region_indices, weights.shape[1]).to(weights)
        context = state.memory.compute_context(hard_weights.where(state.hard_attention_mask, weights))
        region_logprob = (hard_weights * weights).sum(dim=1).log() * state.hard_attention_mask[:, 0]
        return self.decode_with_context(
            token_ids, context, state, attention=weights, region_logprob=region_logprob
        )


class HardAttentionRecipe(Recipe, frozen=True, kw_only=True):
    reinforce_weight: Annotated[
        NonNegativeFloat, "Weight (lambda_r) of the REINFORCE term that trains the choice of region."
    ] = 0.02
    entropy_weight: Annotated[NonNegativeFloat, "Weight (lambda_e) of the attention entropy bonus."] = 0.002


def compute_reinforce_loss(
    outputs: TeacherForcingOutput, batch: Batch, baseline: MovingAverageBaseline, recipe: HardAttentionRecipe
) -> Tensor:
    """Return the REINFORCE and entropy terms of the loss, summed over the batch."""
    with torch.no_grad():
        log_likelihoods = outputs.sum_by_caption(outputs.compute_logprobs())
        advantages = log_likelihoods - baseline(log_likelihoods, batch)
    reinforce: Tensor = (advantages * outputs.sum_by_caption(outputs.extras["region_logprob"])).sum()
    weights = outputs.extras["attention"]
    entropy = -(weights * weights.clamp(min=1e-12).log()).sum()
    return -recipe.reinforce_weight * reinforce - recipe.entropy_weight * entropy


def build_stages(model: HardAttention, training_data: TrainingData[HardAttentionRecipe]) -> list[Stage]:
    baseline = MovingAverageBaseline()
    return build_cross_entropy_stages(
        model,
        training_data,
        lambda outputs, batch: compute_reinforce_loss(outputs, batch, baseline, training_data.recipe),
        auxiliary_modules=baseline,
    )


METHOD = MethodSpec(HardAttention, HardAttentionRecipe(epochs=10), build_stages)
