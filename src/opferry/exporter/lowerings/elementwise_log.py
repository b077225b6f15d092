"""Logarithms and exponentials that neither overflow nor lose a small argument."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from opferry.exporter.lowerings._formulas import finite, floating_type, formula, widened
from opferry.exporter.lowerings._nodes import DOUBLE, Traced, op
from opferry.exporter.lowerings._registry import translation

aten = torch.ops.aten


@formula(aten.log1p.default)
def log1p(x: Traced) -> Traced:
    # Take back what rounding added to 1 + x. It matters only here, and is zero at both ends.
    small = op.Clip(x, -0.5, 1)
    rounded = small + 1
    return op.Log(x + 1) - (rounded - 1 - small) / rounded


@formula(aten.expm1.default, aten.special_expm1.default)
def expm1(x: Traced) -> Traced:
    grown = op.Exp(x)
    # Away from zero the plain difference is the closer, and reaches -1 exactly.
    return op.Where(abs(x) > 1, grown - 1, op.Tanh(x / 2) * (grown + 1))


def _larger_and_gap(a: Traced, b: Traced) -> tuple[Traced, Traced]:
    larger = op.Max(a, b)
    return larger, op.Min(a, b) - finite(larger)  # Equal infinities must not give NaN.


def _log1p_exp(x: Traced) -> Traced:
    # ONNX Runtime's float32 Softplus is accurate. For float64 it takes log(1 + exp(x)) literally.
    return log1p(op.Exp(x)) if x.dtype == DOUBLE else op.Softplus(x)


@formula(aten.logaddexp.default)
def logaddexp(a: Traced, b: Traced) -> Traced:
    larger, gap = _larger_and_gap(a, b)
    return larger + log1p(op.Exp(gap))


@formula(aten.logaddexp2.default, in_float64=True)
def logaddexp2(a: Traced, b: Traced, tolerance: float) -> Traced:
    # In float32, the exponential would magnify the rounding of the change of base.
    larger, gap = _larger_and_gap(a, b)
    return larger + log1p(op.Exp(gap * math.log(2))) / math.log(2)


@translation(aten.logsumexp.default)
def logsumexp(x: Traced, dim: Sequence[int], keepdim: bool) -> Traced:
    # ONNX Runtime's ReduceLogSumExp shifts by zero once it has met -inf, and underflows.
    dtype = floating_type(x)
    if not x.rank:
        return x.to(dtype)
    wide, axes = widened(x.to(dtype)), [axis % x.rank for axis in dim or range(x.rank)]
    peak = op.ReduceMax(wide, axes)
    shift = op.Where(op.IsInf(peak), 0, peak)
    total = op.Log(op.ReduceSum(op.Exp(wide - shift), axes)) + shift
    return (total if keepdim else op.Squeeze(total, axes)).to(dtype)


@formula(aten.log_sigmoid.default)
def log_sigmoid(x: Traced) -> Traced:
    return op.Min(x, 0) - _log1p_exp(-abs(x))


@translation(aten.softplus.default)
def softplus(x: Traced, beta: float, threshold: float) -> Any:
    if x.dtype != DOUBLE:
        return NotImplemented
    scaled = x * beta
    smooth = (op.Max(scaled, 0) + _log1p_exp(-abs(scaled))) / beta
    return op.Where(scaled > threshold, x, smooth)
