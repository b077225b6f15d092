"""Angles and hyperbolic functions, right on the axes, at signed zeros and at infinities."""

import math

import torch
from torch import Tensor

from opferry.exporter.ops.elementwise.formulas import formula, is_negative, with_sign
from opferry.exporter.registry import aten, decomposition, for_float64, pytorchs_for_float64
from opferry.graph.builder import DOUBLE, FLOAT, Traced, op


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


@for_float64(aten.atan.default)
def atan(x: Tensor) -> Tensor:
    return x.atan2(x.new_ones(()))


@for_float64(aten.asin.default)
def asin(x: Tensor) -> Tensor:
    return x.atan2(((1 - x) * (1 + x)).sqrt())


@for_float64(aten.acos.default)
def acos(x: Tensor) -> Tensor:
    return ((1 - x) * (1 + x)).sqrt().atan2(x)


@decomposition(aten.angle.default)
def angle(z: Tensor) -> Tensor:
    z = z.to(torch.result_type(z, 1.0))
    return torch.where(z.isnan(), z, (z < 0).to(z.dtype) * math.pi)


@formula(aten.hypot.default)
def hypot(a: Traced, b: Traced) -> Traced:
    infinite = op.IsInf(a) | op.IsInf(b)  # This wins over NaN.
    limits = torch.finfo(torch.float64 if a.dtype == DOUBLE else torch.float32)
    scale = op.Clip(op.Max(abs(a), abs(b)), limits.tiny, limits.max)
    x, y = a / scale, b / scale
    return op.Where(infinite, math.inf, scale * op.Sqrt(x * x + y * y))


pytorchs_for_float64(aten.sinc.default)


@for_float64(aten.tan.default)
def tan(x: Tensor) -> Tensor:
    return x.sin() / x.cos()


@for_float64(aten.cosh.default)
def cosh(x: Tensor) -> Tensor:
    root = (x.abs() / 2).exp()  # exp(x) overflows a little sooner than the result.
    return root / 2 * root + 0.5 / root / root


@for_float64(aten.sinh.default)
def sinh(x: Tensor) -> Tensor:
    return x.tanh() * cosh(x)


@for_float64(aten.asinh.default)
def asinh(x: Tensor) -> Tensor:
    size = x.abs()
    near = (size + size * size / (1 + (1 + size * size).sqrt())).log1p()
    return torch.where(size > 1e8, size.log() + math.log(2), near).copysign(x)


@for_float64(aten.acosh.default)
def acosh(x: Tensor) -> Tensor:
    above = x - 1
    near = (above + above.sqrt() * (x + 1).sqrt()).log1p()
    return torch.where(x > 1e8, x.log() + math.log(2), near)


@for_float64(aten.atanh.default)
def atanh(x: Tensor) -> Tensor:
    return (x.log1p() - (-x).log1p()) / 2
