"""Logarithms and exponentials that neither overflow nor lose a small argument."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from opferry.exporter.ops.elementwise.formulas import finite, formula
from opferry.exporter.registry import aten, decomposition, for_float64
from opferry.graph.builder import Traced, constant, op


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


@formula(aten.logaddexp.default)
def logaddexp(a: Traced, b: Traced) -> Traced:
    larger, gap = _larger_and_gap(a, b)
    return larger + log1p(op.Exp(gap))


@formula(aten.logaddexp2.default)
def logaddexp2(a: Traced, b: Traced) -> Traced:
    larger, gap = _larger_and_gap(a, b)
    # An exponential would magnify the rounding of the change of base.
    return larger + log1p(op.Pow(constant(2, gap.dtype), gap)) / math.log(2)


def _whole_at_powers(x: Tensor, base: int) -> Tensor:
    """The quotient alone can fall just short of a whole number, which ``floor`` then misses."""
    quotient = x.log() / math.log(base)
    whole = quotient.round()
    return torch.where(torch.pow(x.new_full((), base), whole) == x, whole, quotient)


for_float64(aten.log2.default)(functools.partial(_whole_at_powers, base=2))
for_float64(aten.log10.default)(functools.partial(_whole_at_powers, base=10))


@formula(aten.xlogy.Tensor, aten.xlogy.Scalar_Self, aten.xlogy.Scalar_Other)
def xlogy(x: Traced, y: Traced) -> Traced:
    return op.Where(op.Equal(x, 0) & ~op.IsNaN(y), 0, x * op.Log(y))


@decomposition(aten.logit.default)
def logit(x: Tensor, eps: float | None) -> Any:
    if eps is None:
        return NotImplemented
    if eps < 0:  # PyTorch then does not clamp.
        return x.logit()
    x = x.to(torch.result_type(x, 1.0))
    return torch.where(x < eps, eps, x.clamp_max(1 - eps)).logit()
