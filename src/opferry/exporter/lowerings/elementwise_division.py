"""``%`` and ``//`` on floats, from the exact ``fmod``.

Stock takes the floor of the rounded quotient, so that ``1 // 0.1`` is 10 where PyTorch has 9.
"""

from typing import Any

import torch
from torch import Tensor

from opferry.exporter.lowerings._registry import lowering

aten = torch.ops.aten


def _divide(a: Any, b: Any, quotient: bool) -> Any:
    dtype, like = torch.result_type(a, b), a if isinstance(a, Tensor) else b
    if not dtype.is_floating_point:
        return NotImplemented
    wide = torch.promote_types(dtype, torch.float32)
    a, b = (x.to(wide) if torch.is_tensor(x) else like.new_full((), x, dtype=wide) for x in (a, b))
    rest = torch.fmod(a, b)
    wraps = (rest != 0) & ((rest < 0) != (b < 0))
    if not quotient:
        return torch.where(wraps, rest + b, rest).to(dtype)
    return torch.where(b == 0, a / b, ((a - rest) / b - wraps.to(wide)).round()).to(dtype)


@lowering(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(a: Any, b: Any) -> Any:
    return _divide(a, b, quotient=False)


@lowering(aten.floor_divide.default, aten.div.Tensor_mode, aten.div.Scalar_mode)
def floor_divide(a: Any, b: Any, *, rounding_mode: str | None = "floor") -> Any:
    return _divide(a, b, quotient=True) if rounding_mode == "floor" else NotImplemented
