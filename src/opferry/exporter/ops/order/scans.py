"""Running products, extremes and log-sums, in ``log2(n)`` passes over the whole tensor."""

import functools
import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from opferry.exporter.ops.elementwise.formulas import times_power_of_two
from opferry.exporter.ops.elementwise.logarithms import logaddexp
from opferry.exporter.ops.order.axes import comparable, is_floating
from opferry.exporter.registry import aten, translation
from opferry.graph.builder import DOUBLE, FLOAT, INT64, Traced, constant, guarded, loop, op, widened
from opferry.graph.editing import copied_from

Combine = Callable[[Traced, Traced], Traced]


def _scan(x: Traced, axis: int, combine: Combine, shape: ir.Shape | None = None) -> Traced:
    """After each pass, an element has combined twice as many of those before it."""
    length, shape = x.size(axis), shape or x.shape

    def double(_: object, partial: Traced, reach: Any) -> list[Traced]:
        combined = combine(partial.slice(axis, 0, -reach), partial.slice(axis, reach))
        return [op.Concat(partial.slice(axis, 0, reach), combined, axis=axis), reach * 2]

    if shape is not None and isinstance(fixed := shape[axis], int):  # tract has no Loop.
        for power in range(max(fixed - 1, 0).bit_length()):
            x = double(None, x, 2**power)[0]
        return x
    return loop(64, double, x, constant(1), proceed=lambda _, reach: reach < length)[0]


def _running_extreme(x: Traced, dim: int, better: Combine) -> tuple[Traced, Traced]:
    if not x.rank:
        return x, constant(0)
    axis, keys = dim % x.rank, comparable(x)
    # As in PyTorch, a tie takes over, and so does each NaN.
    takes_over = op.Equal(keys, _scan(keys, axis, better))
    if is_floating(x):
        takes_over = takes_over | op.IsNaN(keys)
    positions = op.Reshape(op.Range(0, x.size(axis), 1), [-1] + [1] * (x.rank - axis - 1))
    index = _scan(takes_over.to(INT64) * positions, axis, op.Max)
    return op.GatherElements(x, index, axis=axis), index


translation(aten.cummax.default)(functools.partial(_running_extreme, better=op.Max))
translation(aten.cummin.default)(functools.partial(_running_extreme, better=op.Min))


def _running_product(x: Traced, axis: int) -> Traced:
    # A stretch in the middle can overflow where no running product does, and then meet a zero.
    # So powers of two are summed apart, chosen to keep the product of every stretch near one.
    logarithm = op.Log(abs(x)) / math.log(2)
    logarithm = op.Where(abs(logarithm) < math.inf, logarithm, 0)
    exponent = op.Round(op.CumSum(logarithm, axis))
    previous = op.Round(op.CumSum(logarithm, axis, exclusive=1))
    scaled = times_power_of_two(x, previous - exponent)
    return times_power_of_two(_scan(scaled, axis, op.Mul), exponent)


def as_factors(x: Traced, dtype: int | None) -> Traced:
    """In the type of their product."""
    if dtype is None or dtype == -1:  # torch.onnx passes -1 for None.
        return x if is_floating(x) else x.to(INT64)
    return x.to(ir.DataType(dtype))


@translation(aten.cumprod.default)
def cumprod(x: Traced, dim: int, *, dtype: int | None) -> Traced:
    factors = as_factors(x, dtype)
    if not x.rank:
        return factors
    if is_floating(factors):
        return _running_product(factors.to(DOUBLE), dim).to(factors.dtype)
    return _scan(factors.to(INT64), dim, op.Mul).to(factors.dtype)


@translation(aten.prod.default, aten.prod.dim_int)
def prod(x: Traced, dim: int | None = None, keepdim: bool = False, *, dtype: int | None) -> Any:
    """ONNX Runtime multiplies integers as float64. That is exact for truth values alone."""
    factors = as_factors(x, dtype)
    if is_floating(factors) or not x.rank or copied_from(x, "Cast").dtype == ir.DataType.BOOL:
        return NotImplemented
    product = factors.to(INT64)
    for axis in reversed(range(x.rank)) if dim is None else [dim % x.rank]:
        ones = op.ReduceProd(product * 0 + 1, [axis])  # For an empty axis.
        running = op.Concat(ones, _scan(product, axis, op.Mul, x.shape), axis=axis)
        product = op.Gather(running, [-1] if keepdim else -1, axis=axis)
    return product.to(factors.dtype)


@translation(aten.logcumsumexp.default)
def logcumsumexp(x: Traced, dim: int) -> Traced:
    if not x.rank or (x.shape and 0 in x.shape.dims):
        return x
    wide, axis = widened(x), dim % x.rank
    wide.shape = x.shape
    peak = op.ReduceMax(wide, [axis])
    # Beside the largest element of the axis, those that come well before it are lost.
    is_safe = peak - wide.slice(axis, 0, 1) < 8
    return guarded(
        op.ReduceSum(op.Reshape((~is_safe).to(FLOAT), [-1]), [0]) > 0,
        lambda: _scan(wide, axis, logaddexp),
        lambda: op.Log(op.CumSum(op.Exp(wide - peak), axis)) + peak,
    ).to(x.dtype)
