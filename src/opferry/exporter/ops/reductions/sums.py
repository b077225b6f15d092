"""Sums of integers, of exponentials and of truth values."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from opferry.exporter.ops.elementwise.formulas import floating_type
from opferry.exporter.registry import aten, decomposition, translation
from opferry.graph.builder import FLOAT, INT64, Traced, guarded, op, widened
from opferry.graph.editing import copied_from

_HALF = 2**31 - 1  # Some runtimes hold an int64 in 32 bits.


@translation(aten.sum.dim_IntList, aten.sum.default)
def sum_of_longs(
    x: Traced, dim: Sequence[int] | None = None, keepdim: bool = False, *, dtype: int | None
) -> Any:
    """ONNX Runtime adds int64 as float64. That is exact for two million halves of an int64."""
    if x.dtype != INT64 or dtype not in (None, -1, INT64) or not x.rank or _was_narrower(x):
        return NotImplemented
    axes = [axis % x.rank for axis in dim or range(x.rank)]

    def plain(terms: Traced = x) -> Traced:
        return op.ReduceSum(terms, axes, keepdims=int(keepdim))

    def careful() -> Traced:
        high = x / _HALF
        return plain(high) * _HALF + plain(x - high * _HALF)

    is_large = op.ReduceSum(op.Reshape(abs(x.to(FLOAT)), [-1]), [0]) > 2.0**48
    return guarded(is_large, careful, plain)


def _was_narrower(x: ir.Value) -> bool:
    """Whether it holds truth values or small integers, as a mask does that is counted."""
    x = copied_from(x, "Cast")
    return x.dtype is not None and x.dtype.bitwidth <= 16


@translation(aten.logsumexp.default)
def logsumexp(x: Traced, dim: Sequence[int], keepdim: bool) -> Traced:
    # ONNX Runtime's ReduceLogSumExp shifts by zero once it has met -inf, and underflows.
    dtype = floating_type(x)
    if not x.rank:
        return x.to(dtype)
    wide, axes = widened(x.to(dtype)), [axis % x.rank for axis in dim or range(x.rank)]
    # ONNX Runtime's tools infer no shape for a ReduceMax, and take a gather's from its indices.
    kept = [1 if axis in axes else x.size(axis) for axis in range(x.rank)]
    peak = op.GatherElements(op.ReduceMax(wide, axes), op.Expand(0, kept), axis=axes[0])
    shift = op.Where(op.IsInf(peak), 0, peak)
    total = op.Log(op.ReduceSum(op.Exp(wide - shift), axes)) + shift
    return (total if keepdim else op.Squeeze(total, axes)).to(dtype)


@decomposition(aten.any.default, aten.any.dim, aten.any.dims)
def any_true(x: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Any:
    """Stock finds a true element in an empty tensor."""
    if all(isinstance(size, int) and size for size in x.shape) or dim == []:
        return NotImplemented
    axes = [axis % x.dim() for axis in ([dim] if isinstance(dim, int) else dim or range(x.dim()))]
    found = x.bool().sum(axes, keepdim) > 0
    return found.to(torch.uint8) if x.dtype == torch.uint8 else found
