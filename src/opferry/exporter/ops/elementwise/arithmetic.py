"""Division, remainders, powers, bit operators and fused products."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import SymInt, Tensor

from opferry.exporter.ops.elementwise.formulas import any_of
from opferry.exporter.registry import (
    aten,
    decomposition,
    prefer_pytorchs,
    pytorchs_for_float64,
    translation,
)
from opferry.graph.builder import INT64, Traced, checked, constant, op


def _divide(a: Any, b: Any, quotient: bool) -> Any:
    """From the exact ``fmod``. Stock floors the rounded quotient, so ``1 // 0.1`` is 10, not 9."""
    dtype, like = torch.result_type(a, b), a if isinstance(a, Tensor) else b
    if not dtype.is_floating_point:
        return NotImplemented
    wide = torch.promote_types(dtype, torch.float32)
    is_power_of_two = type(b) in (int, float) and b >= 1 and math.frexp(b)[0] == 0.5
    a, b = (x.to(wide) if torch.is_tensor(x) else like.new_full((), x, dtype=wide) for x in (a, b))
    # ONNX Runtime's Mod is slow, and a power of two divides exactly.
    rest = a - (a / b).floor() * b if is_power_of_two and not quotient else torch.fmod(a, b)
    wraps = (rest != 0) & ((rest < 0) != (b < 0))
    if not quotient:
        return torch.where(wraps, rest + b, rest).to(dtype)
    return torch.where(b == 0, a / b, ((a - rest) / b - wraps.to(wide)).round()).to(dtype)


@decomposition(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(a: Tensor | float, b: Tensor | float) -> Any:
    with_size = _with_size_as_tensor(torch.remainder, a, b)
    return _divide(a, b, quotient=False) if with_size is NotImplemented else with_size


@decomposition(aten.floor_divide.default, aten.div.Tensor_mode, aten.div.Scalar_mode)
def rounded_divide(a: Tensor, b: Tensor | float, *, rounding_mode: str | None = "floor") -> Any:
    if isinstance(a, SymInt):
        a = aten.scalar_tensor(a, dtype=torch.result_type(1, b))
    if rounding_mode == "trunc" and not torch.result_type(a, b).is_floating_point:
        return (a - a.fmod(b)) // b  # Stock rounds the integers to float32.
    return _divide(a, b, quotient=True) if rounding_mode == "floor" else NotImplemented


decomposition(aten.__lshift__.Tensor)(torch.bitwise_left_shift)
decomposition(aten.__rshift__.Tensor)(torch.bitwise_right_shift)


def _with_size_as_tensor(function: Callable[..., Tensor], a: Any, b: Any) -> Any:
    size, x = (a, b) if isinstance(a, SymInt) else (b, a)
    if not isinstance(size, SymInt):
        return NotImplemented
    tensor = aten.scalar_tensor(size, dtype=torch.result_type(x, 1), device=x.device)
    return function(tensor, b) if size is a else function(a, tensor)


for _function, *_overloads in (
    (torch.pow, aten.pow.Tensor_Scalar, aten.pow.Scalar),
    (torch.bitwise_and, aten.bitwise_and.Scalar),
    (torch.bitwise_or, aten.bitwise_or.Scalar),
    (torch.bitwise_xor, aten.bitwise_xor.Scalar),
    (torch.bitwise_left_shift, aten.bitwise_left_shift.Tensor_Scalar, aten.__lshift__.Scalar),
    (torch.bitwise_right_shift, aten.bitwise_right_shift.Tensor_Scalar, aten.__rshift__.Scalar),
):
    decomposition(*_overloads)(functools.partial(_with_size_as_tensor, _function))


@translation(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def integer_power(x: float | Traced, exponent: float | Traced) -> Any:
    """By squaring, since ONNX Runtime raises an integer to a power as float64."""
    dtypes = [each.dtype for each in (x, exponent) if isinstance(each, Traced)]
    if float in (type(x), type(exponent)) or not all(d and d.is_integer() for d in dtypes):
        return NotImplemented
    if exponent in (2, 3):  # For these it multiplies.
        return NotImplemented
    base = x.to(INT64) if isinstance(x, Traced) else constant(int(x))
    if not isinstance(exponent, Traced):
        result = base if exponent else base * 0 + 1
        for digit in f"{exponent:b}"[1:]:
            result = result * result * base if digit == "1" else result * result
        return result.to(dtypes[0])
    # Beyond six bits, a power overflows unless the base is 0, 1 or -1, where only parity counts.
    count, is_unit, result = exponent.to(INT64), (base < 2) & (base > -2), constant(1)
    fits, kept = ~any_of((count > 63) & ~is_unit), ((count >= 0) | is_unit).to(INT64)
    count = op.Where((count > 63) | (count < 0), op.Mod(count, 2) + 2, count)
    for bit in range(6):
        result, base = result * op.Where(op.Mod(count / 2**bit, 2) > 0, base, 1), base * base
    return checked(result * kept, fits, "an integer power overflows").to(dtypes[0])


pytorchs_for_float64(aten.addcmul.default, aten.addcdiv.default)


# The stock exporter promotes mixed types only under an operator's usual name.
@translation(aten.mul.Scalar)
def times_a_size(x: Traced, factor: float | Traced) -> Any:
    """The stock translation takes only a constant."""
    return x * factor.to(x.dtype) if isinstance(factor, Traced) else NotImplemented


for _alias in (
    *(aten.divide, aten.true_divide, aten.multiply, aten.subtract),
    *(aten.greater, aten.greater_equal, aten.less, aten.less_equal, aten.not_equal),
):
    prefer_pytorchs(_alias.Tensor, _alias.Scalar)


@decomposition(aten.rsub.Scalar)
def float_minus_integers(x: Tensor, other: Any, alpha: float) -> Any:
    """As in ``1.0 - attention_mask``, for which the stock promotion of types finds no overload."""
    is_float = isinstance(other, float | torch.SymFloat)
    if x.is_floating_point() or not is_float:
        return NotImplemented
    return torch.rsub(x.to(torch.get_default_dtype()), other, alpha=alpha)
