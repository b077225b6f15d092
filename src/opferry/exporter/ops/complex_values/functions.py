"""Elementwise functions. The inverse ones follow Kahan, so that a zero's sign picks the branch."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opferry.compat.operators import OpOverload
from opferry.exporter.ops.complex_values.pairs import is_complex, pair, parts, widened
from opferry.exporter.registry import aten, complex_rule

_MOST_SQUARINGS = 6


def _formula(target: OpOverload) -> Callable[[Callable[[Tensor, Tensor], Any]], Any]:
    """The function gets the two parts, and returns two parts or a real result."""

    def decorate(function: Callable[[Tensor, Tensor], Any]) -> Any:
        @complex_rule(target)
        def rule(z: Tensor) -> Tensor:
            result = function(*parts(z))
            return pair(*result) if isinstance(result, tuple) else result

        return function

    return decorate


def _turned(function: Callable[[Tensor, Tensor], Any], a: Tensor, b: Tensor) -> Any:
    """``-i f(iz)``, which takes an odd circular function to its hyperbolic twin and back."""
    real, imag = function(-b, a)
    return imag, -real


_formula(aten.abs.default)(torch.hypot)
_formula(aten.angle.default)(lambda a, b: torch.atan2(b, a))
_formula(aten.isnan.default)(lambda a, b: a.isnan() | b.isnan())
_formula(aten.isinf.default)(lambda a, b: a.isinf() | b.isinf())
_formula(aten.isfinite.default)(lambda a, b: a.isfinite() & b.isfinite())
_formula(aten.sin.default)(lambda a, b: (a.sin() * b.cosh(), a.cos() * b.sinh()))
_formula(aten.cos.default)(lambda a, b: (a.cos() * b.cosh(), -(a.sin() * b.sinh())))
_formula(aten.sinh.default)(lambda a, b: (a.sinh() * b.cos(), a.cosh() * b.sin()))
_formula(aten.cosh.default)(lambda a, b: (a.cosh() * b.cos(), a.sinh() * b.sin()))
_formula(aten.log.default)(lambda a, b: (a.hypot(b).log(), torch.atan2(b, a)))
complex_rule(aten.log2.default)(lambda z: z.log() / math.log(2))
complex_rule(aten.log10.default)(lambda z: z.log() / math.log(10))
complex_rule(aten.exp2.default)(lambda z: (z * math.log(2)).exp())
complex_rule(aten.rsqrt.default)(lambda z: z.sqrt().reciprocal())
complex_rule(aten.sigmoid.default)(lambda z: (1 + (-z).exp()).reciprocal())
complex_rule(aten.polar.default)(lambda size, angle: pair(size * angle.cos(), size * angle.sin()))
complex_rule(aten.lerp.Tensor, aten.lerp.Scalar)(lambda z, w, share: z + share * (w - z))
complex_rule(aten.logaddexp.default)(lambda z, w: _log_add_exp(*torch.broadcast_tensors(z, w)))
complex_rule(aten.addcmul.default)(lambda z, u, v, *, value: z + u * v * value)
complex_rule(aten.addcdiv.default)(lambda z, u, v, *, value: z + u / v * value)


def _log_add_exp(z: Tensor, w: Tensor) -> Tensor:
    is_first = parts(z)[0] > parts(w)[0]
    larger, smaller = torch.where(is_first, z, w), torch.where(is_first, w, z)
    return larger + (smaller - larger).exp().log1p()


@complex_rule(aten.div.Tensor, aten.div.Scalar, aten.true_divide.Tensor, aten.true_divide.Scalar)
def divide(z: Any, w: Tensor | complex) -> Tensor:
    """Smith's method, in which no square can overflow or vanish."""
    (a, b), (c, d) = parts(z), parts(w)
    if not is_complex(w):
        return pair(a / w, b / w)
    if not isinstance(w, Tensor):
        return z * (1 / w) if w else pair(a / 0.0, b / 0.0)
    is_steep = c.abs() < d.abs()
    large, small = torch.where(is_steep, d, c), torch.where(is_steep, c, d)
    slope = torch.where(large == 0, 0, small / large)
    across, along = torch.where(is_steep, slope, 1), torch.where(is_steep, 1, slope)
    size = large + small * slope
    return pair((a * across + b * along) / size, (b * across - a * along) / size)


complex_rule(aten.reciprocal.default)(functools.partial(divide, 1))
complex_rule(aten.div.Tensor_mode, aten.div.Scalar_mode)(lambda z, w, **_: divide(z, w))


@_formula(aten.sgn.default)
def sgn(a: Tensor, b: Tensor) -> Any:
    size = a.hypot(b)
    size = torch.where(size == 0, 1, size)
    return a / size, b / size


@_formula(aten.exp.default)
def exp(a: Tensor, b: Tensor) -> Any:
    size = a.exp()
    return size * b.cos(), size * b.sin()


@_formula(aten.expm1.default)
def expm1(a: Tensor, b: Tensor) -> Any:
    return a.expm1() * b.cos() - 2 * (b / 2).sin().square(), a.exp() * b.sin()


@_formula(aten.log1p.default)
def log1p(a: Tensor, b: Tensor) -> Any:
    near = (a * (2 + a) + b * b).log1p() / 2
    return torch.where(a.abs() + b.abs() < 0.5, near, (1 + a).hypot(b).log()), torch.atan2(b, 1 + a)


@_formula(aten.sqrt.default)
def sqrt(a: Tensor, b: Tensor) -> Any:
    large = (a.abs() / 2 + a.hypot(b) / 2).sqrt()
    small = torch.where(large == 0, 0, b.abs() / (2 * large))
    return torch.where(a < 0, small, large), torch.where(a < 0, large, small).copysign(b)


@_formula(aten.tanh.default)
def tanh(a: Tensor, b: Tensor) -> Any:
    slope, damping = a.tanh(), a.cosh().square().reciprocal()
    size = slope.square() + b.cos().square() * damping
    return slope / size, b.sin() * b.cos() * damping / size


@_formula(aten.asin.default)
def asin(a: Tensor, b: Tensor) -> Any:
    (p, q), (r, s) = sqrt(1 - a, -b), sqrt(1 + a, b)
    return torch.atan2(a, p * r - q * s), (p * s - q * r).asinh()


@_formula(aten.acos.default)
def acos(a: Tensor, b: Tensor) -> Any:
    (p, q), (r, s) = sqrt(1 - a, -b), sqrt(1 + a, b)
    return 2 * torch.atan2(p, r), (q * r - p * s).asinh()


@_formula(aten.acosh.default)
def acosh(a: Tensor, b: Tensor) -> Any:
    (p, q), (r, s) = sqrt(a - 1, b), sqrt(a + 1, b)
    return (p * r + q * s).asinh(), 2 * torch.atan2(q, r)


@_formula(aten.atanh.default)
def atanh(a: Tensor, b: Tensor) -> Any:
    (p, q), (r, s) = log1p(a, b), log1p(-a, -b)
    return (p - r) / 2, (q - s) / 2


for _target, _twin in ((aten.tan, tanh), (aten.asinh, asin), (aten.atan, atanh)):
    _formula(_target.default)(functools.partial(_turned, _twin))


def _whole_power(z: Tensor, count: int) -> Tensor:
    if count < 2:
        return z.clone() if count else torch.ones_like(z)
    even = _whole_power(z * z, count // 2)
    return even * z if count % 2 else even


@complex_rule(aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar)
def power(z: Any, w: Tensor | complex) -> Tensor:
    dtype = torch.result_type(z, w)
    if isinstance(w, int | float) and w == 0.5:
        return z.sqrt()
    if isinstance(w, int | float) and abs(w) <= 2**_MOST_SQUARINGS and w == int(w):
        whole = _whole_power(z, abs(int(w)))
        return whole.reciprocal() if w < 0 else whole
    z, w = (x if torch.is_tensor(x) else torch.full((), x, dtype=torch.complex128) for x in (z, w))
    # The exponent multiplies the rounding error of the logarithm.
    general = (widened(z).log() * widened(w)).exp()
    vanishes = (z == 0) & (parts(w)[0] > 0)
    return torch.where(w == 0, 1, torch.where(vanishes, 0, general)).to(dtype)


@complex_rule(aten.eq.Tensor, aten.eq.Scalar)
def equal(z: Tensor, w: Tensor | complex) -> Tensor:
    (a, b), (c, d) = parts(z), parts(w)
    return (a == c) & (b == d)


complex_rule(aten.ne.Tensor, aten.ne.Scalar)(lambda z, w: ~equal(z, w))


@complex_rule(aten.isclose.default)
def isclose(z: Tensor, w: Tensor, rtol: float, atol: float, equal_nan: bool) -> Tensor:
    distance = (z - w).abs()
    is_close = (z == w) | (distance.isfinite() & (distance <= atol + rtol * w.abs()))
    return is_close | (z.isnan() & w.isnan()) if equal_nan else is_close


def _on_truth(target: OpOverload, *args: object, **kwargs: object) -> Tensor:
    return target(*(x != 0 if torch.is_tensor(x) else x for x in args), **kwargs)


for _target in (
    *(aten.logical_not, aten.logical_and, aten.logical_or, aten.logical_xor),
    *(aten.nonzero, aten.nonzero_static, aten.any, aten.all),
):
    for _name in {"default", "dim", "dims"} & set(_target.overloads()):
        _overload = getattr(_target, _name)
        complex_rule(_overload)(functools.partial(_on_truth, _overload))
