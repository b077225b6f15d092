"""Operators that stock handles only when a length, a shift or a count is a fixed number."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import SymInt, Tensor

from opferry.exporter.lowerings._registry import lowering, stand_in

aten = torch.ops.aten


def _pieces(x: Tensor, dim: int, starts: Sequence[Any]) -> list[Tensor]:
    return [aten.slice(x, dim, *ends) for ends in itertools.pairwise([*starts, None])]


@lowering(aten.split.Tensor, aten.unsafe_split.Tensor)
def split(x: Tensor, size: Any, dim: int) -> Any:
    """As from ``chunk`` along a dynamic axis, on which onnxscript's optimiser fails."""
    if not isinstance(size, SymInt):
        return NotImplemented
    count = int((x.shape[dim] + size - 1) // size)
    return _pieces(x, dim, [place * size for place in range(count)])


@stand_in(torch.tensor_split, Tensor.tensor_split)
def _tensor_split(input: Tensor, sections: Any = None, dim: int = 0, **others: Any) -> Any:
    """PyTorch's own decomposition keeps the remainder that the example had."""
    length = input.shape[dim]
    if not (isinstance(length, SymInt) and isinstance(sections, int) and sections > 0):
        return NotImplemented
    sizes = [(length + later) // sections for later in reversed(range(1, sections))]
    return tuple(_pieces(input, dim, [0, *itertools.accumulate(sizes)]))


@lowering(aten.roll.default)
def roll(x: Tensor, shifts: Sequence[Any], dims: Sequence[int]) -> Any:
    if not any(isinstance(shift, SymInt) for shift in shifts):
        return NotImplemented
    rolled = x if dims else x.flatten()
    for shift, dim in zip(shifts, dims or [0], strict=True):
        length = rolled.shape[dim]
        rolled = rolled.index_select(dim, (torch.arange(length, device=x.device) - shift) % length)
    return rolled.view(x.shape)


@lowering(aten.repeat_interleave.self_int)
def repeat_interleave(x: Tensor, repeats: Any, dim: int | None, *, output_size: Any) -> Any:
    if not isinstance(repeats, SymInt):
        return NotImplemented
    x, axis = (x.flatten(), 0) if dim is None else (x, dim)
    return x.index_select(axis, aten.arange(x.shape[axis] * repeats, device=x.device) // repeats)


def _with_size_as_tensor(function: Callable[..., Tensor], a: Any, b: Any) -> Any:
    size, x = (a, b) if isinstance(a, SymInt) else (b, a)
    if not isinstance(size, SymInt):
        return NotImplemented
    tensor = aten.scalar_tensor(size, dtype=torch.result_type(x, 1), device=x.device)
    return function(tensor, b) if size is a else function(a, tensor)


for _function, *_overloads in (
    (torch.remainder, aten.remainder.Scalar, aten.remainder.Scalar_Tensor),
    (torch.pow, aten.pow.Tensor_Scalar, aten.pow.Scalar),
    (torch.bitwise_and, aten.bitwise_and.Scalar),
    (torch.bitwise_or, aten.bitwise_or.Scalar),
    (torch.bitwise_xor, aten.bitwise_xor.Scalar),
    (torch.bitwise_left_shift, aten.bitwise_left_shift.Tensor_Scalar, aten.__lshift__.Scalar),
    (torch.bitwise_right_shift, aten.bitwise_right_shift.Tensor_Scalar, aten.__rshift__.Scalar),
):
    lowering(*_overloads)(functools.partial(_with_size_as_tensor, _function))


@stand_in(torch.nn.functional.one_hot)
def _one_hot(input: Tensor, num_classes: Any = -1) -> Any:
    if not isinstance(num_classes, SymInt):
        return NotImplemented
    return (input[..., None] == aten.arange(num_classes, device=input.device)).long()
