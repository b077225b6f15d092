"""Stable sort, and the statistics that are read from a sorted axis."""

import functools
import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir import tensor_adapters
from torch import Tensor

from opferry.exporter.ops.order import axes
from opferry.exporter.ops.order.axes import comparable, filled, is_floating
from opferry.exporter.registry import aten, decomposition, translation
from opferry.graph.builder import INT32, INT64, Traced, constant, guarded, op

Pair = tuple[Traced, Traced]


def _stable_order(x: Traced, axis: int, descending: bool = False) -> Traced:
    """The indices that sort an axis, with NaN as the largest value."""

    def order_of(keys: Traced) -> Traced:
        # ONNX promises that TopK keeps ties in order. It promises nothing about NaN.
        return op.TopK(keys, [x.size(axis)], axis=axis, largest=int(descending))[1]

    keys = comparable(x)
    if not is_floating(x):
        return order_of(keys)
    missing = op.IsNaN(keys)
    order = order_of(op.Where(missing, math.inf, keys))

    def after_infinities() -> Traced:
        second = order_of(op.GatherElements(missing.to(INT32), order, axis=axis))
        return op.GatherElements(order, second, axis=axis)

    return guarded(axes.may_hold_nan(x), after_infinities, lambda: order)


def _is_empty(x: Traced, axis: int) -> bool:
    """ONNX's checker refuses a ``TopK`` of a constant zero elements."""
    return x.shape is not None and x.shape[axis] == 0


@translation(aten.sort.stable)
def stable_sort(x: Traced, *, stable: bool | None, dim: int, descending: bool) -> Pair:
    if not x.rank or _is_empty(x, dim):
        return x, filled(x, 0)
    order = _stable_order(x, dim, descending)
    return op.GatherElements(x, order, axis=dim), order


@translation(aten.sort.default)
def sort(x: Traced, dim: int, descending: bool) -> Any:
    is_sortable = x.dtype not in (ir.DataType.BOOL, ir.DataType.BFLOAT16)  # By TopK.
    if is_sortable and x.rank and not _is_empty(x, dim):
        return NotImplemented
    return stable_sort(x, stable=True, dim=dim, descending=descending)


def _select(x: Traced, dim: int, keepdim: bool, choose: Callable[..., Traced]) -> Pair:
    """The element at the sorted position that ``choose(x, axis, order)`` gives, and its index."""
    if not x.rank:
        return x, constant(0)
    axis = dim % x.rank
    order = _stable_order(x, axis)
    position = op.Expand(choose(x, axis, order), op.Shape(order.slice(axis, 0, 1)))
    index = op.GatherElements(order, position, axis=axis)
    value = op.GatherElements(x, index, axis=axis)
    return (value, index) if keepdim else (op.Squeeze(value, [axis]), op.Squeeze(index, [axis]))


def middle_rank(x: Traced, axis: int, *_: Traced, skip_nan: bool) -> Traced:
    length = x.size(axis)
    if not is_floating(x):
        return (length - 1) / 2
    numbers = op.ReduceSum((~op.IsNaN(comparable(x))).to(INT64), [axis])
    if skip_nan:
        return (op.Where(numbers > 0, numbers, length) - 1) / 2
    return op.Where(numbers < length, numbers, (length - 1) / 2)  # The first NaN, if any.


def median_of_all(x: Traced, along: Callable[..., Pair]) -> Traced:
    # PyTorch gives NaN for no elements, cast to the tensor's type.
    nothing = torch.tensor(math.nan).to(tensor_adapters.to_torch_dtype(x.dtype or INT64))
    row = op.Concat(axes.flattened(x), constant([nothing.item()], x.dtype), axis=0)
    row = row.slice(0, 0, op.Max(op.Size(x), 1))
    row.shape = ir.Shape([None])
    return along(row, 0, False)[0]


for _median, _skip_nan in ((aten.median, False), (aten.nanmedian, True)):
    _along = functools.partial(_select, choose=functools.partial(middle_rank, skip_nan=_skip_nan))
    translation(_median.dim)(_along)
    translation(_median.default)(functools.partial(median_of_all, along=_along))


@translation(aten.kthvalue.default)
def kthvalue(x: Traced, k: int | Traced, dim: int, keepdim: bool) -> Pair:
    return _select(x, dim, keepdim, lambda *_: k - constant(1))


def _end_of_longest_run(x: Traced, axis: int, order: Traced) -> Traced:
    starts = axes.run_starts(op.GatherElements(comparable(x), order, axis=axis), axis)
    run = op.CumSum(starts.to(INT64), axis) - 1
    lengths = op.ScatterElements(filled(x, 0), run, filled(x, 1), axis=axis, reduction="add")
    longest = op.ArgMax(lengths, axis=axis)
    return op.GatherElements(op.CumSum(lengths, axis), longest, axis=axis) - 1


@translation(aten.mode.default)
def mode(x: Traced, dim: int, keepdim: bool) -> Pair:
    return _select(x, dim, keepdim, _end_of_longest_run)


@decomposition(aten.topk.default)
def topk_of_a_scalar(x: Tensor, *options: object) -> Any:
    return NotImplemented if x.dim() else (x.clone(), x.new_zeros((), dtype=torch.int64))
