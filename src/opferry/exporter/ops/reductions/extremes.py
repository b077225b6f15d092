"""Maxima, minima and their positions, which keep a NaN as PyTorch does.

ONNX Runtime's ``ReduceMax`` and ``ArgMax`` skip a NaN or not, depending on where it stands.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from opferry.exporter.ops.order.axes import comparable, flattened, is_floating, may_hold_nan
from opferry.exporter.registry import aten, translation
from opferry.graph.builder import FLOAT, INT64, Traced, constant, guarded, op


def extreme(
    reduce: Callable[..., Traced], x: Traced, dim: Sequence[int] = (), keepdim: bool = False
) -> Any:
    if not is_floating(x):
        return NotImplemented
    if not x.rank:
        return x
    axes, keep = [axis % x.rank for axis in dim or range(x.rank)], int(keepdim)

    def plain() -> Traced:
        return reduce(x, axes, keepdims=keep)

    def careful() -> Traced:
        has_nan = op.IsNaN(op.ReduceSum(abs(comparable(x)), axes))
        taint = op.Where(has_nan, constant(math.nan, x.dtype), 1)
        # Some runtimes reduce a row of NaN to an infinity, which the power turns back. A product
        # after the reduction would do alone, but quant_pre_process fails on that.
        exponent = taint if keep else op.Squeeze(taint, axes)
        return op.Pow(reduce(x * taint, axes, keepdims=keep), exponent)

    return guarded(may_hold_nan(x), careful, plain)


def _place(find: Callable[..., Traced], x: Traced, dim: int | None, keepdim: bool) -> Traced:
    """That of the first NaN, or else of the first extreme."""
    if not x.rank:
        return constant(0, INT64)
    axis, keys = (0, flattened(x)) if dim is None else (dim % x.rank, x)
    keep = int(keepdim and dim is not None)

    def plain() -> Traced:
        return find(comparable(keys), axis=axis, keepdims=keep)

    def careful() -> Traced:
        flags = op.IsNaN(comparable(keys)).to(FLOAT)
        has_nan = op.ReduceSum(flags, [axis], keepdims=keep).to(ir.DataType.BOOL)
        return op.Where(has_nan, op.ArgMax(flags, axis=axis, keepdims=keep), plain())

    place = guarded(may_hold_nan(x), careful, plain) if is_floating(x) else plain()
    return op.Reshape(place, [1] * x.rank) if keepdim and dim is None else place


def _extreme_and_place(
    reduce: Callable[..., Traced], find: Callable[..., Traced], x: Traced, dim: int, keepdim: bool
) -> Any:
    if not is_floating(x):
        return NotImplemented
    return extreme(reduce, x, [dim], keepdim), _place(find, x, dim, keepdim)


for _along, _whole, _arg, _reduce, _find in (
    (aten.amax, aten.max, aten.argmax, op.ReduceMax, op.ArgMax),
    (aten.amin, aten.min, aten.argmin, op.ReduceMin, op.ArgMin),
):
    translation(_along.default, _whole.default)(functools.partial(extreme, _reduce))
    translation(_whole.dim)(functools.partial(_extreme_and_place, _reduce, _find))
    translation(_arg.default)(functools.partial(_place, _find))
