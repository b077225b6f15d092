"""Float64 functions that stock gives float32 constants, or a node with no float64 kernel."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opferry.exporter.lowerings._registry import Function, Operator, lowering

aten = torch.ops.aten


def _for_float64(operator: Operator) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        @lowering(operator)
        def lower(x: Tensor, *args: Any, **kwargs: Any) -> Any:
            return function(x, *args, **kwargs) if x.dtype == torch.float64 else NotImplemented

        return function

    return decorate


@_for_float64(aten.log2.default)
def log2(x: Tensor) -> Tensor:
    return _whole_at_powers(x, 2)


@_for_float64(aten.log10.default)
def log10(x: Tensor) -> Tensor:
    return _whole_at_powers(x, 10)


def _whole_at_powers(x: Tensor, base: int) -> Tensor:
    """The quotient alone can fall just short of a whole number, which ``floor`` then misses."""
    quotient = x.log() / math.log(base)
    whole = quotient.round()
    return torch.where(torch.pow(x.new_full((), base), whole) == x, whole, quotient)


@_for_float64(aten.sinc.default)
def sinc(x: Tensor) -> Tensor:
    angle = x * math.pi
    return torch.where(x == 0, 1, angle.sin() / angle)


@_for_float64(aten.tan.default)
def tan(x: Tensor) -> Tensor:
    return x.sin() / x.cos()


@_for_float64(aten.cosh.default)
def cosh(x: Tensor) -> Tensor:
    root = (x.abs() / 2).exp()  # exp(x) overflows a little sooner than the result.
    return root / 2 * root + 0.5 / root / root


@_for_float64(aten.sinh.default)
def sinh(x: Tensor) -> Tensor:
    return x.tanh() * cosh(x)


@_for_float64(aten.asinh.default)
def asinh(x: Tensor) -> Tensor:
    size = x.abs()
    near = (size + size * size / (1 + (1 + size * size).sqrt())).log1p()
    return torch.where(size > 1e8, size.log() + math.log(2), near).copysign(x)


@_for_float64(aten.acosh.default)
def acosh(x: Tensor) -> Tensor:
    above = x - 1
    near = (above + above.sqrt() * (x + 1).sqrt()).log1p()
    return torch.where(x > 1e8, x.log() + math.log(2), near)


@_for_float64(aten.atanh.default)
def atanh(x: Tensor) -> Tensor:
    return (x.log1p() - (-x).log1p()) / 2


@_for_float64(aten.elu.default)
def elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    return torch.where(x > 0, x * scale, (x * input_scale).expm1() * (alpha * scale))


@_for_float64(aten.selu.default)
def selu(x: Tensor) -> Tensor:
    return elu(x, 1.6732632423543772, 1.0507009873554805, 1.0)


@_for_float64(aten.celu.default)
def celu(x: Tensor, alpha: float) -> Tensor:
    return elu(x, alpha, 1.0, 1 / alpha)


@_for_float64(aten.leaky_relu.default)
def leaky_relu(x: Tensor, slope: float) -> Tensor:
    return torch.where(x > 0, x, x * slope)


@_for_float64(aten.hardsigmoid.default)
def hardsigmoid(x: Tensor) -> Tensor:
    return (x + 3).clamp(0.0, 6.0) / 6


@_for_float64(aten.hardswish.default)
def hardswish(x: Tensor) -> Tensor:
    return x * (x + 3).clamp(0.0, 6.0) / 6


@_for_float64(aten.mish.default)
def mish(x: Tensor) -> Tensor:
    return x * torch.nn.functional.softplus(x, threshold=1000).tanh()


@_for_float64(aten.hardtanh.default)
def hardtanh(x: Tensor, low: float, high: float) -> Tensor:
    return x.clamp(float(low), float(high))


@_for_float64(aten.gelu.default)
def gelu(x: Tensor, *, approximate: str) -> Tensor:
    if approximate == "tanh":
        return x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())
    return x * torch.special.ndtr(x)


@_for_float64(aten.prelu.default)
def prelu(x: Tensor, slopes: Tensor) -> Tensor:
    along_channels = slopes.reshape(-1, *[1] * (x.dim() - 2)) if x.dim() else slopes.reshape(())
    return torch.where(x > 0, x, x * along_channels)


@_for_float64(aten.fill.Scalar)
def fill(x: Tensor, value: Any) -> Tensor:
    return torch.full_like(x, value)


@_for_float64(aten.addcmul.default)
def addcmul(x: Tensor, a: Tensor, b: Tensor, *, value: Any) -> Tensor:
    return x + value * a * b


@_for_float64(aten.addcdiv.default)
def addcdiv(x: Tensor, a: Tensor, b: Tensor, *, value: Any) -> Tensor:
    return x + value * a / b


def _add_product(
    multiply: Callable[..., Tensor], x: Tensor, a: Tensor, b: Tensor, *, beta: Any, alpha: Any
) -> Any:
    if beta == alpha == 1:
        return NotImplemented
    return multiply(a, b) * alpha + (x * beta if beta else 0)


_for_float64(aten.addmm.default)(functools.partial(_add_product, torch.mm))
_for_float64(aten.addmv.default)(functools.partial(_add_product, torch.mv))
_for_float64(aten.addbmm.default)(functools.partial(_add_product, lambda a, b: a.bmm(b).sum(0)))
