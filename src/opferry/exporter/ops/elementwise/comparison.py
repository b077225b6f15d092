"""Comparisons, signs, steps and a float's exponent, right at signed zeros and NaN."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opferry.exporter.ops.elementwise.formulas import (
    formula,
    is_negative,
    times_power_of_two,
    with_sign,
)
from opferry.exporter.ops.order.axes import is_floating
from opferry.exporter.registry import (
    aten,
    capture_patch,
    decomposition,
    prefer_pytorchs,
    translation,
)
from opferry.graph.builder import DOUBLE, INT32, Traced, op, widened


def _skipping_nan(a: Tensor, b: Tensor, largest: bool) -> Tensor:
    dtype = torch.result_type(a, b)
    a, b = a.to(dtype), b.to(dtype)
    if dtype == torch.bool:
        return a | b if largest else a & b
    if dtype.is_floating_point:
        return torch.where((b > a if largest else b < a) | a.isnan(), b, a)
    return torch.maximum(a, b) if largest else torch.minimum(a, b)


decomposition(aten.fmax.default)(functools.partial(_skipping_nan, largest=True))
decomposition(aten.fmin.default)(functools.partial(_skipping_nan, largest=False))


@decomposition(aten.clamp.default)
def clamp(x: Tensor, low: float | None, high: float | None) -> Any:
    """Stock fails on one whole and one fractional bound, as in ``clamp(1e-6, 1)``."""
    if low is None or high is None or isinstance(low, float) == isinstance(high, float):
        return NotImplemented
    return x.to(torch.result_type(x, 1.0)).clamp_min(low).clamp_max(high)


@capture_patch(torch.allclose, Tensor.allclose)
def _allclose(*args: Any, **kwargs: Any) -> Any:
    return torch.isclose(*args, **kwargs).all().item()


@capture_patch(torch.equal, Tensor.equal)
def _equal(input: Tensor, other: Tensor) -> Any:
    pairs = list(zip(input.shape, other.shape, strict=False))
    if input.dim() != other.dim() or any(statically_known_true(a != b) for a, b in pairs):
        return input.new_zeros((), dtype=torch.bool).item()
    if all(statically_known_true(a == b) for a, b in pairs):
        return (input == other).all().item()
    return NotImplemented


# What ``torch._check_tensor_all`` asks.
decomposition(aten._is_all_true.default)(torch.all)
decomposition(aten._is_any_true.default)(torch.any)


@translation(aten.signbit.default)
def signbit(x: Traced) -> Any:
    return is_negative(widened(x))


@formula(aten.copysign.Tensor, aten.copysign.Scalar)
def copysign(magnitude: Traced, sign: Traced) -> Traced:
    return with_sign(abs(magnitude), sign)


@translation(aten.frexp.Tensor)
def frexp(x: Traced) -> tuple[Traced, Traced]:
    wide = x.to(DOUBLE)
    logarithm = op.Log(abs(wide)) / math.log(2)
    ordinary = abs(logarithm) < math.inf
    # The nearest power of two is the exponent or the one below, however the logarithm rounds.
    nearest = op.Where(ordinary, op.Round(logarithm), 0)
    scaled = times_power_of_two(wide, -nearest)
    carry = (ordinary & (abs(scaled) >= 1)).to(DOUBLE)
    return (scaled / (carry + 1)).to(x.dtype), (nearest + carry).to(INT32)


@translation(aten.sign.default)
def sign(x: Traced) -> Any:
    return op.Where(op.IsNaN(x), 0, op.Sign(x)) if is_floating(x) else NotImplemented


@translation(aten.trunc.default)
def trunc(x: Traced) -> Traced:
    return op.Where(x > 0, op.Floor(x), op.Ceil(x)) if is_floating(x) else x


prefer_pytorchs(aten.heaviside.default)
