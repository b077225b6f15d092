"""Selections whose length follows the data, or is padded to a given one."""

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from opferry.exporter.ops.order.axes import comparable, flattened, run_starts
from opferry.exporter.registry import aten, capture_patch, translation
from opferry.graph.builder import INT64, Traced, constant, op


@translation(aten.masked_select.default)
def masked_select(x: Traced, mask: Traced) -> Traced:
    x = op.Expand(x, op.Shape(mask))
    return op.Compress(flattened(x), flattened(op.Expand(mask, op.Shape(x))), axis=0)


@translation(aten.nonzero_static.default)
def nonzero_static(x: Traced, *, size: int | Traced, fill_value: int) -> Traced:
    padding = op.Expand(constant(fill_value), [size, x.rank])
    if not x.rank:
        return padding
    found = op.Transpose(op.NonZero(x.to(ir.DataType.BOOL)), perm=[1, 0])
    return op.Concat(found, padding, axis=0).slice(0, 0, size)


@translation(aten.unique_consecutive.default)
def unique_consecutive(
    x: Traced, return_inverse: bool, return_counts: bool, dim: int | None
) -> tuple[Traced, Traced, Traced]:
    whole = dim is None or not x.rank
    items, axis = (flattened(x), 0) if dim is None or whole else (x, dim % x.rank)
    starts = run_starts(comparable(items), axis)
    if not whole and x.rank > 1:
        others = [other for other in range(x.rank) if other != axis]
        starts = op.ReduceSum(starts.to(INT64), others, keepdims=0) > 0
    length = items.size(axis)
    first = op.Compress(op.Range(0, length, 1), starts, axis=0)
    counts = op.Concat(first, [length], axis=0).slice(0, 1) - first
    inverse = op.CumSum(starts.to(INT64), 0) - 1
    if whole:
        inverse = op.Reshape(inverse, op.Shape(x), allowzero=1)
    return (
        op.Gather(items, first, axis=axis),
        inverse if return_inverse or not whole else constant([]),
        counts if return_counts or not whole else constant([]),
    )


@capture_patch(torch.unique_consecutive, torch.Tensor.unique_consecutive)
def with_positive_axis(input: torch.Tensor, *flags: Any, dim: Any = None, **named: bool) -> Any:
    """For ``dim=-1``, PyTorch's capture gives the result twice as many axes as it has."""
    if dim is None or not -input.dim() <= dim < 0:
        return NotImplemented
    return torch.unique_consecutive(input, *flags, dim=dim + input.dim(), **named)


@translation(aten.nonzero.default)
def nonzero_of_a_scalar(x: Traced) -> Any:
    return NotImplemented if x.rank else op.Transpose(op.NonZero(flattened(x)).slice(0, 0, 0))


@capture_patch(torch.combinations)
def _combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Any:
    if input.dim() != 1 or r < 1:
        return NotImplemented
    numbers = torch.arange(input.shape[0], device=input.device)
    may_follow = numbers[:, None] <= numbers if with_replacement else numbers[:, None] < numbers
    chosen = torch.ones_like(numbers, dtype=torch.bool)
    for _ in range(r - 1):
        chosen = chosen[..., None] & may_follow
    return input[chosen.nonzero()]
