"""``cdist`` and ``pdist``, in float64 and in memory near the size of the result."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opferry.exporter.ops.linalg.lu import broadcast_batch
from opferry.exporter.ops.linalg.stacks import transposed
from opferry.exporter.registry import aten, dynamic_patch, translation
from opferry.graph.builder import DOUBLE, Traced, constant, loop, op

_BLOCK = 2**18  # Differences held at one time, unless there are more pairs than this.


def _norms(differences: Callable[..., Traced], pairs: Traced, width: Traced, p: float) -> Traced:
    """Norms in the shape ``pairs``; ``differences(start, stop)`` gives a block of coordinates."""
    count = op.ReduceProd(pairs, keepdims=0)
    step = op.Max(_BLOCK / op.Max(count, 1), 1)
    # No step for no pairs: before 1.32, ONNX Runtime fails to broadcast some empty tensors.
    steps = (width + step - 1) / step * op.Min(count, 1)

    def add_block(block: Traced, total: Traced) -> Traced:
        gaps = abs(differences(block * step, block * step + step))
        if p == math.inf:
            gaps = op.Where(op.IsNaN(gaps), 0, gaps)  # As in PyTorch's cdist.
            return op.Max(total, op.ReduceMax(gaps, [-1], keepdims=0))
        if p == 0:
            gaps = op.Where(gaps > 0, 1, gaps)
        elif p != 1:
            gaps = gaps * gaps if p == 2 else op.Pow(gaps, constant(p, DOUBLE))
        return total + op.ReduceSum(gaps, [-1], keepdims=0)

    total = loop(steps, add_block, op.Expand(constant(0, DOUBLE), pairs))
    return total if p in (0, 1, math.inf) else op.Pow(total, constant(1 / p, DOUBLE))


def _euclidean(a: Traced, b: Traced, rank: int, near: float) -> Traced:
    """A matrix product, then plain differences for the pairs that it loses to cancellation."""
    lengths = [op.ReduceSumSquare(each, [-1]) for each in (a, b)]
    scale = lengths[0] + transposed(lengths[1], rank)
    squares = scale - (a + a) @ transposed(b, rank)
    lost = op.NonZero(~(squares > scale * near))  # Pairs with NaN or an infinity too.
    ends = [op.Transpose(op.Gather(lost, [*range(rank - 2), axis])) for axis in (-2, -1)]

    def differences(start: Traced, stop: Traced) -> Traced:
        left = op.GatherND(a.slice(-1, start, stop), ends[0])
        return left - op.GatherND(b.slice(-1, start, stop), ends[1])

    exact = _norms(differences, op.Shape(lost, start=1), a.size(-1), 2)
    return op.ScatterND(op.Sqrt(squares), op.Transpose(lost), exact)


@translation(aten._cdist_forward.default, aten.cdist.default)
def cdist(x1: Traced, x2: Traced, p: float, compute_mode: int | None) -> Traced:
    rank = max(x1.rank, x2.rank)
    a, b = x1.to(DOUBLE), x2.to(DOUBLE)
    if rank > 2:
        a, b = broadcast_batch(a, b), broadcast_batch(b, a)
    if p == 2:
        return _euclidean(a, b, rank, 1e-3 if x1.dtype == DOUBLE else 1e-7).to(x1.dtype)

    def differences(start: Traced, stop: Traced) -> Traced:
        left = op.Unsqueeze(a.slice(-1, start, stop), [-2])
        return left - op.Unsqueeze(b.slice(-1, start, stop), [-3])

    pairs = op.Concat(op.Shape(a, end=-1), [b.size(-2)], axis=0)
    return _norms(differences, pairs, a.size(-1), p).to(x1.dtype)


@translation(aten._pdist_forward.default)
def pdist(x: Traced, p: float) -> Traced:
    numbers = op.Range(0, x.size(0), 1)
    above = op.Transpose(op.NonZero(op.Unsqueeze(numbers, [1]) < numbers))
    distances = cdist(x, x, p, None)
    if p == math.inf:  # Unlike cdist, this keeps a NaN. The 1-norm shows where one is.
        distances = op.Where(op.IsNaN(cdist(x, x, 1, None)), math.nan, distances)
    return op.GatherND(distances, above)


@dynamic_patch(torch.cdist)
def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Any:
    """PyTorch picks its method by the number of points, which would fix that number."""
    return aten._cdist_forward(x1, x2, p, 2)
