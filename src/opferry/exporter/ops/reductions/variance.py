"""Variance and standard deviation, from the distances to the mean.

Far from zero, a float32 mean is rounded by more than such data may spread. The mean of the
distances is that error, and taking its square from the result cancels it.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from opferry.exporter.registry import translation
from opferry.graph.builder import Traced, constant, op, widened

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
    centre = op.ReduceMean(wide, axes)
    distances = wide - centre
    drift = op.ReduceMean(distances, axes, keepdims=keep)
    variance = abs(op.ReduceMean(distances * distances, axes, keepdims=keep) - drift * drift)
    if correction != 0:
        variance = variance * _unbiasing(x, axes, 1 if correction is None else correction, wide)
    spread = (op.Sqrt(variance) if root else variance).to(x.dtype)
    if not with_mean:
        return spread
    return spread, ((centre if keep else op.Squeeze(centre, axes)) + drift).to(x.dtype)


def _unbiasing(x: Traced, axes: list[int], correction: Any, like: Traced) -> Traced:
    """``n / max(n - correction, 0)``, in a form that stays 1 where float16 cannot hold ``n``."""
    sizes = [x.shape[axis] for axis in axes] if x.shape else []
    # Not a ReduceProd, after which quant_pre_process cannot infer a shape.
    count = constant(math.prod(size for size in sizes if isinstance(size, int)))
    for axis, size in zip(axes, sizes, strict=False):
        count = count if isinstance(size, int) else count * x.size(axis)
    lost = (correction if isinstance(correction, Traced) else constant(correction)).to(like.dtype)
    return lost / op.Max(count.to(like.dtype) - lost, 0) + 1


translation(aten.var.correction)(functools.partial(_moments, False, False))
translation(aten.std.correction)(functools.partial(_moments, True, False))
translation(aten.var_mean.correction)(functools.partial(_moments, False, True))
translation(aten.std_mean.correction)(functools.partial(_moments, True, True))
