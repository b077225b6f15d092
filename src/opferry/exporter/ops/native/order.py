"""Selection by rank, and scans."""

import functools
from typing import Any

import torch
from torch import Tensor

from opferry.exporter.ops.order.axes import is_floating
from opferry.exporter.ops.order.scans import as_factors
from opferry.exporter.ops.order.sort import median_of_all, middle_rank
from opferry.exporter.registry import aten, decomposition, natively, primitive
from opferry.graph.builder import INT64, Traced, constant, native, op, widened


def _supported(x: Traced) -> Traced:
    return widened(x) if is_floating(x) else x.to(INT64)


def _with_indices(op_type: str, x: Traced, *more: Traced, **attributes: object) -> list[Traced]:
    wide = _supported(x)
    values, indices = native(op_type, [wide, *more], [wide.dtype, INT64], **attributes)
    return [values.to(x.dtype), indices]


def _like_selection(x: Tensor, ranks: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    shape = (*x.shape[:-1], ranks.shape[-1])
    return x.new_empty(shape), ranks.new_empty(shape)


@primitive("(Tensor x, Tensor ranks, bool propagate_nan) -> (Tensor, Tensor)", _like_selection)
def _native_select(x: Traced, ranks: Traced, propagate_nan: bool) -> list[Traced]:
    return _with_indices("Select", x, ranks, propagate_nan=propagate_nan)


def _select_one(x: Traced, rank: Traced, dim: int, keepdim: bool, **attributes: object) -> Any:
    results = _with_indices("Select", x, rank, axis=dim, **attributes)
    return results if keepdim else [op.Squeeze(each, [dim]) for each in results]


def _median(x: Traced, dim: int, keepdim: bool, skip_nan: bool) -> Any:
    if not x.rank:
        return NotImplemented
    if skip_nan and is_floating(x):
        return _select_one(x, middle_rank(x, dim, skip_nan=True), dim, keepdim)
    return _select_one(x, constant([(x.size(dim) - 1) / 2]), dim, keepdim, propagate_nan=True)


for _operator, _skip_nan in ((aten.median, False), (aten.nanmedian, True)):
    _along = functools.partial(_median, skip_nan=_skip_nan)
    natively(_operator.dim)(_along)
    natively(_operator.default)(functools.partial(median_of_all, along=_along))


@natively(aten.kthvalue.default)
def kthvalue(x: Traced, k: int | Traced, dim: int, keepdim: bool) -> Any:
    return _select_one(x, constant([k - constant(1)]), dim, keepdim) if x.rank else NotImplemented


def _quantile(
    skip_nan: bool, x: Tensor, q: Tensor | float, dim: int | None, keepdim: bool, interpolation: str
) -> Tensor:
    q = q if isinstance(q, Tensor) else x.new_full((), q)
    whole = dim is None or not x.dim()
    rows = x.reshape(-1) if dim is None or whole else x.movedim(dim, -1)
    count = (~rows.isnan()).sum(-1, keepdim=True) if skip_nan else x.new_full((), rows.shape[-1])
    # In the type that PyTorch uses, since the rounding may decide between two elements.
    dtype = torch.float64 if torch.__version__ >= "2.14" else x.dtype
    place = q.reshape(-1).to(dtype) * (count - 1).clamp(min=0).to(dtype)
    roundings = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}
    if rounding := roundings.get(interpolation):
        result = _native_select(rows, rounding(place).long(), not skip_nan)[0]
    else:
        ranks = torch.cat([place.floor(), place.ceil()], -1).long()
        ends = _native_select(rows, ranks, not skip_nan)[0].unflatten(-1, (2, place.shape[-1]))
        weight = torch.full_like(place, 0.5) if interpolation == "midpoint" else place.frac()
        result = torch.lerp(ends[..., 0, :], ends[..., 1, :], weight.to(x.dtype))
    result = result.movedim(-1, 0)
    if keepdim and (dim is None or whole):
        result = result.reshape(result.shape[0], *[1] * x.dim())
    elif keepdim and dim is not None:
        result = result.unsqueeze(dim % x.dim() + 1)
    return result if q.dim() else result[0]


for _operator, _skip_nan in ((aten.quantile, False), (aten.nanquantile, True)):
    decomposition(_operator, native=True)(functools.partial(_quantile, _skip_nan))


def _running_extreme(op_type: str, x: Traced, dim: int) -> Any:
    return _with_indices(op_type, x, axis=dim) if x.rank else NotImplemented


natively(aten.cummax.default)(functools.partial(_running_extreme, "CumMax"))
natively(aten.cummin.default)(functools.partial(_running_extreme, "CumMin"))


def _scan(op_type: str, x: Traced, dim: int) -> Traced:
    wide = _supported(x)
    return native(op_type, [wide], [wide.dtype], axis=dim)[0].to(x.dtype)


@natively(aten.cumprod.default)
def cumprod(x: Traced, dim: int, *, dtype: int | None) -> Any:
    return _scan("CumProd", as_factors(x, dtype), dim) if x.rank else NotImplemented


@natively(aten.logcumsumexp.default)
def logcumsumexp(x: Traced, dim: int) -> Any:
    return _scan("LogCumSumExp", x, dim) if x.rank else NotImplemented
