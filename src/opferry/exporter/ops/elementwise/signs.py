"""Signs, steps, and a float's exponent, right at signed zeros and NaN."""

import math
from typing import Any

import torch

from opferry.exporter.ops.elementwise.formulas import (
    formula,
    is_negative,
    times_power_of_two,
    with_sign,
)
from opferry.exporter.ops.order.axes import is_floating
from opferry.exporter.registry import prefer_pytorchs, translation
from opferry.graph.builder import DOUBLE, INT32, Traced, op, widened

aten = torch.ops.aten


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
