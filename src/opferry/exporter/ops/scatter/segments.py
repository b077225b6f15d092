"""Runs of elements as groups for a scatter, and ``segment_reduce``, bags, repeats and bins."""

import math
from typing import Any

import torch
from torch import Tensor

from opferry.exporter.registry import aten, decomposition, translation
from opferry.graph.builder import DOUBLE, FLOAT, INT64, Traced, constant, op

_STARTS = {"sum": 0, "mean": 0, "prod": 1, "max": -math.inf, "min": math.inf}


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


@decomposition(aten.segment_reduce.default)
def segment_reduce(data: Tensor, reduce: str, *, axis: int, initial: Any, **bounds: Any) -> Tensor:
    if (offsets := bounds["offsets"]) is None:
        offsets = torch.nn.functional.pad(bounds["lengths"].long().cumsum(-1), (1, 0))
    reduce, axis = reduce.removeprefix("a"), axis % data.dim()
    numbers = with_trailing_axes(segment_numbers(offsets, data.shape[axis]), data.dim())
    start = _STARTS[reduce] if initial is None else initial
    groups = data.new_full(resized(data, axis, offsets.shape[-1] + 1), start)
    how = {"mean": "sum", "max": "amax", "min": "amin"}.get(reduce, reduce)
    result = inner_groups(groups.scatter_reduce(axis, numbers.expand_as(data), data, how), axis)
    if reduce != "mean":
        return result
    counts = with_trailing_axes(offsets[..., 1:] - offsets[..., :-1], data.dim())
    return result / (counts if initial is None else counts.clamp(min=1)).to(data.dtype)


@decomposition(
    aten.embedding_bag.default,
    aten._embedding_bag.default,
    aten._embedding_bag_forward_only.default,
)
def embedding_bag(table: Tensor, words: Tensor, offsets: Tensor, *options: Any) -> Any:
    """The stock translation is a loop in float32, which fails on an empty batch."""
    _, mode, _, weights, include_last_offset, padding = (*options, None)[:6]
    words = words.flatten()
    bags = segment_numbers(offsets, words.shape[0])
    size = offsets.shape[0] + (1 if include_last_offset else 2)
    # The group before the first bag is dropped, and takes the padding with it.
    groups = bags if padding is None or padding < 0 else torch.where(words == padding, 0, bags)
    rows = table.index_select(0, words)
    if weights is not None:
        rows = rows * weights.flatten()[:, None]
    counts = groups.new_zeros(size).index_add(0, groups, torch.ones_like(groups))
    result, index = rows.new_zeros(size, table.shape[1]), groups[:, None].expand_as(rows)
    winners = counts  # What PyTorch returns in their place when there is no maximum.
    if mode == 2:
        result = result.scatter_reduce(0, index, rows, "amax", include_self=False)
        chosen = torch.where(rows == result.gather(0, index), words.long()[:, None], -1)
        zeros = torch.zeros_like(result, dtype=torch.int64)
        winners = zeros.scatter_reduce(0, index, chosen, "amax")
    else:
        result = result.scatter_add(0, index, rows)
    if mode == 1:
        result = result / counts.clamp(min=1)[:, None].to(table.dtype)
    for_backward = (bags - 1, inner_groups(counts, 0), inner_groups(winners, 0))
    first, second, third = (each.to(offsets.dtype) for each in for_backward)
    return inner_groups(result, 0), first, second, third


@decomposition(aten.embedding_bag.padding_idx)
def padded_embedding_bag(table: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Here a negative padding counts from the end. In the other operators it means none."""
    *others, padding = arguments
    from_start = padding if padding is None or padding >= 0 else padding + table.shape[0]
    return embedding_bag(table, *[*others, from_start])


@translation(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: Traced, *, output_size: object) -> Traced:
    """The stock translation takes no size, and compares each position with each run."""
    ends = op.CumSum(repeats.to(INT64), 0)
    marks = op.Expand(0, op.ReduceMax(op.Concat(ends, [0], axis=0)) + 1)
    marks = op.ScatterElements(marks, ends, op.Expand(1, op.Shape(ends)), reduction="add")
    return op.CumSum(marks, 0).slice(0, 0, -1).to(repeats.dtype)


@translation(aten.bincount.default)
def bincount(x: Traced, weights: Traced | None, minlength: int | Traced) -> Traced:
    bins = x.to(INT64)
    if weights is None:
        weights = op.Expand(1, op.Shape(bins))
    elif weights.dtype != FLOAT:
        weights = weights.to(DOUBLE)
    size = op.ReduceMax(op.Concat(bins + 1, [minlength], axis=0))
    bins = op.Where(bins < 0, size, bins)  # Out of range: an error, as in PyTorch.
    zeros = op.Expand(constant(0, weights.dtype), size)
    return op.ScatterElements(zeros, bins, weights, reduction="add")
