"""Variance and standard deviation, in two passes in float64.

A float32 ``ReduceMean`` over a long axis loses the mean of data that sit far from zero, and the
squared deviations then measure that loss instead of the data.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from opferry.exporter.registry import decomposition

aten = torch.ops.aten


def _moments(
    x: Tensor, dim: Sequence[int] | None, correction: float | None, keepdim: bool
) -> tuple[Tensor, Tensor]:
    axes = list(dim or range(x.dim())) if x.dim() else []
    count = x.new_ones((), dtype=torch.float64)
    for axis in axes:
        count = count * x.shape[axis]
    wide = x.double()
    mean = wide.sum(axes, keepdim=True) / count
    deviation = wide - mean
    freedom = (count - (1 if correction is None else correction)).clamp(min=0)
    variance = (deviation * deviation).sum(axes, keepdim) / freedom
    return variance, mean if keepdim else mean.squeeze(axes)


@decomposition(aten.var.correction)
def var(x: Tensor, dim: Sequence[int] | None, *, correction: float | None, keepdim: bool) -> Tensor:
    return _moments(x, dim, correction, keepdim)[0].to(x.dtype)


@decomposition(aten.std.correction)
def std(x: Tensor, dim: Sequence[int] | None, *, correction: float | None, keepdim: bool) -> Tensor:
    return _moments(x, dim, correction, keepdim)[0].sqrt().to(x.dtype)


@decomposition(aten.var_mean.correction)
def var_mean(
    x: Tensor, dim: Sequence[int] | None, *, correction: float | None, keepdim: bool
) -> tuple[Tensor, Tensor]:
    variance, mean = _moments(x, dim, correction, keepdim)
    return variance.to(x.dtype), mean.to(x.dtype)


@decomposition(aten.std_mean.correction)
def std_mean(
    x: Tensor, dim: Sequence[int] | None, *, correction: float | None, keepdim: bool
) -> tuple[Tensor, Tensor]:
    variance, mean = _moments(x, dim, correction, keepdim)
    return variance.sqrt().to(x.dtype), mean.to(x.dtype)
