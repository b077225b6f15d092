"""Operators that draw random numbers."""

from typing import Any

import torch
from torch import Tensor

from opferry.exporter.registry import decomposition

aten = torch.ops.aten


@decomposition(aten.multinomial.default)
def multinomial(weights: Tensor, count: int, replacement: bool, *, generator: Any) -> Any:
    """Without replacement: the first arrivals of a race in which each weight is a speed."""
    if replacement or (isinstance(count, int) and count == 1):
        return NotImplemented
    times = -torch.rand_like(weights, dtype=torch.float64).clamp(min=1e-30).log()
    return torch.where(weights > 0, weights / times, -1).topk(count).indices


@decomposition(aten.native_dropout.default)
def dropout_of_everything(x: Tensor, p: float, train: bool | None) -> Any:
    if train is False or p != 1:
        return NotImplemented
    return x * 0, torch.zeros_like(x, dtype=torch.bool)
