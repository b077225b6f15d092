"""Joining; splitting, rolling and repeating by a count that may be dynamic; padding, cropping."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.functional import pad

from opferry.exporter.registry import aten, capture_patch, decomposition, prefer_pytorchs

# For hstack and vstack the stock exporter writes sequences, which few runtimes and opsets have.
prefer_pytorchs(aten.atleast_1d.Sequence, aten.atleast_2d.Sequence, aten.atleast_3d.Sequence)


@decomposition(aten.cat.default)
def cat(tensors: Sequence[Tensor], dim: int) -> Any:
    """The stock translation leaves out each empty vector, and fails if nothing remains."""
    is_nothing = all(x.dim() == 1 and statically_known_true(x.shape[0] == 0) for x in tensors)
    return sum(tensors[1:], tensors[0].clone()) if is_nothing else NotImplemented


def _pieces(x: Tensor, dim: int, starts: Sequence[Any]) -> list[Tensor]:
    return [aten.slice(x, dim, *ends) for ends in itertools.pairwise([*starts, None])]


@decomposition(aten.split.Tensor, aten.unsafe_split.Tensor)
def split(x: Tensor, size: int | SymInt, dim: int) -> Any:
    """As from ``chunk`` along a dynamic axis, on which onnxscript's optimiser fails."""
    if not isinstance(size, SymInt):
        return NotImplemented
    count = int((x.shape[dim] + size - 1) // size)
    return _pieces(x, dim, [place * size for place in range(count)])


@capture_patch(torch.tensor_split, Tensor.tensor_split)
def _tensor_split(input: Tensor, sections: Any = None, dim: int = 0, **others: object) -> Any:
    """PyTorch's own decomposition keeps the remainder that the example had."""
    length = input.shape[dim]
    if not (isinstance(length, SymInt) and isinstance(sections, int) and sections > 0):
        return NotImplemented
    sizes = [(length + later) // sections for later in reversed(range(1, sections))]
    return tuple(_pieces(input, dim, [0, *itertools.accumulate(sizes)]))


@decomposition(aten.roll.default)
def roll(x: Tensor, shifts: Sequence[Any], dims: Sequence[int]) -> Any:
    if not any(isinstance(shift, SymInt) for shift in shifts):
        return NotImplemented
    rolled = x if dims else x.flatten()
    for shift, dim in zip(shifts, dims or [0], strict=True):
        places = torch.arange(rolled.shape[dim], device=x.device)
        length = places.new_full((), places.shape[0]).clamp_min(1)  # The axis may be empty.
        rolled = rolled.index_select(dim, (places - shift) % length)
    return rolled.view(x.shape)


@decomposition(aten.repeat_interleave.self_int)
def repeat_interleave(x: Tensor, repeats: int | SymInt, dim: int | None, **_: object) -> Any:
    if not isinstance(repeats, SymInt):
        return NotImplemented
    x, axis = (x.flatten(), 0) if dim is None else (x, dim)
    return x.index_select(axis, aten.arange(x.shape[axis] * repeats, device=x.device) // repeats)


@decomposition(aten.pad.default)
def pad_and_crop(x: Tensor, sides: Sequence[Any], mode: str, value: float | None) -> Any:
    """ONNX crops first. PyTorch repeats or mirrors the edge that it had before the crop."""
    if mode not in ("reflect", "replicate") or not all(isinstance(side, int) for side in sides):
        return NotImplemented
    if min(sides) >= 0:
        return NotImplemented
    return pad(pad(x, [max(side, 0) for side in sides], mode), [min(side, 0) for side in sides])
