"""Variance, standard deviation and covariance, from the distances to the mean.

Far from zero, a float32 mean is rounded by more than such data may spread. The mean of the
distances is that error, and taking its square from the result cancels it.

PyTorch squares in float64, so data whose squares would leave float32's range is scaled first.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from opferry.exporter.ops.elementwise.formulas import any_of
from opferry.exporter.registry import Axes, aten, capture_patch, natively, translation
from opferry.graph.builder import (
    DOUBLE,
    FLOAT,
    Traced,
    as_traced,
    constant,
    guarded,
    listed,
    native,
    op,
    widened,
)
from opferry.graph.sums import Reduction, count

Mean = Callable[[Reduction, Traced], Traced]


def _moments(
    root: bool, with_mean: bool, x: Traced, dim: Axes, *, correction: Any, keepdim: bool
) -> Any:
    wide = widened(x) if x.rank else op.Reshape(widened(x), [1])
    axes = sorted(axis % x.rank for axis in dim or range(x.rank)) if x.rank else [0]
    keep = int(keepdim and x.rank > 0)
    factor = _unbiasing(x, axes, 1 if correction is None else correction, wide)

    def moments(mean: Mean, unit: Traced | None = None) -> list[Traced]:
        def restored(y: Traced) -> Traced:
            return y if unit is None else y * (unit if keep else op.Squeeze(unit, axes))

        scaled = wide if unit is None else wide / unit
        centre = mean(Reduction("ReduceMean", axes, 1), scaled)
        distances, last = scaled - centre, Reduction("ReduceMean", axes, keep)
        drift = mean(last, distances)
        variance = abs(mean(last, distances * distances) - drift * drift)
        variance = variance if correction == 0 else variance * factor
        spread = restored(op.Sqrt(variance) if root else restored(variance))
        if not with_mean:
            return [spread]
        return [spread, restored((centre if keep else op.Squeeze(centre, axes)) + drift)]

    def in_range(mean: Mean) -> list[Traced]:
        results = moments(mean)
        if x.dtype not in (FLOAT, ir.DataType.BFLOAT16):
            return results
        is_usual = (results[0] > (1e-15 if root else 1e-30)) & (results[0] < math.inf)
        return listed(guarded(any_of(~is_usual), lambda: rescaled(mean), lambda: results))

    def rescaled(mean: Mean = Reduction.plain) -> list[Traced]:
        return moments(mean, _unit(wide, axes))

    terms = count(x, axes) if x.rank else 1
    if isinstance(terms, int) or wide.dtype == DOUBLE:
        results = in_range(Reduction.plain)
    else:  # One guard for all three means, which a later pass adds in blocks on its careful side.
        is_rare = (terms > Reduction("ReduceMean", axes, 1).limit(x)) | (terms < 1)
        results = listed(guarded(is_rare, rescaled, lambda: in_range(Reduction.short)))
    return [each.to(x.dtype) for each in results] if with_mean else results[0].to(x.dtype)


def _unit(x: Traced, axes: list[int]) -> Traced:
    """A power of two near the mean magnitude. It lies nearer to 1, so that float16 holds it too."""
    size = op.Clip(Reduction("ReduceMean", axes, 1).short(abs(x)), 1e-37, 1e37)
    return op.Pow(constant(2, FLOAT), op.Round(op.Log(size) * (0.9 / math.log(2))))


def _unbiasing(x: Traced, axes: list[int], correction: float | Traced, like: Traced) -> Traced:
    """``n / max(n - correction, 0)``, in a form that stays 1 where float16 cannot hold ``n``."""
    # Neither ReduceProd nor Reshape, after which quant_pre_process cannot infer a shape.
    length = count(x, axes) if x.rank else 1
    terms = constant(length) if isinstance(length, int) else op.Squeeze(length, [0])
    lost = as_traced(correction, like.dtype)
    return lost / op.Max(terms.to(like.dtype) - lost, 0) + 1


def _natively(
    root: bool, with_mean: bool, x: Traced, dim: Axes, *, correction: object, keepdim: bool
) -> Any:
    correction = 1 if correction is None else correction
    # The attribute is a float32 constant.
    if not isinstance(correction, int | float) or float(np.float32(correction)) != correction:
        return NotImplemented
    wide, axes = widened(x), {"axes": list(dim)} if dim and x.rank else {}
    attributes = {"keepdims": keepdim, "correction": float(correction), "root": root}
    spread, mean = native("Variance", [wide], [wide.dtype] * 2, **attributes, **axes)
    return (spread.to(x.dtype), mean.to(x.dtype)) if with_mean else spread.to(x.dtype)


for _name in ("var", "std", "var_mean", "std_mean"):
    _operator, _kind = getattr(aten, _name).correction, ("std" in _name, "mean" in _name)
    translation(_operator)(functools.partial(_moments, *_kind))
    natively(_operator)(functools.partial(_natively, *_kind))


def _wide_rows(x: Tensor) -> Tensor:
    return torch.atleast_2d(x).to(torch.promote_types(x.dtype, torch.float64))


@capture_patch(torch.cov, Tensor.cov)
def _cov(
    input: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Any:
    """PyTorch reads the values here, and in ``corrcoef``, only to raise an error."""
    given = [each for each in (fweights, aweights) if each is not None]
    if input.dim() > 2 or any(each.dim() > 1 for each in given):
        return NotImplemented
    dtype = torch.result_type(input, 1.0)
    rows = _wide_rows(input)
    weights = rows.new_ones(rows.shape[1], dtype=torch.float64)
    for each in given:
        weights = weights * torch.where(each < 0, torch.nan, each.double())
    total = weights.sum()
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    centred = rows - (rows * weights).sum(1, keepdim=True) / total
    products = centred @ (centred * weights).conj().T
    return (products / (total - lost).clamp(min=0)).to(dtype).squeeze()


@capture_patch(torch.corrcoef, Tensor.corrcoef)
def _corrcoef(input: Tensor) -> Any:
    if input.dim() > 2:
        return NotImplemented
    rows = _wide_rows(input)
    centred = rows - rows.mean(1, keepdim=True)
    units = centred / torch.linalg.vector_norm(centred, dim=1, keepdim=True)
    products = units @ units.conj().T
    products = products if input.is_complex() else products.clamp(-1, 1)
    return products.to(torch.result_type(input, 1.0)).squeeze()
