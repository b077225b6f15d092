"""Products, and the reductions that are not linear.

An operator that is linear in each factor is a sum of real products of the factors' parts.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opferry.exporter.ops.complex_values.pairs import is_complex, pair, parts, widened
from opferry.exporter.ops.linalg.products import add_product
from opferry.exporter.registry import aten, complex_rule

#: An operator on real tensors.
Real = Callable[..., Tensor]


def product(multiply: Real, *factors: Tensor | complex) -> Tensor:
    """A real factor has one part, so it costs two real products and not four."""
    choices = [list(enumerate(parts(x))) if is_complex(x) else [(0, x)] for x in factors]
    sums: list[Any] = [None, None]
    for choice in itertools.product(*choices):
        power, term = sum(index for index, _ in choice), multiply(*(x for _, x in choice))
        total, is_negative = sums[power % 2], power % 4 > 1
        sums[power % 2] = term if total is None else total - term if is_negative else total + term
    return pair(*sums)


def _bilinear(target: Real, z: Tensor, w: Tensor, *args: object, **kwargs: object) -> Tensor:
    return product(lambda a, b: target(a, b, *args, **kwargs), z, w)


def _convolve(target: Real, z: Tensor, w: Tensor, bias: Tensor | None, *args: object) -> Tensor:
    result = _bilinear(target, z, w, None, *args)
    return result if bias is None else result + bias.view(-1, *[1] * (w.dim() - 2))


complex_rule(aten.mul.Tensor, aten.mul.Scalar)(functools.partial(product, operator.mul))
for _packet in (aten.mm, aten.bmm, aten.mv, aten.dot, aten.matmul, aten.linalg_cross):
    complex_rule(_packet.default)(functools.partial(_bilinear, _packet.default))
for _packet in (aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution):
    complex_rule(_packet.default)(functools.partial(_convolve, _packet.default))
for _packet, _multiply in (
    (aten.addmm, torch.mm),
    (aten.addmv, torch.mv),
    (aten.addr, torch.outer),
    (aten.baddbmm, torch.bmm),
    (aten.addbmm, lambda a, b: a.bmm(b).sum(0)),
):
    complex_rule(_packet.default)(functools.partial(add_product, _multiply))


@complex_rule(aten.vdot.default)
def vdot(z: Tensor, w: Tensor) -> Tensor:
    return product(torch.dot, z.conj_physical(), w)


@complex_rule(aten.einsum.default)
def einsum(equation: str, operands: Sequence[Tensor], *, path: object) -> Any:
    if len(operands) > 3:
        return NotImplemented  # The count of terms doubles with each. PyTorch goes by pairs.
    return product(lambda *factors: torch.einsum(equation, factors), *operands)


def _in_polar_form(multiply: Real, add: Real, z: Tensor, *args: object, dtype: Any) -> Tensor:
    """Sizes multiply and angles add. In float64, so that a long sum of angles keeps its digits."""
    dtype = dtype or z.dtype
    if not dtype.is_complex:
        return multiply(z.to(dtype), *args)
    wide = widened(z)
    return torch.polar(multiply(wide.abs(), *args), add(wide.angle(), *args)).to(dtype)


complex_rule(aten.prod.default, aten.prod.dim_int)(
    functools.partial(_in_polar_form, torch.prod, torch.sum)
)
complex_rule(aten.cumprod.default)(functools.partial(_in_polar_form, torch.cumprod, torch.cumsum))


@complex_rule(aten.var_mean.correction)
def var_mean(z: Tensor, dim: Sequence[int] | None, **options: object) -> tuple[Tensor, Tensor]:
    (first, a), (second, b) = (aten.var_mean.correction(x, dim, **options) for x in parts(z))
    return first + second, pair(a, b)


@complex_rule(aten.std_mean.correction)
def std_mean(z: Tensor, dim: Sequence[int] | None, **options: object) -> tuple[Tensor, Tensor]:
    variance, mean = var_mean(z, dim, **options)
    return variance.sqrt(), mean


complex_rule(aten.var.correction)(lambda z, dim, **options: var_mean(z, dim, **options)[0])
complex_rule(aten.std.correction)(lambda z, dim, **options: std_mean(z, dim, **options)[0])


@complex_rule(aten.linalg_vector_norm.default)
def vector_norm(
    z: Tensor, order: float, dim: Sequence[int] | None, keepdim: bool, *, dtype: torch.dtype | None
) -> Tensor:
    return torch.linalg.vector_norm(z.to(dtype or z.dtype).abs(), order, dim, keepdim)
