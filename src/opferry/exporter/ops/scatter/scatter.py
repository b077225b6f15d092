"""``gather``, ``scatter`` and their reductions, and the index operators that come down to them.

The stock translations take no mean, start an extreme from the largest finite number, and need an
index of the source's shape. What ONNX Runtime itself gets wrong is mended in ``passes``.
"""

import functools
import math
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import SymInt, Tensor

from opferry.exporter.ops.scatter.extreme import broadcast_index
from opferry.exporter.passes.scatters import from_zero
from opferry.exporter.registry import aten, capture_patch, decomposition, translation
from opferry.graph.builder import FLOAT, INT64, Traced, constant, dims, floor_divided, op

_REDUCTIONS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}
_OLD_NAMES = {"add": "sum", "multiply": "prod"}


def _at_least_1d(x: Traced) -> Traced:
    return x if dims(x) else op.Reshape(x, [1])


def _filled(like: Traced, value: float | Traced, dtype: ir.DataType) -> Traced:
    if isinstance(value, ir.Value):
        return op.Expand(op.Cast(value, to=dtype), op.Shape(like))
    fill = ir.tensor(np.array([value]).astype(dtype.numpy()))
    return op.ConstantOfShape(op.Shape(like), value=fill)


def neutral(reduce: str, dtype: ir.DataType) -> Any:
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    if dtype == ir.DataType.BOOL:
        return reduce == "amin"
    if dtype.is_floating_point():
        return -math.inf if reduce == "amax" else math.inf
    return dtype.min if reduce == "amax" else dtype.max


def _updates(index: Traced, src: Traced) -> Traced:
    """The corner of ``src`` that the index covers."""
    if dims(index) == dims(src) or not dims(src):
        return _at_least_1d(src)
    return op.Slice(src, [0] * len(dims(src)), op.Shape(_at_least_1d(index)))


def _scatter(
    x: Traced, dim: int, index: Traced, src: Any, reduce: str | None, include_self: bool = True
) -> Traced:
    if 0 in dims(index):  # An empty index may have any rank.
        return x
    result, src = _at_least_1d(x), _updates(index, src)
    index = _at_least_1d(index)
    if reduce == "mean" and x.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
        result, src = result.to(FLOAT), src.to(FLOAT)
    if reduce and not include_self:
        start = _filled(src, neutral(reduce, src.dtype), src.dtype)
        result = op.ScatterElements(result, index, start, axis=dim)
    reduction = _REDUCTIONS[reduce] if reduce else "none"
    result = op.ScatterElements(result, index, src, axis=dim, reduction=reduction)
    if reduce:
        from_zero(result)
    if reduce == "mean":
        count = _filled(result, int(include_self), INT64)
        ones = _filled(index, 1, INT64)
        count = op.ScatterElements(count, index, ones, axis=dim, reduction="add")
        divide = op.Div if result.dtype.is_floating_point() else floor_divided
        result = divide(result, op.Max(count, 1).to(result.dtype)).to(x.dtype)
    return result if dims(x) else op.Squeeze(result)


@translation(aten.scatter.src, aten.scatter.reduce)
def scatter(x: Traced, dim: int, index: Traced, src: Traced, *, reduce: str = "") -> Traced:
    return _scatter(x, dim, index, src, _OLD_NAMES.get(reduce))


@translation(aten.scatter.value, aten.scatter.value_reduce)
def scatter_number(x: Traced, dim: int, index: Traced, value: float | Traced, **how: str) -> Traced:
    src = _filled(index, value, x.dtype)
    src.shape = index.shape
    return scatter(x, dim, index, src, **how)


translation(aten.scatter_add.default)(functools.partial(_scatter, reduce="sum"))


@translation(aten.scatter_reduce.two)
def scatter_reduce(x: Traced, dim: int, index: Traced, src: Traced, reduce: str, **kw: bool) -> Any:
    return _scatter(x, dim, index, src, {"max": "amax", "min": "amin"}.get(reduce, reduce), **kw)


@translation(aten.gather.default)
def gather(x: Traced, dim: int, index: Traced, *, sparse_grad: bool) -> Any:
    if 0 in dims(index):  # An empty index may have any rank.
        return op.Expand(constant(0, x.dtype), op.Shape(index))
    return NotImplemented


def _along(x: Tensor, dim: int, index: Tensor, source: Tensor) -> tuple[int, Tensor, Tensor]:
    """The arguments of the scatter that writes slices of ``source`` to ``x``."""
    dim %= max(x.dim(), 1)
    source = source if source.dim() else source[None]
    index = index if index.dim() else index[None]
    return dim, broadcast_index(index.long(), source, dim), source


@decomposition(aten.index_add.default)
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: complex) -> Tensor:
    if not isinstance(alpha, int | float) or alpha != 1:
        source = (source * alpha).to(x.dtype)
    return x.scatter_add(*_along(x, dim, index, source))


@decomposition(aten.index_reduce.default)
def index_reduce(x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, **how: Any) -> Any:
    return x.scatter_reduce(*_along(x, dim, index, src), reduce, **how)


@decomposition(aten.put.default)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    flat, index = x.flatten(), index.flatten()
    index = torch.where(index < 0, index + flat.shape[0], index)
    write = flat.scatter_add if accumulate else flat.scatter
    return write(0, index, source.flatten()).view(x.shape)


@decomposition(aten.take.default)
def take(x: Tensor, index: Tensor) -> Tensor:
    # ONNX counts a negative index from the end, as take does.
    return x.flatten().index_select(0, index.flatten()).view(index.shape)


@capture_patch(torch.nn.functional.one_hot)
def _one_hot(input: Tensor, num_classes: int | SymInt = -1) -> Any:
    if not isinstance(num_classes, SymInt):
        return NotImplemented
    return (input[..., None] == aten.arange(num_classes, device=input.device)).long()
