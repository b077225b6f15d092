"""Histograms: find each value's bin as PyTorch rounds it, and count in float64.

PyTorch cannot capture ``histogram`` or ``histogramdd`` on a dynamic size, so they are patched.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opferry.exporter.registry import aten, capture_patch, decomposition

Range = Sequence[float] | None
Weight = Tensor | None


def _limits(x: Tensor, given: Range, margin: float) -> tuple[Tensor, Tensor]:
    """The outer edges for a vector. A range of no width grows by ``margin`` on each side."""
    if given is not None:
        low, high = (x.new_full((), end, dtype=torch.float64) for end in given)
    else:
        # Data with a NaN has no range; no data at all has PyTorch's default one.
        wide = x.double()
        low = torch.cat([wide, wide.new_full((1,), math.inf)]).amin(0)
        high = torch.cat([wide, wide.new_full((1,), -math.inf)]).amax(0)
        centre, invalid = 1 - margin, wide.isnan().sum() > 0
        low, high = (
            torch.where(invalid, math.nan, torch.where(low > high, centre, end))
            for end in (low, high)
        )
    growth = (low == high).double() * margin
    return (low - growth).to(x.dtype), (high + growth).to(x.dtype)


def _even_edges(x: Tensor, bins: int, given: Range) -> Tensor:
    """``linspace`` to the last bit, since values often lie exactly on an edge."""
    low, high = _limits(x, given, 0.5)
    step = ((high - low) / bins).double()
    index = torch.arange(bins + 1, dtype=torch.float64, device=x.device)
    from_low = index < (bins + 1) // 2
    end = torch.where(from_low, low.double(), high.double())
    count = torch.where(from_low, index, index - bins)
    if x.dtype != torch.float64:
        return (end + step * count).to(x.dtype)
    # PyTorch rounds end + step * count once: split the step, and keep what the sum drops.
    split = step * (2**27 + 1)
    head = split - (split - step)
    product = head * count
    total = end + product
    added = total - end
    return total + ((end - (total - added)) + (product - added) + (step - head) * count)


def _count(cell: Tensor, inside: Tensor, cells: int, weight: Weight) -> Tensor:
    amount = torch.ones_like(cell) if weight is None else weight.reshape(-1).double()
    totals = amount.new_zeros(cells + 1)  # The last takes all that fall outside.
    spare = cell.new_full((), cells)
    return totals.scatter_add(0, torch.where(inside, cell, spare), amount).narrow(0, 0, cells)


@decomposition(aten._histogramdd_from_bin_tensors.default)
def _counts(points: Tensor, edges: Sequence[Tensor], *, weight: Weight, density: bool) -> Tensor:
    columns = [points[..., k].reshape(-1) for k in range(len(edges))]
    cell = torch.zeros_like(columns[0], dtype=torch.int64)
    inside, shape = torch.ones_like(cell, dtype=torch.bool), []
    for x, edge in zip(columns, edges, strict=True):
        shape.append(edge.shape[0] - 1)
        inside = inside & (x >= edge[0]) & (x <= edge[-1])
        cell = cell * shape[-1] + torch.searchsorted(edge[:-1], x.contiguous(), right=True) - 1
    counts = _count(cell, inside, math.prod(shape), weight).double().reshape(shape)
    if density:
        widths = [edge[1:] - edge[:-1] for edge in edges]
        volume = functools.reduce(lambda a, b: a.unsqueeze(-1) * b, widths)
        counts = counts / counts.sum() / volume
    return counts.to(columns[0].dtype)


def _unless_unbounded(counts: Tensor, width: Tensor) -> Tensor:
    """PyTorch raises where the data's own range is not finite. A graph cannot, and gives NaN."""
    return torch.where(width < math.inf, counts, math.nan)


@decomposition(aten.histc.default)
def histc(x: Tensor, bins: int, min: float, max: float) -> Tensor:
    x = x.reshape(-1)
    low, high = _limits(x, None if min == max else (min, max), 1)
    # The order of these steps decides the bin of a value on an edge. Rounding may leave no width.
    position = torch.where(high > low, (x - low) * bins / (high - low), bins // 2)
    cell = position.long().clamp(0, bins - 1)
    counts = _count(cell, (x >= low) & (x <= high), bins, None).to(x.dtype)
    return _unless_unbounded(counts, high - low)


@decomposition(aten._histogramdd_bin_edges.default)
def _bin_edges(points: Tensor, bins: Sequence[int], *, range: Range, **_: object) -> list[Tensor]:
    return [
        _even_edges(points[..., k].reshape(-1), count, range and range[2 * k : 2 * k + 2])
        for k, count in enumerate(bins)
    ]


@capture_patch(torch.histogramdd)
def histogramdd(
    input: Tensor, bins: Any, range: Range = None, weight: Weight = None, density: bool = False
) -> Any:
    bins = [bins] * input.shape[-1] if isinstance(bins, int) else list(bins)
    even = not isinstance(bins[0], Tensor)
    if len(bins) != input.shape[-1] or not input.is_floating_point() or (even and min(bins) < 1):
        return NotImplemented  # PyTorch says what is wrong.
    edges = _bin_edges(input, bins, range=range) if even else [edge.clone() for edge in bins]
    counts = _counts(input, edges, weight=weight, density=density)
    for edge in edges if even and range is None else ():
        counts = _unless_unbounded(counts, edge[-1] - edge[0])
    return torch.return_types.histogramdd((counts, tuple(edges)))


@decomposition(aten._histogramdd_from_bin_cts.default)
def _from_counts(points: Tensor, bins: Sequence[int], **options: Any) -> Tensor:
    return histogramdd(points, bins, **options).hist


@capture_patch(torch.histogram, Tensor.histogram)
def histogram(input: Tensor, bins: Any = 100, **options: Any) -> Any:
    result = histogramdd(input.reshape(-1, 1), [bins], **options)
    if result is NotImplemented:
        return result
    return torch.return_types.histogram((result.hist, result.bin_edges[0]))


@decomposition(aten.histogram.bin_ct, aten.histogram.bins_tensor)
def _captured_histogram(x: Tensor, bins: Any, **options: Any) -> tuple[Tensor, ...]:
    return tuple(histogram(x, bins, **options))
