"""Angles, signs and magnitudes, right on the axes, at signed zeros and at infinities."""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from opferry.exporter.lowerings._formulas import (
    formula,
    is_negative,
    times_power_of_two,
    widened,
    with_sign,
)
from opferry.exporter.lowerings._nodes import DOUBLE, FLOAT, INT32, Traced, op
from opferry.exporter.lowerings._registry import lowering, translation

aten = torch.ops.aten


def _arctangent(slope: Traced) -> Traced:
    if slope.dtype != DOUBLE:
        return op.Atan(slope)
    # ONNX Runtime has no float64 Atan. The tangent of the error of its float32 one is that error.
    slope = op.Min(slope, 1e30)
    guess = op.Atan(slope.to(FLOAT)).to(DOUBLE)
    sine, cosine = op.Sin(guess), op.Cos(guess)
    return guess + (slope * cosine - sine) / (cosine + slope * sine)


@formula(aten.atan2.default)
def atan2(y: Traced, x: Traced) -> Traced:
    rise, run = abs(y), abs(x)
    # Two zeros lie on the axis, and two infinities on the diagonal.
    slope = op.Where(op.Equal(rise, run), (rise > 0).to(x.dtype), rise / run)
    half_turn = is_negative(x).to(x.dtype) * math.pi
    return with_sign(abs(half_turn - _arctangent(slope)), y)


@translation(aten.atan.default)
def atan(x: Traced) -> Any:
    return with_sign(_arctangent(abs(x)), x) if x.dtype == DOUBLE else NotImplemented


@translation(aten.asin.default)
def asin(x: Traced) -> Any:
    return atan2(x, op.Sqrt((1 - x) * (1 + x))) if x.dtype == DOUBLE else NotImplemented


@translation(aten.acos.default)
def acos(x: Traced) -> Any:
    return atan2(op.Sqrt((1 - x) * (1 + x)), x) if x.dtype == DOUBLE else NotImplemented


@lowering(aten.angle.default, takes_complex=True)
def angle(z: Tensor) -> Tensor:
    if z.is_complex():
        parts = torch.view_as_real(z)
        return torch.atan2(parts[..., 1], parts[..., 0])
    z = z.to(torch.result_type(z, 1.0))
    return torch.where(z.isnan(), z, (z < 0).to(z.dtype) * math.pi)


@formula(aten.hypot.default)
def hypot(a: Traced, b: Traced) -> Traced:
    infinite = op.IsInf(a) | op.IsInf(b)  # This wins over NaN.
    if a.dtype == DOUBLE:
        scale = op.Clip(op.Max(abs(a), abs(b)), sys.float_info.min, sys.float_info.max)
        x, y = a / scale, b / scale
        length = scale * op.Sqrt(x * x + y * y)
    else:
        x, y = a.to(DOUBLE), b.to(DOUBLE)
        length = op.Sqrt(x * x + y * y).to(FLOAT)
    return op.Where(infinite, math.inf, length)


@translation(aten.signbit.default)
def signbit(x: Traced) -> Any:
    return is_negative(widened(x))


@formula(aten.copysign.Tensor)
def copysign(magnitude: Traced, sign: Traced) -> Traced:
    return with_sign(abs(magnitude), sign)


@lowering(aten.copysign.Scalar)
def copysign_of_number(x: Tensor, sign: Any) -> Tensor:
    magnitude = x.to(torch.result_type(x, 1.0)).abs()
    if not isinstance(sign, int | float):  # It depends on a dynamic size.
        return magnitude.copysign(magnitude.new_full((), sign))
    return -magnitude if math.copysign(1, sign) < 0 else magnitude


def _skipping_nan(a: Tensor, b: Tensor, largest: bool) -> Tensor:
    dtype = torch.result_type(a, b)
    a, b = a.to(dtype), b.to(dtype)
    if dtype == torch.bool:
        return a | b if largest else a & b
    if dtype.is_floating_point:
        return torch.where((b > a if largest else b < a) | a.isnan(), b, a)
    return torch.maximum(a, b) if largest else torch.minimum(a, b)


@lowering(aten.fmax.default)
def fmax(a: Tensor, b: Tensor) -> Tensor:
    return _skipping_nan(a, b, largest=True)


@lowering(aten.fmin.default)
def fmin(a: Tensor, b: Tensor) -> Tensor:
    return _skipping_nan(a, b, largest=False)


@lowering(aten.clamp.default)
def clamp(x: Tensor, low: Any, high: Any) -> Any:
    """Stock fails on one whole and one fractional bound, as in ``clamp(1e-6, 1)``."""
    if low is None or high is None or isinstance(low, float) == isinstance(high, float):
        return NotImplemented
    return x.to(torch.result_type(x, 1.0)).clamp_min(low).clamp_max(high)


@lowering(aten.any.default, aten.any.dim, aten.any.dims)
def any_true(x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    """Stock finds a true element in an empty tensor."""
    if all(isinstance(size, int) and size for size in x.shape) or dim == []:
        return NotImplemented
    axes = [axis % x.dim() for axis in ([dim] if isinstance(dim, int) else dim or range(x.dim()))]
    found = x.bool().sum(axes, keepdim) > 0
    return found.to(torch.uint8) if x.dtype == torch.uint8 else found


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
