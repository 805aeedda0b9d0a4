"""Building blocks for decoder states. A row is one sequence of the batch: a caption, a beam or a sample."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class BatchedState:
    """A state whose fields are batch-first tensors, objects with `select_rows`, or tuples of those."""

    def select_rows(self, rows: Tensor) -> Self:
        """Return the state indexed by `rows` along the batch dimension, as when beams are reordered."""
        selected = {field.name: _select_rows(getattr(self, field.name), rows) for field in fields(self)}
        return replace(self, **selected)


def _select_rows(value: Any, rows: Tensor) -> Any:
    if isinstance(value, Tensor):
        return value.index_select(0, rows.to(value.device))
    if isinstance(value, tuple):
        return tuple(_select_rows(item, rows) for item in value)
    return value.select_rows(rows)


@dataclass(frozen=True)
class RowGrouping:
    """Assigns each row to a group.

    Rows are grouped by image to share one copy of its features, and tokens by caption for self-attention.
    """

    group_indices: Tensor
    """(batch,)"""
    group_count: int

    @classmethod
    def create_identity(cls, features: Tensor) -> "RowGrouping":
        """Return the grouping that has one group and one row for each image of `features`."""
        return cls(torch.arange(len(features), device=features.device), len(features))

    def select_rows(self, rows: Tensor) -> "RowGrouping":
        return RowGrouping(self.group_indices[rows], self.group_count)

    def group_rows(self, rows: Tensor) -> Tensor:
        """Return `rows` (batch, hidden) grouped as (groups, max_rows_per_group, hidden), zero-padded."""
        flat_indices, max_rows_per_group = self._layout
        grouped = rows.new_zeros(self.group_count * max_rows_per_group, rows.shape[1])
        return grouped.index_copy(0, flat_indices, rows).view(self.group_count, max_rows_per_group, -1)

    def ungroup_rows(self, grouped: Tensor) -> Tensor:
        """Return (batch, hidden): the inverse of `group_rows`."""
        flat_indices, _ = self._layout
        return grouped.flatten(0, 1).index_select(0, flat_indices)

    @cached_property
    def _layout(self) -> tuple[Tensor, int]:
        """Each row's index in the flattened grouped tensor, and `max_rows_per_group`."""
        row_counts = self.group_indices.bincount(minlength=self.group_count)
        group_starts = row_counts.cumsum(0) - row_counts
        sorted_positions = self.group_indices.argsort(stable=True).argsort()
        indices_in_group = sorted_positions - group_starts[self.group_indices]
        max_rows_per_group = int(row_counts.max())
        return self.group_indices * max_rows_per_group + indices_in_group, max_rows_per_group
