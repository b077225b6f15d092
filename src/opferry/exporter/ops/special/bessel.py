"""The modified Bessel functions ``I0`` and ``I1``.

Divided by their growth, both are smooth out to infinity, so one polynomial covers every ``x``.
"""

import torch
from torch import Tensor

from opferry.exporter.ops.elementwise.formulas import finite, fitted, formula
from opferry.exporter.registry import aten
from opferry.graph.builder import Traced, op

_MIDDLE = 6.0  # (x - _MIDDLE) / (x + _MIDDLE) maps all x >= 0 to [-1, 1].


def _flattened_i0(t: Tensor) -> Tensor:
    x = _MIDDLE * (1 + t) / (1 - t)
    return torch.special.i0e(x) * (x + _MIDDLE).sqrt()


def _flattened_i1(t: Tensor) -> Tensor:
    x = _MIDDLE * (1 + t) / (1 - t)
    return torch.special.i1e(x) / x * (x + _MIDDLE) ** 1.5


@formula(aten.special_i0e.default, in_float64=True)
def i0e(x: Traced, tolerance: float) -> Traced:
    shifted = abs(x) + _MIDDLE
    flat = fitted(_flattened_i0, 1 - 2 * _MIDDLE / shifted, -1, 1, tolerance)
    return flat / op.Sqrt(shifted)


@formula(aten.special_i1e.default, in_float64=True)
def i1e(x: Traced, tolerance: float) -> Traced:
    shifted = abs(x) + _MIDDLE
    flat = fitted(_flattened_i1, 1 - 2 * _MIDDLE / shifted, -1, 1, tolerance)
    return finite(x) / shifted * flat / op.Sqrt(shifted)


@formula(aten.i0.default, aten.special_modified_bessel_i0.default, in_float64=True)
def i0(x: Traced, tolerance: float) -> Traced:
    return op.Exp(abs(x)) * i0e(x, tolerance)


@formula(aten.special_i1.default, aten.special_modified_bessel_i1.default, in_float64=True)
def i1(x: Traced, tolerance: float) -> Traced:
    return op.Exp(abs(x)) * i1e(x, tolerance)
