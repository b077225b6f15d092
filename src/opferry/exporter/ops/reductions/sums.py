"""Sums of integers, of exponentials and of truth values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opferry.exporter.ops.elementwise.formulas import floating_type
from opferry.exporter.registry import decomposition, translation
from opferry.graph.builder import Traced, op, widened

aten = torch.ops.aten


@decomposition(aten.sum.dim_IntList)
def sum_of_longs(x: Tensor, dim: Any, keepdim: bool, *, dtype: torch.dtype | None) -> Any:
    """ONNX Runtime adds int64 as float64. That is exact for two million halves of an int64."""
    if x.dtype != torch.int64 or dtype not in (None, torch.int64):
        return NotImplemented
    high = x.div(2**32, rounding_mode="trunc")
    upper, lower = (half.double().sum(dim, keepdim).long() for half in (high, x - high * 2**32))
    return upper * 2**32 + lower


@decomposition(aten.sum.default)
def sum_of_all_longs(x: Tensor, *, dtype: torch.dtype | None) -> Any:
    return sum_of_longs(x, None, False, dtype=dtype)


@translation(aten.logsumexp.default)
def logsumexp(x: Traced, dim: Sequence[int], keepdim: bool) -> Traced:
    # ONNX Runtime's ReduceLogSumExp shifts by zero once it has met -inf, and underflows.
    dtype = floating_type(x)
    if not x.rank:
        return x.to(dtype)
    wide, axes = widened(x.to(dtype)), [axis % x.rank for axis in dim or range(x.rank)]
    peak = op.ReduceMax(wide, axes)
    shift = op.Where(op.IsInf(peak), 0, peak)
    total = op.Log(op.ReduceSum(op.Exp(wide - shift), axes)) + shift
    return (total if keepdim else op.Squeeze(total, axes)).to(dtype)


@decomposition(aten.any.default, aten.any.dim, aten.any.dims)
def any_true(x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    """Stock finds a true element in an empty tensor."""
    if all(isinstance(size, int) and size for size in x.shape) or dim == []:
        return NotImplemented
    axes = [axis % x.dim() for axis in ([dim] if isinstance(dim, int) else dim or range(x.dim()))]
    found = x.bool().sum(axes, keepdim) > 0
    return found.to(torch.uint8) if x.dtype == torch.uint8 else found
