"""Scatters.

``opferry.ort.native`` then folds a scatter's ``Expand`` of the index and its row gather in.
"""

from typing import Any

import torch

from opferry.exporter.ops.scatter import extreme  # noqa: F401  (It defines opferry::scatter_extreme.)
from opferry.exporter.ops.scatter.scatter import neutral
from opferry.exporter.passes.scatters import from_zero
from opferry.exporter.registry import aten, natively
from opferry.graph.builder import DOUBLE, FLOAT, INT32, INT64, Traced, constant, native, op

_TYPES = (FLOAT, DOUBLE, INT32, INT64)
_REDUCTIONS = {"sum": "sum", "mean": "mean", "amin": "min", "amax": "max"}


@natively(torch.ops.opferry.scatter_extreme)
def scatter_extreme(
    src: Traced, index: Traced, dim: int, size: int | Traced, largest: bool, out: Traced | None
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


@natively(aten.scatter_reduce.two)
def scatter_reduce(
    data: Traced, dim: int, index: Traced, src: Traced, reduce: str, *, include_self: bool
) -> Any:
    is_supported = data.dtype in _TYPES and reduce in _REDUCTIONS
    if not (is_supported and data.rank == index.rank == src.rank > 0):
        return NotImplemented
    start = None if include_self else constant(neutral(reduce, data.dtype), data.dtype)
    inputs, reduction = [data, index.to(INT64), src, None, None, None, start], _REDUCTIONS[reduce]
    (result,) = native("Scatter", inputs, [data.dtype], axis=dim, reduction=reduction, crop=1)
    return from_zero(result)
