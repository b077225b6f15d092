"""Views, and writes through them, such as those to ``tensor.data`` that capture would miss."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from opferry.compat.modules import without_idle_conversions
from opferry.compat.operators import assume
from opferry.exporter.ops.flow import only_if
from opferry.exporter.registry import (
    aten,
    capture_patch,
    decomposition,
    during_capture,
    pytorchs_for_float64,
    translation,
)
from opferry.graph.builder import Traced, dims, op


@decomposition(aten.diagonal_scatter.default)
def diagonal_scatter(x: Tensor, src: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    steps = torch.arange(src.shape[-1], device=x.device)
    cells = steps + max(-offset, 0), steps + max(offset, 0)
    result = x.movedim((dim1, dim2), (0, 1)).index_put(cells, src.movedim(-1, 0).to(x.dtype))
    # A later view of the result counts on the strides of x, which a copy keeps.
    return aten.copy(x, result.movedim((0, 1), (dim1, dim2)))


def _cells(size: Sequence[int], stride: Sequence[int], offset: int) -> Tensor:
    cells = torch.full((), offset)
    for length, step in zip(size, stride, strict=True):
        cells = cells[..., None] + torch.arange(length) * step
    return cells


@decomposition(aten.as_strided.default, aten.as_strided_copy.default)
def as_strided(x: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None) -> Any:
    """The strides refer to the storage of ``x``, which the stock exporter takes for contiguous."""
    start: Any = x.storage_offset()
    if x.is_contiguous() and (offset is None or statically_known_true(start == 0)):
        return NotImplemented
    extent = start + 1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    # What lies between the elements of a view is not known.
    sources, known = torch.full((extent,), -1), _cells(x.shape, x.stride(), start).flatten()
    sources = sources.scatter(0, known, torch.arange(x.numel()))
    sources = sources[_cells(size, stride, start if offset is None else offset)]
    sources = only_if(sources, ~(sources < 0).any(), "as_strided reads outside of its input's view")
    return x.flatten()[sources]


@decomposition(aten.as_strided_scatter.default)
def as_strided_scatter(
    x: Tensor, src: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None
) -> Any:
    if not (x.is_contiguous() and statically_known_true(x.storage_offset() == 0)):
        return NotImplemented  # The strides refer to a storage that ONNX does not have.
    cells = _cells(size, stride, offset or 0)
    return x.flatten().scatter(0, cells.flatten(), src.flatten().to(x.dtype)).view(x.shape)


@capture_patch(torch.narrow, Tensor.narrow)
def _narrow(input: Tensor, dim: int, start: Any, length: Any) -> Any:
    if not isinstance(start, Tensor) or start.dim() or start.is_floating_point():
        return NotImplemented
    first: Any = torch.where(start < 0, start + input.shape[dim], start).item()
    length = length.item() if isinstance(length, Tensor) else length
    assume(first >= 0)
    assume(first + length <= input.shape[dim])
    return input.narrow(dim, first, length)


@translation(aten.copy.default)
def copy(x: Traced, src: object, non_blocking: bool) -> Any:
    """The stock translation does not broadcast the source."""
    if not isinstance(src, Traced) or src.shape == x.shape:
        return NotImplemented
    return op.Expand(src.to(x.dtype), op.Shape(x))


@translation(aten.squeeze.dim, aten.squeeze.dims, aten.squeeze_copy.dim, aten.squeeze_copy.dims)
def squeeze(x: Traced, axes: int | Sequence[int]) -> Any:
    """PyTorch passes over an axis that is longer than 1, where ONNX fails."""
    sizes, axes = dims(x), [axes] if isinstance(axes, int) else axes
    axes = [axis for axis in axes if sizes and (sizes[axis] == 1 or type(sizes[axis]) is not int)]
    return op.Squeeze(x, axes) if axes else x


pytorchs_for_float64(aten.fill.Scalar)


@capture_patch(Tensor.data.__get__)  # type: ignore[attr-defined]
def read_data(tensor: Tensor) -> Tensor:
    return tensor.detach()


@capture_patch(Tensor.data.__set__)  # type: ignore[attr-defined]
def write_data(tensor: Tensor, new: Tensor) -> None:
    if tensor.dim() == new.dim() and statically_known_true(sym_eq(tensor.shape, new.shape)):
        tensor.detach().copy_(new.detach())
    else:
        with torch.no_grad():
            tensor.set_(new.detach())  # type: ignore[call-overload]


@during_capture
def _to_the_same_type(model: torch.nn.Module, stack: contextlib.ExitStack) -> None:
    """A layer that is converted in ``forward``, as in ``self.router.to(self.dtype)``."""
    stack.enter_context(without_idle_conversions())
