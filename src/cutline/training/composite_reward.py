"""Reward expressions: weighted sums of products of rewards, as in "cider=1,siglip=2" or "domain*pair"."""

import math
import runpy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cutline.decoding.hypothesis import Hypothesis
from cutline.errors import CutlineError
from cutline.training.dataloader import Batch, TrainingData, UserRewardFunction
from cutline.training.policy_gradient import RewardFunction
from cutline.training.rewards import METRICS, MetricReward

RewardTerms = list[tuple[float, list[str]]]
"""Each term's weight, and the names of its factors."""


def parse_reward_terms(
    expression: str, critic_names: Collection[str] = (), allow_metrics: bool = True
) -> RewardTerms:
    """Parse and validate `expression`.

    A factor is one of `critic_names`, a metric, "siglip", or a user's function, whose name has a colon.
    """
    valid_names = [*critic_names, *(METRICS if allow_metrics else ()), "siglip"]
    terms = []
    for weight_text, names in _split_terms(expression):
        try:
            weight = float(weight_text or 1)
        except ValueError:
            weight = math.nan
        if not (0 < weight < math.inf and all(":" in name or name in valid_names for name in names)):
            raise CutlineError(
                f"reward cannot be {expression!r}: use {', '.join(valid_names)} or FILE.py:FUNCTION, "
                f"with weights above 0, as in {valid_names[0]}=1,siglip=0.5"
            )
        terms.append((weight, names))
    return terms


def _split_terms(expression: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each term's weight as text, and its factor names. Built-in names are lowercased."""
    for term in expression.split(","):
        product, _, weight = term.partition("=")
        names = [name.strip() for name in product.split("*")]
        yield weight, [name if ":" in name else name.lower() for name in names]


def get_reward_names(terms: RewardTerms) -> list[str]:
    return list(dict.fromkeys(name for _, names in terms for name in names))


def serialize_reward(reward: Any) -> tuple[str, dict[str, UserRewardFunction]]:
    """Return `reward` as an expression, and the user's functions in that expression by name.

    `reward` is an expression, a function, or a mapping from names and functions to weights.
    """
    callables: dict[str, UserRewardFunction] = {}

    def serialize_term(term: Any) -> str:
        if not callable(term):
            return str(term)
        name = f"function {len(callables) + 1}:{getattr(term, '__name__', '')}"
        callables[name] = term
        return name

    if isinstance(reward, Mapping) and reward:
        expression = ",".join(f"{serialize_term(term)}={weight}" for term, weight in reward.items())
    else:
        expression = serialize_term(reward)
    function_names = [name for _, names in _split_terms(expression) for name in names if ":" in name]
    return expression, {name: callables.get(name) or _load_reward_function(name) for name in function_names}


def _load_reward_function(name: str) -> UserRewardFunction:
    """Run the file of `name`, which has the form FILE.py:FUNCTION, and return the function."""
    file, _, function_name = name.rpartition(":")
    if not Path(file).is_file():
        raise CutlineError(f"{file}: no such file, for the reward {name}")
    function: UserRewardFunction | None = runpy.run_path(file).get(function_name)
    if not callable(function):
        raise CutlineError(f"{file}: it defines no function {function_name!r}")
    return function


def create_composite_reward(
    expression: str,
    training_data: TrainingData[Any],
    critic_rewards: Mapping[str, RewardFunction] | None = None,
) -> RewardFunction:
    """Return the reward function of `expression`, for batches of `training_data`."""
    critic_rewards = critic_rewards or {}
    terms = parse_reward_terms(expression, critic_rewards)
    functions = {
        name: critic_rewards.get(name) or _create_named_reward(name, training_data)
        for name in get_reward_names(terms)
    }

    def compute_rewards(captions: Sequence[Hypothesis], image_indices: Sequence[int], batch: Batch) -> Tensor:
        with torch.no_grad():
            factors = {
                name: function(captions, image_indices, batch).float().cpu()
                for name, function in functions.items()
            }
        products = [
            weight * torch.stack([factors[name] for name in names]).prod(dim=0) for weight, names in terms
        ]
        return torch.stack(products).sum(dim=0)

    return compute_rewards


def _create_named_reward(name: str, training_data: TrainingData[Any]) -> RewardFunction:
    if name in METRICS:
        return MetricReward(training_data.examples, name)
    if name == "siglip":
        return _create_deduplicated_reward(partial(_compute_siglip_rewards, training_data))
    return _create_deduplicated_reward(partial(_call_user_reward, name, training_data))


def _create_deduplicated_reward(compute_scores: Callable[[list[str], list[int]], Tensor]) -> RewardFunction:
    """Return a reward that calls `compute_scores(texts, example_indices)` on the distinct pairs only.

    Samples often repeat, and `compute_scores` may be slow.
    """

    def compute_rewards(captions: Sequence[Hypothesis], image_indices: Sequence[int], batch: Batch) -> Tensor:
        pair_indices: dict[tuple[str, int], int] = {}
        inverse_indices = []
        for caption, image_index in zip(captions, image_indices, strict=True):
            pair = caption.text, batch.example_indices[image_index]
            inverse_indices.append(pair_indices.setdefault(pair, len(pair_indices)))
        scores = compute_scores([text for text, _ in pair_indices], [index for _, index in pair_indices])
        return scores[inverse_indices]

    return compute_rewards


def _compute_siglip_rewards(
    training_data: TrainingData[Any], texts: list[str], example_indices: list[int]
) -> Tensor:
    digests = [training_data.examples[index].digest for index in example_indices]
    return training_data.auxiliary_inputs.load_embedding_store("siglip").score_pairs(digests, texts)


def _call_user_reward(
    name: str, training_data: TrainingData[Any], texts: list[str], example_indices: list[int]
) -> Tensor:
    image_names = [training_data.examples[index].name for index in example_indices]
    result = training_data.auxiliary_inputs.reward_functions[name](texts, image_names)
    try:
        rewards = torch.tensor(list(map(float, result)))
    except (TypeError, ValueError):
        rewards = torch.zeros(0)
    if len(rewards) != len(texts) or not rewards.isfinite().all():
        raise CutlineError(
            f"the reward {name} must give a finite number for each caption, not {result!r:.80}"
        )
    return rewards
