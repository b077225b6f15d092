"""The error function's tails and inverses, and the normal distribution's.

All rest on ``erfcx(x) = exp(x**2) * erfc(x)``, which varies slowly where ``1 - erf(x)`` is lost.
"""

import math
from typing import Any

import torch
from torch import Tensor

from opferry.exporter.ops.elementwise.formulas import fitted, formula, tolerance_of, with_sign
from opferry.exporter.ops.elementwise.logarithms import log1p
from opferry.exporter.registry import aten, translation
from opferry.graph.builder import DOUBLE, Traced, op

_MIDDLE = 4.0  # (x - _MIDDLE) / (x + _MIDDLE) maps all x >= 0 to [-1, 1].
# log(-log(tail)) for tails from one half to the smallest double.
_DEPTHS = (math.log(math.log(2)), math.log(745))


def _flattened_erfcx(t: Tensor) -> Tensor:
    x = _MIDDLE * (1 + t) / (1 - t)
    return torch.special.erfcx(x) * (x + 0.5)


def _erf_over_x(square: Tensor) -> Tensor:
    return square.sqrt().erf() / square.sqrt()


def _erfinv_over_y(square: Tensor) -> Tensor:
    return square.sqrt().erfinv() / square.sqrt()


def _flattened_erfcinv(depth: Tensor) -> Tensor:
    # Newton's method on log(erfc(x)), since the deepest tails themselves underflow.
    target = depth.exp()
    x = target.sqrt()
    for _ in range(8):
        scaled = torch.special.erfcx(x)
        x = x + (scaled.log() - x * x + target) * scaled * (math.sqrt(math.pi) / 2)
    return x / target.sqrt()


def _positive_erfcx(x: Traced, tolerance: float) -> Traced:
    t = 1 - 2 * _MIDDLE / (x + _MIDDLE)
    return fitted(_flattened_erfcx, t, -1, 1, tolerance) / (x + 0.5)


@formula(aten.special_erfcx.default, in_float64=True)
def erfcx(x: Traced, tolerance: float) -> Traced:
    mirrored = _positive_erfcx(abs(x), tolerance)
    return op.Where(x < 0, 2 * op.Exp(x * x) - mirrored, mirrored)


def _complement(x: Traced, factor: float) -> Traced:
    """``erfc(x * sqrt(factor))``. The exponent is split, as its rounding would be magnified."""
    size = op.Min(abs(x), 40)
    head = op.Floor(size * 64) / 64
    decay = op.Exp(head * head * -factor) * op.Exp((head - size) * (head + size) * factor)
    tail = decay * _positive_erfcx(abs(x) * math.sqrt(factor), tolerance_of(x.dtype))
    return abs(2 * (x < 0).to(x.dtype) - tail)


@formula(aten.erfc.default, aten.special_erfc.default)
def erfc(x: Traced) -> Traced:
    return _complement(x, 1)


@translation(aten.erf.default, aten.special_erf.default)
def erf(x: Traced) -> Any:
    if x.dtype != DOUBLE:  # The one type that ONNX Runtime's Erf lacks.
        return NotImplemented
    tolerance = tolerance_of(DOUBLE)
    central = x * fitted(_erf_over_x, x * x, 0, 1, tolerance)
    return op.Where(abs(x) > 1, with_sign(1 - erfc(abs(x)), x), central)


@formula(aten.special_ndtr.default)
def ndtr(x: Traced) -> Traced:
    return _complement(-x, 0.5) / 2


@formula(aten.special_log_ndtr.default, in_float64=True)
def log_ndtr(x: Traced, tolerance: float) -> Traced:
    exponent = x * (x * -0.5)
    scaled = _positive_erfcx(abs(x) * math.sqrt(0.5), tolerance) / 2
    return op.Where(x < 0, op.Log(scaled) + exponent, log1p(-scaled * op.Exp(exponent)))


def _inverse(y: Traced, tail: Traced, tolerance: float) -> Traced:
    """The ``x`` with ``erf(x) = y``. The caller knows ``tail = 1 - |y|`` better than ``y``."""
    central = y * fitted(_erfinv_over_y, y * y, 0, 0.25, tolerance)
    target = -op.Log(tail)
    # One step of Halley's method on log(erfc(x)) triples the digits of a rough fit.
    rough = fitted(_flattened_erfcinv, op.Log(target), *_DEPTHS, tolerance ** (1 / 3) / 10)
    x = op.Sqrt(target) * rough
    scaled = _positive_erfcx(x, tolerance)
    slope = 2 / math.sqrt(math.pi) / scaled
    newton = (op.Log(scaled) - x * x + target) / slope
    x = op.Where(op.Equal(tail, 0), math.inf, x + newton / (1 + newton * (slope / 2 - x)))
    return op.Where(tail < 0.5, with_sign(x, y), central)


@formula(aten.erfinv.default, in_float64=True)
def erfinv(y: Traced, tolerance: float) -> Traced:
    return _inverse(y, 1 - abs(y), tolerance)


@formula(aten.special_ndtri.default, in_float64=True)
def ndtri(p: Traced, tolerance: float) -> Traced:
    return math.sqrt(2) * _inverse(2 * p - 1, 2 * op.Min(p, 1 - p), tolerance)
