"""With ``native=True``: operators whose standard form is too long to be recognised afterwards.

Everything else reaches the native kernels through ``opferry.ort.native``, which also folds the
index's ``Expand`` and the row gather into the scatters made here.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opferry.exporter.ops.scatter import extreme  # noqa: F401  (It defines opferry::scatter_extreme.)
from opferry.exporter.passes.negative_groups import from_zero
from opferry.exporter.registry import decomposition, primitive, translation
from opferry.graph.builder import DOUBLE, FLOAT, INT32, INT64, Traced, constant, emit, op

aten = torch.ops.aten

_DOMAIN = "opferry"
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
    attributes = {"axis": dim, "reduction": "max" if largest else "min"}
    values, arg = emit("ScatterWithArg", inputs, attributes, [wide, INT64], _DOMAIN)
    return from_zero(values).to(dtype), arg


@primitive(
    "(Tensor data, int dim, Tensor index, Tensor src, str reduction, Tensor? start) -> Tensor",
    lambda data, *_: data.new_empty(data.shape),
)
def _native_scatter(
    data: Traced, dim: int, index: Traced, src: Traced, reduction: str, start: Traced | None
) -> Traced:
    attributes = {"axis": dim, "reduction": reduction, "crop": 1}
    inputs = [data, index, src, None, None, None, start]
    return from_zero(emit("Scatter", inputs, attributes, [data.dtype], _DOMAIN)[0])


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


def _like_moments(x: Tensor, axes: list[int], keepdim: bool, *_: Any) -> tuple[Tensor, Tensor]:
    return x.sum(axes, keepdim), x.sum(axes, keepdim)


@primitive(
    "(Tensor x, int[] axes, bool keepdim, float correction, bool root) -> (Tensor, Tensor)",
    _like_moments,
)
def _native_variance(
    x: Traced, axes: list[int], keepdim: bool, correction: float, root: bool
) -> list[Traced]:
    attributes = {"keepdims": int(keepdim), "correction": float(correction), "root": int(root)}
    listed = {"axes": axes} if axes else {}
    return emit("Variance", [x], attributes | listed, [x.dtype, x.dtype], _DOMAIN)


def _moments(
    root: bool,
    with_mean: bool,
    x: Tensor,
    dim: Sequence[int] | None,
    *,
    correction: float | None,
    keepdim: bool,
) -> Any:
    correction = 1 if correction is None else correction
    # The attribute is a float32 constant.
    if not isinstance(correction, int | float) or float(np.float32(correction)) != correction:
        return NotImplemented
    wide = x if x.dtype == torch.float64 else x.float()
    axes = list(dim or ()) if x.dim() else []
    spread, mean = _native_variance(wide, axes, keepdim, correction, root)
    return (spread.to(x.dtype), mean.to(x.dtype)) if with_mean else spread.to(x.dtype)


decomposition(aten.var.correction, native=True)(functools.partial(_moments, False, False))
decomposition(aten.std.correction, native=True)(functools.partial(_moments, True, False))
decomposition(aten.var_mean.correction, native=True)(functools.partial(_moments, False, True))
decomposition(aten.std_mean.correction, native=True)(functools.partial(_moments, True, True))
