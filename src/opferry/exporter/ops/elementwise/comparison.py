"""The larger or smaller of two values, and whether two tensors are equal."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opferry.exporter.registry import capture_patch, decomposition

aten = torch.ops.aten


def _skipping_nan(a: Tensor, b: Tensor, largest: bool) -> Tensor:
    dtype = torch.result_type(a, b)
    a, b = a.to(dtype), b.to(dtype)
    if dtype == torch.bool:
        return a | b if largest else a & b
    if dtype.is_floating_point:
        return torch.where((b > a if largest else b < a) | a.isnan(), b, a)
    return torch.maximum(a, b) if largest else torch.minimum(a, b)


decomposition(aten.fmax.default)(functools.partial(_skipping_nan, largest=True))
decomposition(aten.fmin.default)(functools.partial(_skipping_nan, largest=False))


@decomposition(aten.clamp.default)
def clamp(x: Tensor, low: Any, high: Any) -> Any:
    """Stock fails on one whole and one fractional bound, as in ``clamp(1e-6, 1)``."""
    if low is None or high is None or isinstance(low, float) == isinstance(high, float):
        return NotImplemented
    return x.to(torch.result_type(x, 1.0)).clamp_min(low).clamp_max(high)


@capture_patch(torch.allclose, Tensor.allclose)
def _allclose(*args: Any, **kwargs: Any) -> Any:
    return torch.isclose(*args, **kwargs).all().item()


@capture_patch(torch.equal, Tensor.equal)
def _equal(input: Tensor, other: Tensor) -> Any:
    pairs = list(zip(input.shape, other.shape, strict=False))
    if input.dim() != other.dim() or any(statically_known_true(a != b) for a, b in pairs):
        return input.new_zeros((), dtype=torch.bool).item()
    if all(statically_known_true(a == b) for a, b in pairs):
        return (input == other).all().item()
    return NotImplemented


# What ``torch._check_tensor_all`` asks.
decomposition(aten._is_all_true.default)(torch.all)
decomposition(aten._is_any_true.default)(torch.any)
