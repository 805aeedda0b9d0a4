"""Batched sampling of caption completions for reinforcement learning, without decoding constraints."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutline.decoding.decoder import PAD_TOKEN_ID
from cutline.decoding.hypothesis import Hypothesis, HypothesisStatus
from cutline.models.caption_model import AutoregressiveModel
from cutline.models.teacher_forcing import sample_categorical

_TOKENS_PER_WORD = 1.25


class RolloutPrefix(NamedTuple):
    image_index: int
    """The row of `features` to condition on."""
    token_ids: tuple[int, ...] = ()
    length: int = 0
    """How many of `token_ids` are forced. Prefixes of one caption share the decoder steps over them."""


@torch.inference_mode()
def sample_rollouts(
    model: AutoregressiveModel[Any], features: Tensor, prefixes: Sequence[RolloutPrefix], greedy: bool = False
) -> list[Hypothesis]:
    """Return one completion per prefix, sampled with torch's global RNG. `logprob` is not computed."""
    options = model.get_default_options()
    prefix_lengths = torch.tensor([prefix.length for prefix in prefixes])
    max_steps = max(int(_TOKENS_PER_WORD * options.max_length), int(prefix_lengths.max())) + 1
    token_ids = torch.tensor(  # (prefixes, 1 + max_steps)
        [
            [model.decoder_start_token_id, *prefix.token_ids[: prefix.length]]
            + [PAD_TOKEN_ID] * (max_steps - prefix.length)
            for prefix in prefixes
        ]
    )
    caption_ids = _assign_caption_ids(prefixes)
    state_rows = torch.tensor([prefix.image_index for prefix in prefixes])  # Each rollout's row of `state`.
    active = torch.arange(len(prefixes))

    state = model.init_state(features, options)
    for position in range(max_steps):
        # Rollouts that are still inside the same forced prefix share one decoder row.
        # Every other rollout gets a unique negative group id.
        group_ids = caption_ids[active].where(prefix_lengths[active] >= position, -1 - active)
        unique_ids, inverse = torch.unique(group_ids, return_inverse=True)
        representatives = torch.empty_like(unique_ids).scatter_(0, inverse, active)
        output = model.decode_step(
            token_ids[representatives, position, None], state.select_rows(state_rows[representatives])
        )
        state = output.state
        state_rows[active] = inverse

        unforced = active[prefix_lengths[active] <= position]
        if len(unforced):
            logits = model.compute_logits(output.hidden[state_rows[unforced], -1]).float()
            logits[:, sorted(model.tokenizer.special_token_ids)] = -torch.inf
            next_token_ids = logits.argmax(dim=1) if greedy else sample_categorical(logits.softmax(dim=1))
            token_ids[unforced, position + 1] = next_token_ids.cpu()
        active = active[token_ids[active, position + 1] != model.tokenizer.eos_token_id]
        if not len(active):
            break
    return [_to_hypothesis(model, padded_ids) for padded_ids in token_ids[:, 1:].tolist()]


def _assign_caption_ids(prefixes: Sequence[RolloutPrefix]) -> Tensor:
    """Return an id per prefix, which is equal for prefixes with the same image and `token_ids`."""
    ids: dict[tuple[int, tuple[int, ...]], int] = {}
    return torch.tensor(
        [ids.setdefault((prefix.image_index, prefix.token_ids), len(ids)) for prefix in prefixes]
    )


def _to_hypothesis(model: AutoregressiveModel[Any], padded_ids: list[int]) -> Hypothesis:
    token_ids = [token_id for token_id in padded_ids if token_id != PAD_TOKEN_ID]
    is_finished = token_ids[-1] == model.tokenizer.eos_token_id
    text = model.tokenizer.decode(token_ids[:-1] if is_finished else token_ids)
    status = HypothesisStatus.FINISHED if is_finished else HypothesisStatus.TRUNCATED
    return Hypothesis(0, tuple(token_ids), text, status=status)
