"""Runs of neighbouring elements, given by their offsets, as groups for a scatter."""

import torch
from torch import Tensor


def segment_numbers(offsets: Tensor, length: int) -> Tensor:
    """For each of ``length`` positions, how many offsets of the last axis are not beyond it.

    Segment ``i`` has number ``i + 1``. Positions before the first segment and after the last form
    two more groups, which ``inner_groups`` drops.
    """
    offsets = offsets.long()
    starts = offsets.new_zeros(*offsets.shape[:-1], length + 1)
    return starts.scatter_add(-1, offsets, torch.ones_like(offsets)).cumsum(-1)[..., :-1]


def inner_groups(groups: Tensor, dim: int) -> Tensor:
    # Unlike a slice, a look-up needs no proof that the axis is long enough.
    count = groups.shape[dim] - 2
    count = max(count, 0) if isinstance(count, int) else count  # There may be no offset at all.
    return groups.index_select(dim, torch.arange(count, device=groups.device) + 1)


def with_trailing_axes(x: Tensor, rank: int) -> Tensor:
    return x[(..., *(None,) * (rank - x.dim()))]


def resized(x: Tensor, dim: int, size: int) -> list[int]:
    """The shape of ``x`` with another size on one axis."""
    return [*x.shape[:dim], size, *x.shape[dim + 1 :]]
