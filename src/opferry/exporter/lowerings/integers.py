"""Integer division towards zero, which stock rounds to float32, and the shift operators."""

from typing import Any

import torch
from torch import Tensor

from opferry.exporter.lowerings._registry import lowering

aten = torch.ops.aten


@lowering(aten.div.Tensor_mode, aten.div.Scalar_mode)
def truncated_divide(a: Tensor, b: Any, *, rounding_mode: str | None) -> Any:
    if rounding_mode != "trunc" or torch.result_type(a, b).is_floating_point:
        return NotImplemented
    return (a - a.fmod(b)) // b


@lowering(aten.__lshift__.Tensor)
def shift_left(a: Tensor, b: Tensor) -> Tensor:
    return torch.bitwise_left_shift(a, b)


@lowering(aten.__rshift__.Tensor)
def shift_right(a: Tensor, b: Tensor) -> Tensor:
    return torch.bitwise_right_shift(a, b)


@lowering(aten.sum.dim_IntList)
def sum_of_longs(x: Tensor, dim: Any, keepdim: bool, *, dtype: torch.dtype | None) -> Any:
    """ONNX Runtime adds int64 as float64. That is exact for two million halves of an int64."""
    if x.dtype != torch.int64 or dtype not in (None, torch.int64):
        return NotImplemented
    high = x.div(2**32, rounding_mode="trunc")
    upper, lower = (half.double().sum(dim, keepdim).long() for half in (high, x - high * 2**32))
    return upper * 2**32 + lower


@lowering(aten.sum.default)
def sum_of_all_longs(x: Tensor, *, dtype: torch.dtype | None) -> Any:
    return sum_of_longs(x, None, False, dtype=dtype)
