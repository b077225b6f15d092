"""Operators that draw random numbers, in terms of uniform and normal draws."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opferry.exporter.registry import aten, decomposition

# A float32 draw has 24 bits. Up to this many integers, each gets a fair share of them.
_MOST_INTEGERS_IN_FLOAT32 = 2**18


def _uniform_like(x: Tensor) -> Tensor:
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    return torch.rand(x.shape, dtype=dtype, device=x.device)


@decomposition(aten.bernoulli.default)
def bernoulli(p: Tensor, *, generator: torch.Generator | None) -> Tensor:
    """ONNX's own ``Bernoulli`` is true with probability ``1 - p``, and two of them get merged."""
    return (_uniform_like(p) < p).to(p.dtype)


@decomposition(aten.bernoulli.p, aten.bernoulli.Tensor)
def bernoulli_like(x: Tensor, p: Tensor | float, *, generator: torch.Generator | None) -> Tensor:
    return (_uniform_like(x) < p).to(x.dtype)


@decomposition(aten.uniform.default)
def uniform(x: Tensor, low: float, high: float, *, generator: torch.Generator | None) -> Tensor:
    return (low + (high - low) * _uniform_like(x)).to(x.dtype)


@decomposition(aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor)
def normal(mean: Any, std: Tensor | float, *, generator: torch.Generator | None) -> Tensor:
    """The stock translations draw once for each mean, however many deviations there are."""
    return mean + std * torch.randn_like(mean + std)


@decomposition(aten.normal_functional.default)
def normal_like(x: Tensor, mean: float, std: float, *, generator: torch.Generator | None) -> Any:
    return NotImplemented if x.dim() else mean + std * torch.randn_like(x)


@decomposition(aten.randint.low, aten.randint.low_generator)
def integers(low: int, high: int, size: Sequence[int], *, dtype: object, **rest: Any) -> Tensor:
    """The stock translations round in float32, so that they skip integers and reach ``high``."""
    is_long = isinstance(high - low, int) and high - low > _MOST_INTEGERS_IN_FLOAT32
    wide = torch.float64 if is_long else torch.float32
    draws = torch.rand(size, dtype=wide, device=rest["device"])
    numbers = (draws * (high - low)).long() + low
    return numbers.to(dtype if isinstance(dtype, torch.dtype) else torch.int64)


@decomposition(aten.randint.default, aten.randint.generator)
def integers_below(high: int, size: Sequence[int], **options: Any) -> Tensor:
    return integers(0, high, size, **options)


@decomposition(aten.randint_like.default, aten.randint_like.low_dtype)
def integers_like(x: Tensor, *bounds: int, dtype: torch.dtype | None, **_: object) -> Tensor:
    low, high = (0, *bounds)[-2:]
    return integers(low, high, x.shape, dtype=dtype or x.dtype, device=x.device)


@decomposition(aten.randperm.default, aten.randperm.generator)
def permutation(count: int, *, dtype: torch.dtype | None, **rest: Any) -> Tensor:
    order = torch.rand(count, device=rest["device"]).argsort()
    return order.to(dtype) if isinstance(dtype, torch.dtype) else order


@decomposition(aten.multinomial.default)
def multinomial(weights: Tensor, count: int, replacement: bool, **_: object) -> Any:
    """Without replacement: the first arrivals of a race in which each weight is a speed."""
    is_one = isinstance(count, int) and count == 1
    if replacement and not is_one:
        return NotImplemented
    draws = _uniform_like(weights) if is_one else torch.rand_like(weights, dtype=torch.float64)
    speeds = weights / -draws.clamp(min=1e-30).log()
    return torch.where(weights > 0, speeds, -1).topk(count).indices


@decomposition(aten.native_dropout.default)
def dropout(x: Tensor, p: float, train: bool | None) -> Any:
    """Optimisers take ``Dropout`` for an ordinary node, and fold one whose input is constant."""
    if train is False:
        return NotImplemented
    kept = _uniform_like(x) >= p
    return x * kept * (0.0 if p == 1 else 1 / (1 - p)), kept
