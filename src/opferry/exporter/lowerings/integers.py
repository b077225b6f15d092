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
