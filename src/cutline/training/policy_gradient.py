"""Policy gradient losses for sequence-level rewards (REINFORCE: Williams, 1992).

loss = -(r(y) - b) sum_t log p(y_t | y_<t, I)        y is sampled from the model
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from cutline.decoding.hypothesis import Hypothesis
from cutline.models.caption_model import AutoregressiveModel
from cutline.models.teacher_forcing import run_teacher_forcing
from cutline.training.dataloader import Batch
from cutline.training.rollouts import RolloutPrefix, sample_rollouts
from cutline.training.stages import StepMetrics

RewardFunction = Callable[[Sequence[Hypothesis], Sequence[int], Batch], Tensor]
"""Maps captions, their image indices in the batch, and the batch to rewards of shape (captions,)."""

BaselineFunction = Callable[[Tensor, Batch], Tensor]
"""Maps rewards of shape (images, samples) to baselines. A baseline must not depend on its own sample."""


def compute_weighted_nll(
    model: AutoregressiveModel[Any],
    features: Tensor,
    samples: Sequence[Hypothesis],
    image_indices: Sequence[int],
    weights: Tensor,
    prefix_lengths: Sequence[int] = (),
) -> Tensor:
    """Return the mean over `samples` of -sum_t A_t log p(y_t).

    The `weights` A have shape (captions, sequence) or (captions, 1). `prefix_lengths` counts the leading
    tokens of each caption that were forced instead of sampled. A forced token is never EOS, so the EOS logit
    is masked at those positions: otherwise they would train the model not to stop.
    """
    outputs = run_teacher_forcing(model, features, [sample.token_ids for sample in samples], image_indices)
    # `sample_rollouts` never samples special tokens, so the policy excludes them here too.
    special_token_ids = outputs.targets.new_tensor(sorted(model.tokenizer.special_token_ids))
    outputs = outputs.select_tokens(~torch.isin(outputs.targets, special_token_ids))
    logits = outputs.logits.index_fill(1, special_token_ids, -torch.inf)
    if prefix_lengths:
        is_forced = outputs.positions < outputs.positions.new_tensor(prefix_lengths)[outputs.caption_indices]
        logits[is_forced, model.tokenizer.eos_token_id] = -torch.inf
    logprobs = replace(outputs, logits=logits).compute_logprobs()
    weight_columns = outputs.positions.clamp(max=weights.shape[1] - 1)
    token_weights = weights.to(logprobs)[outputs.caption_indices, weight_columns]
    return -(token_weights * logprobs).sum() / len(samples)


def compute_policy_gradient_loss(
    model: AutoregressiveModel[Any],
    batch: Batch,
    reward: RewardFunction,
    baseline: BaselineFunction,
    sample_count: int,
) -> StepMetrics:
    """Sample `sample_count` captions per image. All tokens of a caption share its advantage."""
    image_indices = [index for index in range(len(batch.features)) for _ in range(sample_count)]
    samples = sample_rollouts(model, batch.features, [RolloutPrefix(index) for index in image_indices])
    rewards = reward(samples, image_indices, batch).view(-1, sample_count)
    advantages = (rewards - baseline(rewards, batch)).view(-1, 1)
    return {
        "loss": compute_weighted_nll(model, batch.features, samples, image_indices, advantages),
        "reward": rewards.mean(),
    }


def compute_monte_carlo_loss(
    model: AutoregressiveModel[Any], batch: Batch, reward: RewardFunction, rollout_count: int
) -> StepMetrics:
    """A token's advantage is Q_t - Q_{t-1}, where Q is the mean reward of a prefix's rollouts."""
    image_indices = list(range(len(batch.features)))
    samples = sample_rollouts(model, batch.features, [RolloutPrefix(index) for index in image_indices])
    prefixes = [
        RolloutPrefix(image_index, sample.token_ids, length)
        for image_index, sample in enumerate(samples)
        for length in range(len(sample.token_ids))
    ]
    prefix_image_indices = [prefix.image_index for prefix in prefixes]
    rollouts = sample_rollouts(model, batch.features, prefixes * rollout_count)
    rewards = reward([*samples, *rollouts], image_indices + prefix_image_indices * rollout_count, batch)
    sample_rewards = rewards[: len(samples)]
    prefix_values = rewards[len(samples) :].view(rollout_count, -1).mean(dim=0)

    # (images, sequence + 1). From the end of a sample on, Q is the sample's own reward.
    q_values = sample_rewards[:, None].repeat(1, 1 + max(len(sample.token_ids) for sample in samples))
    q_values[prefix_image_indices, [prefix.length for prefix in prefixes]] = prefix_values
    return {
        "loss": compute_weighted_nll(model, batch.features, samples, image_indices, q_values.diff(dim=1)),
        "reward": sample_rewards.mean(),
    }


def compute_leave_one_out_baseline(rewards: Tensor, batch: Batch) -> Tensor:
    """b_i is the mean reward of the image's other samples (Luo, 2020)."""
    return (rewards.sum(dim=1, keepdim=True) - rewards) / (rewards.shape[1] - 1)


def create_greedy_baseline(model: AutoregressiveModel[Any], reward: RewardFunction) -> BaselineFunction:
    """b is the reward of the model's greedy caption (Rennie et al., 2017)."""

    def compute_baseline(rewards: Tensor, batch: Batch) -> Tensor:
        image_indices = range(len(batch.features))
        prefixes = [RolloutPrefix(index) for index in image_indices]
        captions = sample_rollouts(model, batch.features, prefixes, greedy=True)
        return reward(captions, image_indices, batch)[:, None]

    return compute_baseline


class MovingAverageBaseline(nn.Module):
    """b is the exponential moving average of earlier batches' rewards:  b <- 0.9 b + 0.1 mean(r)."""

    def __init__(self) -> None:
        super().__init__()
        self.total = nn.Buffer(torch.zeros(()))
        self.weight = nn.Buffer(torch.zeros(()))  # Bias correction for the initial zero, as in Adam.

    def forward(self, rewards: Tensor, batch: Batch) -> Tensor:
        previous_average = self.total / self.weight.clamp(min=1e-9)
        self.total.lerp_(rewards.detach().mean().to(self.total), 0.1)
        self.weight.lerp_(torch.ones_like(self.weight), 0.1)
        return previous_average.to(rewards)
