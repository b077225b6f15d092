"""``var`` and ``std``, with or without the mean."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opferry.exporter.ops.native.node import native
from opferry.exporter.registry import aten, decomposition, primitive
from opferry.graph.builder import Traced


def _like_moments(x: Tensor, axes: list[int], keepdim: bool, *_: Any) -> tuple[Tensor, Tensor]:
    return x.sum(axes, keepdim), x.sum(axes, keepdim)


@primitive(
    "(Tensor x, int[] axes, bool keepdim, float correction, bool root) -> (Tensor, Tensor)",
    _like_moments,
)
def _native_variance(
    x: Traced, axes: list[int], keepdim: bool, correction: float, root: bool
) -> list[Traced]:
    attributes = {"keepdims": int(keepdim), "correction": float(correction), "root": int(root)}
    listed = {"axes": axes} if axes else {}
    return native("Variance", [x], [x.dtype, x.dtype], **attributes, **listed)


def _moments(
    root: bool,
    with_mean: bool,
    x: Tensor,
    dim: Sequence[int] | None,
    *,
    correction: float | None,
    keepdim: bool,
) -> Any:
    correction = 1 if correction is None else correction
    # The attribute is a float32 constant.
    if not isinstance(correction, int | float) or float(np.float32(correction)) != correction:
        return NotImplemented
    wide = x if x.dtype == torch.float64 else x.float()
    axes = list(dim or ()) if x.dim() else []
    spread, mean = _native_variance(wide, axes, keepdim, correction, root)
    return (spread.to(x.dtype), mean.to(x.dtype)) if with_mean else spread.to(x.dtype)


decomposition(aten.var.correction, native=True)(functools.partial(_moments, False, False))
decomposition(aten.std.correction, native=True)(functools.partial(_moments, True, False))
decomposition(aten.var_mean.correction, native=True)(functools.partial(_moments, False, True))
decomposition(aten.std_mean.correction, native=True)(functools.partial(_moments, True, True))
