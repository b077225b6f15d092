"""Capture patches for torch-scatter's operators, whose C++ cannot run on tensors without data.

Its softmax, standard deviation and the like are Python on top of these.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from opferry.exporter.ops.scatter.extreme import broadcast_index, group_count, scatter_extreme
from opferry.exporter.ops.scatter.segments import (
    inner_groups,
    resized,
    segment_numbers,
    with_trailing_axes,
)
from opferry.exporter.registry import capture_patch


def _written(result: Tensor, out: Tensor | None) -> Tensor:
    return result if out is None else out.copy_(result)


def _mean(total: Tensor, counts: Tensor, rounding: str) -> Tensor:
    counts = with_trailing_axes(counts.clamp(min=1), total.dim()).to(total.dtype)
    return total.div(counts, rounding_mode=None if total.is_floating_point() else rounding)


def _scatter(reduce: str, src: Tensor, index: Tensor, *rest: Any, rounding: str = "floor") -> Any:
    dim, out, dim_size = rest
    if reduce in ("max", "min"):
        return scatter_extreme(src, index, dim, out, dim_size, largest=reduce == "max")
    dim %= src.dim()
    start = out
    if start is None:
        size = group_count(index) if dim_size is None else dim_size
        start = src.new_zeros(resized(src, dim, size))
        if reduce == "mul":  # An empty group's product is 1, but 0 if the whole source is empty.
            start = start + (index.new_full((), src.shape[dim]) > 0)
    cells = broadcast_index(index, src, dim)
    if reduce == "mul":
        return _written(start.scatter_reduce(dim, cells, src, "prod"), out)
    result = start.scatter_add(dim, cells, src)
    if reduce == "mean":
        index = index[(None,) * dim] if index.dim() == 1 else with_trailing_axes(index, dim + 1)
        counts = index.new_zeros(resized(index, dim, start.shape[dim]))
        result = _mean(result, counts.scatter_add(dim, index, torch.ones_like(index)), rounding)
    return _written(result, out)


def _segment_coo(reduce: str, src: Tensor, index: Tensor, *rest: object) -> Any:
    return _scatter(reduce, src, index, index.dim() - 1, *rest, rounding="trunc")


def _segment_csr(reduce: str, src: Tensor, indptr: Tensor, out: Tensor | None) -> Any:
    dim = indptr.dim() - 1
    numbers, counts = segment_numbers(indptr, src.shape[dim]), indptr[..., 1:] - indptr[..., :-1]
    how = "sum" if reduce == "mean" else reduce
    groups = _scatter(how, src, numbers, dim, None, indptr.shape[-1] + 1)
    if how == "sum":
        total = inner_groups(groups, dim)
        return _written(_mean(total, counts, "trunc") if reduce == "mean" else total, out)
    values, arg = (inner_groups(each, dim) for each in groups)
    # Here, unlike in scatter_max, a segment of only NaN or the worst value does not count as empty.
    limits: Any = torch.finfo(src.dtype) if src.is_floating_point() else torch.iinfo(src.dtype)
    no_winner = (arg == src.shape[dim]) & with_trailing_axes(counts > 0, src.dim())
    values = values.masked_fill(no_winner, limits.min if reduce == "max" else limits.max)
    return _written(values, out), arg


for _reduce in ("sum", "mean", "min", "max"):
    capture_patch(f"torch_scatter::scatter_{_reduce}")(functools.partial(_scatter, _reduce))
    capture_patch(f"torch_scatter::segment_{_reduce}_coo")(functools.partial(_segment_coo, _reduce))
    capture_patch(f"torch_scatter::segment_{_reduce}_csr")(functools.partial(_segment_csr, _reduce))
capture_patch("torch_scatter::scatter_mul")(functools.partial(_scatter, "mul"))


@capture_patch("torch_scatter::gather_coo")
def _gather_coo(src: Tensor, index: Tensor, out: Tensor | None) -> Tensor:
    if index.dim() == 1:
        return _written(src.index_select(0, index), out)
    dim = index.dim() - 1
    cells = with_trailing_axes(index, src.dim()).expand(resized(src, dim, index.shape[-1]))
    return _written(src.gather(dim, cells), out)


@capture_patch("torch_scatter::gather_csr")
def _gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None) -> Tensor:
    dim = indptr.dim() - 1
    length = group_count(indptr - 1) if out is None else out.shape[dim]
    numbers, margin = segment_numbers(indptr, length), src.new_zeros(resized(src, dim, 1))
    result = _gather_coo(torch.cat([margin, src, margin], dim), numbers, None)
    if out is None:
        return result
    covered = (numbers > 0) & (numbers < indptr.shape[-1])
    return out.copy_(torch.where(with_trailing_axes(covered, src.dim()), result, out))
