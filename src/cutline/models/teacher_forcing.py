"""Teacher forcing: run any decoder with the tokens of known captions as its inputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from cutline.decoding.decoder import PAD_TOKEN_ID, DecoderOutput, StateT
from cutline.models.caption_model import AutoregressiveModel

# The batch shrinks in multiples of this as captions end: on a CPU, each new batch size compiles new kernels.
_ROW_MULTIPLE = 8


@dataclass(frozen=True)
class TeacherForcingOutput:
    """One row for each token of each caption, without padding. The order of the rows is unspecified."""

    logits: Tensor
    """(tokens, vocab_size)"""
    targets: Tensor
    """(tokens,): the token id that each row predicts."""
    caption_indices: Tensor
    """(tokens,): the index of each token's caption."""
    positions: Tensor
    """(tokens,): the position of each token in its caption."""
    caption_count: int
    extras: dict[str, Tensor]
    """`DecoderOutput.extras`, each with shape (tokens, ...)."""

    def compute_logprobs(self) -> Tensor:
        """Return the log-probability of each target, with shape (tokens,)."""
        return -torch.nn.functional.cross_entropy(self.logits.float(), self.targets, reduction="none")

    def select_tokens(self, mask: Tensor) -> "TeacherForcingOutput":
        """Return the rows where `mask` (tokens,) is True."""
        rows = mask.nonzero()[:, 0]
        return TeacherForcingOutput(
            logits=self.logits.index_select(0, rows),
            targets=self.targets[rows],
            caption_indices=self.caption_indices[rows],
            positions=self.positions[rows],
            caption_count=self.caption_count,
            extras={name: tensor[rows] for name, tensor in self.extras.items()},
        )

    def sum_by_caption(self, values: Tensor) -> Tensor:
        """Sum `values` (tokens, ...) over each caption's tokens, giving (caption_count, ...)."""
        sums = values.new_zeros(self.caption_count, *values.shape[1:])
        return sums.index_add(0, self.caption_indices, values)


def run_teacher_forcing(
    model: AutoregressiveModel[Any],
    features: Tensor,
    caption_token_ids: Sequence[Sequence[int]],
    image_indices: Sequence[int],
    scheduled_sampling_probability: float = 0.0,
    style: str = "",
) -> TeacherForcingOutput:
    """Return the logits for each token of each caption, given the tokens before it.

    Args:
        model: The decoder.
        features: Image features, with one row per image.
        caption_token_ids: The target tokens of each caption.
        image_indices: Each caption's row of `features`.
        scheduled_sampling_probability: The probability that an input token is sampled from the model's
            previous prediction instead of taken from the caption (Bengio et al., 2015).
        style: The style to condition on, or "" for none.
    """
    state = model.init_state(features, replace(model.get_default_options(), style=style))
    return run_teacher_forcing_from_state(
        model, state, caption_token_ids, image_indices, scheduled_sampling_probability
    )


def run_teacher_forcing_from_state(
    model: AutoregressiveModel[StateT],
    state: StateT,
    caption_token_ids: Sequence[Sequence[int]],
    image_indices: Sequence[int],
    scheduled_sampling_probability: float = 0.0,
) -> TeacherForcingOutput:
    """Like `run_teacher_forcing`, from an initial `state` that has one row per image."""
    # With the longest caption first, the captions that have not ended are always the first rows.
    order = sorted(range(len(caption_token_ids)), key=lambda index: -len(caption_token_ids[index]))
    sorted_captions = [caption_token_ids[index] for index in order]
    max_length = len(sorted_captions[0])
    targets = torch.tensor(  # (batch, sequence)
        [list(caption) + [PAD_TOKEN_ID] * (max_length - len(caption)) for caption in sorted_captions]
    )
    token_mask = targets != PAD_TOKEN_ID
    input_ids = targets.roll(1, dims=1)
    input_ids[:, 0] = model.decoder_start_token_id
    input_ids = input_ids.where(token_mask, PAD_TOKEN_ID)
    flat_indices = torch.arange(targets.numel()).view_as(targets)

    state = state.select_rows(torch.tensor([image_indices[index] for index in order]))
    is_single_pass = model.supports_multi_token_steps and not scheduled_sampling_probability
    step_length = max_length if is_single_pass else 1
    row_count = len(order)
    outputs: list[DecoderOutput[Any]] = []
    step_indices = []
    for position in range(0, max_length, step_length):
        active_count = int(token_mask[:, position].sum())
        padded_count = math.ceil(active_count / _ROW_MULTIPLE) * _ROW_MULTIPLE
        if padded_count < row_count:
            row_count = padded_count
            state = state.select_rows(torch.arange(row_count))
        columns = slice(position, position + step_length)
        token_ids = input_ids[:row_count, columns]
        if scheduled_sampling_probability and position:
            token_ids = _apply_scheduled_sampling(
                model, outputs[-1].hidden[:row_count, -1], token_ids, scheduled_sampling_probability
            )
        outputs.append(model.decode_step(token_ids, state))
        step_indices.append(flat_indices[:row_count, columns].flatten())
        state = outputs[-1].state

    # Concatenate the steps and drop the padding. `target_indices` index into `targets.flatten()`.
    device = outputs[0].hidden.device
    decoded_indices = torch.cat(step_indices)
    unpadded_rows = token_mask.flatten()[decoded_indices].nonzero()[:, 0]
    target_indices = decoded_indices[unpadded_rows]

    def gather_tokens(step_tensors: list[Tensor]) -> Tensor:
        concatenated = torch.cat([tensor.flatten(0, 1) for tensor in step_tensors])
        return concatenated.index_select(0, unpadded_rows.to(device))

    return TeacherForcingOutput(
        logits=model.compute_logits(gather_tokens([output.hidden for output in outputs])),
        targets=targets.flatten()[target_indices].to(device),
        caption_indices=torch.tensor(order)[target_indices // max_length].to(device),
        positions=(target_indices % max_length).to(device),
        caption_count=len(caption_token_ids),
        extras={
            name: gather_tokens([output.extras[name] for output in outputs]) for name in outputs[0].extras
        },
    )


@torch.no_grad()
def _apply_scheduled_sampling(
    model: AutoregressiveModel[Any], hidden: Tensor, token_ids: Tensor, probability: float
) -> Tensor:
    """Return `token_ids` (batch, 1), each replaced with `probability` by a token sampled from `hidden`."""
    replace_mask = torch.rand(len(token_ids)) < probability
    samples = sample_categorical(model.compute_logits(hidden[replace_mask]).float().softmax(-1))
    return token_ids.index_put((replace_mask,), samples[:, None].cpu())


def sample_categorical(probabilities: Tensor) -> Tensor:
    """Return one sampled index for each row of `probabilities` (batch, classes).

    It uses one random number per row. Unlike `torch.multinomial`, it does not raise on NaN.
    """
    cumulative = probabilities.float().cumsum(dim=1)
    thresholds = torch.rand_like(cumulative[:, :1]) * cumulative[:, -1:]
    indices = torch.searchsorted(cumulative, thresholds, right=True)
    return indices[:, 0].clamp(max=cumulative.shape[1] - 1)
