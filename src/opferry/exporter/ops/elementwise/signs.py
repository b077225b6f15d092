"""Signs, steps, and a float's exponent, right at signed zeros and NaN."""

import math
from typing import Any

import torch
from torch import Tensor

from opferry.exporter.ops.elementwise.formulas import (
    formula,
    is_negative,
    times_power_of_two,
    with_sign,
)
from opferry.exporter.ops.order.axes import is_floating
from opferry.exporter.registry import decomposition, translation
from opferry.graph.builder import DOUBLE, INT32, Traced, op, widened

aten = torch.ops.aten


@translation(aten.signbit.default)
def signbit(x: Traced) -> Any:
    return is_negative(widened(x))


@formula(aten.copysign.Tensor)
def copysign(magnitude: Traced, sign: Traced) -> Traced:
    return with_sign(abs(magnitude), sign)


@decomposition(aten.copysign.Scalar)
def copysign_of_number(x: Tensor, sign: Any) -> Tensor:
    magnitude = x.to(torch.result_type(x, 1.0)).abs()
    if not isinstance(sign, int | float):  # It depends on a dynamic size.
        return magnitude.copysign(magnitude.new_full((), sign))
    return -magnitude if math.copysign(1, sign) < 0 else magnitude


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


@decomposition(aten.heaviside.default)
def heaviside(x: Tensor, at_zero: Tensor) -> Tensor:
    return torch.where(x == 0, at_zero, (x > 0).to(x.dtype))
