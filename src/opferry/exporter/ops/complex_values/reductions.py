"""Reductions that are not linear."""

import functools
from typing import Any

import torch
from torch import Tensor

from opferry.exporter.ops.complex_values.pairs import pair, parts, widened
from opferry.exporter.registry import complex_rule

aten = torch.ops.aten


def _multiply(multiply: Any, add: Any, z: Tensor, *args: Any, dtype: torch.dtype | None) -> Tensor:
    """Sizes multiply and angles add. In float64, so that a long sum of angles keeps its digits."""
    dtype = dtype or z.dtype
    if not dtype.is_complex:
        return multiply(z.to(dtype), *args)
    wide = widened(z)
    return torch.polar(multiply(wide.abs(), *args), add(wide.angle(), *args)).to(dtype)


complex_rule(aten.prod.default, aten.prod.dim_int)(
    functools.partial(_multiply, torch.prod, torch.sum)
)
complex_rule(aten.cumprod.default)(functools.partial(_multiply, torch.cumprod, torch.cumsum))


@complex_rule(aten.var_mean.correction)
def var_mean(z: Tensor, dim: Any, **options: Any) -> tuple[Tensor, Tensor]:
    (first, a), (second, b) = (aten.var_mean.correction(x, dim, **options) for x in parts(z))
    return first + second, pair(a, b)


@complex_rule(aten.std_mean.correction)
def std_mean(z: Tensor, dim: Any, **options: Any) -> tuple[Tensor, Tensor]:
    variance, mean = var_mean(z, dim, **options)
    return variance.sqrt(), mean


complex_rule(aten.var.correction)(lambda z, dim, **options: var_mean(z, dim, **options)[0])
complex_rule(aten.std.correction)(lambda z, dim, **options: std_mean(z, dim, **options)[0])


@complex_rule(aten.logsumexp.default)
def logsumexp(z: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    shift = parts(z)[0].logsumexp(dim, keepdim=True).nan_to_num(0.0, 0.0, 0.0)
    total = (z - shift).exp().sum(dim, keepdim=True).log() + shift
    return total if keepdim else total.squeeze(dim)


@complex_rule(aten.linalg_vector_norm.default)
def vector_norm(z: Tensor, order: float, dim: Any, keepdim: bool, *, dtype: Any) -> Tensor:
    return torch.linalg.vector_norm(z.to(dtype or z.dtype).abs(), order, dim, keepdim)
