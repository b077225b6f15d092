"""Operators that read or write at a list of positions."""

from typing import Any

import torch
from torch import SymInt, Tensor

from opferry.exporter.ops.scatter.extreme import broadcast_index
from opferry.exporter.registry import capture_patch, decomposition

aten = torch.ops.aten


def _along(x: Tensor, dim: int, index: Tensor, source: Tensor) -> tuple[int, Tensor, Tensor]:
    """The arguments of the scatter that writes slices of ``source`` to ``x``."""
    dim %= max(x.dim(), 1)
    source = source if source.dim() else source[None]
    index = index if index.dim() else index[None]
    return dim, broadcast_index(index.long(), source, dim), source


@decomposition(aten.index_add.default)
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any) -> Tensor:
    if not isinstance(alpha, int | float) or alpha != 1:
        source = (source * alpha).to(x.dtype)
    return x.scatter_add(*_along(x, dim, index, source))


@decomposition(aten.index_reduce.default)
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool
) -> Tensor:
    return x.scatter_reduce(*_along(x, dim, index, source), reduce, include_self=include_self)


@decomposition(aten.put.default)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    flat, index = x.flatten(), index.flatten()
    index = torch.where(index < 0, index + flat.shape[0], index)
    write = flat.scatter_add if accumulate else flat.scatter
    return write(0, index, source.flatten()).view(x.shape)


@decomposition(aten.take.default)
def take(x: Tensor, index: Tensor) -> Tensor:
    # ONNX counts a negative index from the end, as take does.
    return x.flatten().index_select(0, index.flatten()).view(index.shape)


@capture_patch(torch.nn.functional.one_hot)
def _one_hot(input: Tensor, num_classes: Any = -1) -> Any:
    if not isinstance(num_classes, SymInt):
        return NotImplemented
    return (input[..., None] == aten.arange(num_classes, device=input.device)).long()
