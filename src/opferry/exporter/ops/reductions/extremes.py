"""Maxima, minima and their positions, which keep a NaN as PyTorch does.

ONNX Runtime's ``ReduceMax`` and ``ArgMax`` skip a NaN or not, depending on where it stands.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch

from opferry.exporter.ops.order.axes import comparable, flattened, is_floating
from opferry.exporter.registry import translation
from opferry.graph.builder import INT64, Traced, constant, op

aten = torch.ops.aten


def _nan_flags(x: Traced) -> Traced:
    return op.IsNaN(comparable(x)).to(ir.DataType.UINT8)


def _extreme(reduce: Any, x: Traced, dim: Sequence[int] = (), keepdim: bool = False) -> Any:
    if not is_floating(x):
        return NotImplemented
    if not x.rank:
        return x
    axes = [axis % x.rank for axis in dim or range(x.rank)]
    has_nan = op.ReduceMax(_nan_flags(x), axes, keepdims=int(keepdim)).to(ir.DataType.BOOL)
    # A difference, because ONNX Runtime's Where turns -0.0 into 0.0.
    taint = op.Where(has_nan, constant(math.nan, x.dtype), 0)
    return reduce(x, axes, keepdims=int(keepdim)) - taint


def _place(find: Any, x: Traced, dim: int | None, keepdim: bool) -> Traced:
    """That of the first NaN, or else of the first extreme."""
    if not x.rank:
        return constant(0, INT64)
    axis, keys = (0, flattened(x)) if dim is None else (dim % x.rank, x)
    keep = int(keepdim and dim is not None)
    place = find(comparable(keys), axis=axis, keepdims=keep)
    if is_floating(x):
        flags = _nan_flags(keys)
        has_nan = op.ReduceMax(flags, [axis], keepdims=keep).to(ir.DataType.BOOL)
        place = op.Where(has_nan, op.ArgMax(flags, axis=axis, keepdims=keep), place)
    return op.Reshape(place, [1] * x.rank) if keepdim and dim is None else place


def _extreme_and_place(reduce: Any, find: Any, x: Traced, dim: int, keepdim: bool) -> Any:
    if not is_floating(x):
        return NotImplemented
    return _extreme(reduce, x, [dim], keepdim), _place(find, x, dim, keepdim)


for _along, _whole, _arg, _reduce, _find in (
    (aten.amax, aten.max, aten.argmax, op.ReduceMax, op.ArgMax),
    (aten.amin, aten.min, aten.argmin, op.ReduceMin, op.ArgMin),
):
    translation(_along.default, _whole.default)(functools.partial(_extreme, _reduce))
    translation(_whole.dim)(functools.partial(_extreme_and_place, _reduce, _find))
    translation(_arg.default)(functools.partial(_place, _find))
