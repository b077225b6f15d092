"""Operators that write along an axis at a list of positions, as scatters on an expanded index."""

from typing import Any

import torch
from torch import Tensor

from opferry.exporter.lowerings._registry import lowering
from opferry.exporter.scatter import broadcast_index

aten = torch.ops.aten


def _along(x: Tensor, dim: int, index: Tensor, source: Tensor) -> tuple[int, Tensor, Tensor]:
    """The arguments of the scatter that writes slices of ``source`` to ``x``."""
    dim %= max(x.dim(), 1)
    source = source if source.dim() else source[None]
    index = index if index.dim() else index[None]
    return dim, broadcast_index(index.long(), source, dim), source


@lowering(aten.index_add.default)
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any) -> Tensor:
    if not isinstance(alpha, int | float) or alpha != 1:
        source = (source * alpha).to(x.dtype)
    return x.scatter_add(*_along(x, dim, index, source))


@lowering(aten.index_reduce.default)
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool
) -> Tensor:
    return x.scatter_reduce(*_along(x, dim, index, source), reduce, include_self=include_self)


@lowering(aten.put.default)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    flat, index = x.flatten(), index.flatten()
    # ONNX counts a negative index from the end, as put does.
    write = flat.scatter_add if accumulate else flat.scatter
    return write(0, index, source.flatten()).view(x.shape)
