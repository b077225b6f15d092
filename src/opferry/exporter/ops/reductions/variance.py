"""Variance and standard deviation, from the distances to the mean.

Far from zero, a float32 mean is rounded by more than such data may spread. The mean of the
distances is that error, and taking its square from the result cancels it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opferry.exporter.registry import translation
from opferry.graph.builder import DOUBLE, Traced, constant, guarded, op, widened
from opferry.graph.sums import Reduction, count

aten = torch.ops.aten


def _moments(
    root: bool,
    with_mean: bool,
    x: Traced,
    dim: Sequence[int] | None,
    *,
    correction: Any,
    keepdim: bool,
) -> Any:
    wide = widened(x) if x.rank else op.Reshape(widened(x), [1])
    axes = sorted(axis % x.rank for axis in dim or range(x.rank)) if x.rank else [0]
    keep = int(keepdim and x.rank > 0)

    def moments(mean: Callable[[Reduction, Traced], Traced]) -> list[Traced]:
        centre = mean(Reduction("ReduceMean", axes, 1), wide)
        distances, last = wide - centre, Reduction("ReduceMean", axes, keep)
        drift = mean(last, distances)
        variance = abs(mean(last, distances * distances) - drift * drift)
        if not with_mean:
            return [variance]
        return [variance, (centre if keep else op.Squeeze(centre, axes)) + drift]

    terms = count(x, axes) if x.rank else 1
    if isinstance(terms, int) or wide.dtype == DOUBLE:
        variance, *mean = moments(Reduction.plain)
    else:  # One guard for all three means, which a later pass adds in blocks on its careful side.
        is_rare = (terms > Reduction("ReduceMean", axes, 1).limit(x)) | (terms < 1)
        results = guarded(
            is_rare, lambda: moments(Reduction.plain), lambda: moments(Reduction.short)
        )
        variance, *mean = results if with_mean else [results]
    if correction != 0:
        variance = variance * _unbiasing(x, axes, 1 if correction is None else correction, wide)
    spread = (op.Sqrt(variance) if root else variance).to(x.dtype)
    return (spread, mean[0].to(x.dtype)) if with_mean else spread


def _unbiasing(x: Traced, axes: list[int], correction: Any, like: Traced) -> Traced:
    """``n / max(n - correction, 0)``, in a form that stays 1 where float16 cannot hold ``n``."""
    sizes = [x.shape[axis] for axis in axes] if x.shape else []
    # Not a ReduceProd, after which quant_pre_process cannot infer a shape.
    terms = constant(math.prod(size for size in sizes if isinstance(size, int)))
    for axis, size in zip(axes, sizes, strict=False):
        terms = terms if isinstance(size, int) else terms * x.size(axis)
    lost = (correction if isinstance(correction, Traced) else constant(correction)).to(like.dtype)
    return lost / op.Max(terms.to(like.dtype) - lost, 0) + 1


translation(aten.var.correction)(functools.partial(_moments, False, False))
translation(aten.std.correction)(functools.partial(_moments, True, False))
translation(aten.var_mean.correction)(functools.partial(_moments, False, True))
translation(aten.std_mean.correction)(functools.partial(_moments, True, True))
