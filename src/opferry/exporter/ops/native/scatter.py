"""Scatters. ``opferry.ort.native`` then folds the index's ``Expand`` and the row gather in."""

from typing import Any

import torch
from torch import Tensor

from opferry.exporter.ops.native.node import native
from opferry.exporter.ops.scatter import extreme  # noqa: F401  (It defines opferry::scatter_extreme.)
from opferry.exporter.passes.scatters import from_zero
from opferry.exporter.registry import aten, decomposition, primitive, translation
from opferry.graph.builder import DOUBLE, FLOAT, INT32, INT64, Traced, constant, op

_TYPES = (FLOAT, DOUBLE, INT32, INT64)
_REDUCTIONS = {"sum": "sum", "mean": "mean", "amin": "min", "amax": "max"}


@translation(torch.ops.opferry.scatter_extreme, native=True)
def scatter_extreme(
    src: Any, index: Any, dim: int, size: Any, largest: bool, out: Traced | None
) -> tuple[Traced, Traced]:
    dtype, rank = src.dtype, src.rank
    nearest = FLOAT if dtype.is_floating_point() else INT32
    wide = dtype if dtype in _TYPES else nearest
    if index.shape != src.shape:
        leading = dim if index.rank == 1 else 0
        axes = [*range(leading), *range(leading + index.rank, rank)]
        index = op.Expand(op.Unsqueeze(index, axes) if axes else index, op.Shape(src))
    if out is None:
        shape = constant([size if axis == dim else src.size(axis) for axis in range(rank)])
        data = op.Expand(constant(0, wide), shape)
        start = constant(dtype.min if largest else dtype.max, wide)
    else:
        data, start = out.to(wide), None
    inputs = [data, index, src.to(wide), None, None, None, start]
    reduction = "max" if largest else "min"
    values, arg = native("ScatterWithArg", inputs, [wide, INT64], axis=dim, reduction=reduction)
    return from_zero(values).to(dtype), arg


@primitive(
    "(Tensor data, int dim, Tensor index, Tensor src, str reduction, Tensor? start) -> Tensor",
    lambda data, *_: data.new_empty(data.shape),
)
def _native_scatter(
    data: Traced, dim: int, index: Traced, src: Traced, reduction: str, start: Traced | None
) -> Traced:
    inputs = [data, index, src, None, None, None, start]
    (result,) = native("Scatter", inputs, [data.dtype], axis=dim, reduction=reduction, crop=1)
    return from_zero(result)


@decomposition(aten.scatter_reduce.two, native=True)
def scatter_reduce(
    data: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool
) -> Any:
    supported = data.dtype in (torch.float32, torch.float64, torch.int32, torch.int64)
    if not (supported and reduce in _REDUCTIONS and data.dim() == index.dim() == src.dim() > 0):
        return NotImplemented
    lowest, highest = -torch.inf, torch.inf
    if not data.is_floating_point():
        lowest, highest = torch.iinfo(data.dtype).min, torch.iinfo(data.dtype).max
    neutral = {"amax": lowest, "amin": highest}.get(reduce, 0)
    start = None if include_self else data.new_full((), neutral)
    return _native_scatter(data, dim, index.long(), src, _REDUCTIONS[reduce], start)
