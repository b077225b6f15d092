"""Calls that would freeze a dynamic size, written with operators that do not."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor

from opferry.compat.operators import pytree
from opferry.compat.shapes import symbols_in
from opferry.exporter.registry import capture_patch, dynamic_patch


@capture_patch(torch.as_tensor)
def _as_tensor(data: Any, dtype: torch.dtype | None = None, device: Any = None, **_: object) -> Any:
    leaves = pytree.tree_leaves(list(data) if isinstance(data, torch.Size) else data)
    is_numbers = all(isinstance(leaf, int | float | SymInt | SymFloat) for leaf in leaves)
    if not is_numbers or not any(isinstance(leaf, SymInt | SymFloat) for leaf in leaves):
        return NotImplemented
    is_whole = all(isinstance(leaf, int | SymInt) for leaf in leaves)
    wide = torch.int64 if is_whole else torch.float64

    def stacked(item: Any) -> Tensor:
        if isinstance(item, Sequence):
            return torch.stack([stacked(each) for each in item])
        return torch.full((), item, dtype=wide, device=device)

    return stacked(data).to(dtype or (wide if is_whole else torch.get_default_dtype()))


@capture_patch(torch.tensor)
def _tensor(data: Any, **options: Any) -> Any:
    has_fraction = pytree.tree_any(lambda leaf: isinstance(leaf, SymFloat), data)
    return _as_tensor(data, **options) if has_fraction else NotImplemented


@capture_patch(Tensor.new_tensor)
def _new_tensor(self: Tensor, data: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
    return _as_tensor(data, dtype or self.dtype, self.device)


@dynamic_patch(torch.take_along_dim, Tensor.take_along_dim)
def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Any:
    if dim is None:
        return input.flatten()[indices.flatten()]
    x, indices = input.movedim(dim, -1), indices.movedim(dim, -1)
    rows = torch.broadcast_shapes(x.shape[:-1], indices.shape[:-1])
    places = indices.where(indices >= 0, indices + x.shape[-1])
    return x.expand(*rows, -1).gather(-1, places.expand(*rows, -1)).movedim(-1, dim)


@dynamic_patch(torch.kron, Tensor.kron)
def _kron(input: Tensor, other: Tensor) -> Any:
    rank = max(input.dim(), other.dim())
    a, b = (x[(None,) * (rank - x.dim())] for x in (input, other))
    product = a[(slice(None), None) * rank] * b[(None, slice(None)) * rank]
    return product.reshape([m * n for m, n in zip(a.shape, b.shape, strict=True)])


def _slope(y: Tensor, spacing: Any, edge_order: int) -> Tensor:
    """Along the last axis, from the parabola through each three neighbours."""
    is_uneven = isinstance(spacing, Tensor) and spacing.dim() == 1
    gaps = spacing.diff() if is_uneven else y.new_ones(y.shape[-1] - 1) * spacing
    slopes = y.diff() / gaps
    bends = slopes.diff() / (gaps[:-1] + gaps[1:])
    first, last = slopes[..., :1], slopes[..., -1:]
    if edge_order == 2:
        first, last = first - bends[..., :1] * gaps[:1], last + bends[..., -1:] * gaps[-1:]
    if is_uneven:
        return torch.cat([first, slopes[..., :-1] + bends * gaps[:-1], last], -1)
    return torch.cat([first, (y[..., 2:] - y[..., :-2]) / (2 * spacing), last], -1)


@dynamic_patch(torch.gradient)
def _gradient(input: Tensor, *, spacing: Any = 1, dim: Any = None, edge_order: int = 1) -> Any:
    y = input.to(torch.result_type(input, 1.0))
    axes = range(y.dim()) if dim is None else dim if isinstance(dim, Sequence) else [dim]
    spacings = spacing if isinstance(spacing, Sequence) else [spacing or 1] * len(axes)
    return tuple(
        _slope(y.movedim(axis, -1), step, edge_order).movedim(-1, axis)
        for axis, step in zip(axes, spacings, strict=True)
    )


def _triangle_indices(
    keep: Callable[..., Tensor], row: int, col: int, offset: int = 0, **options: Any
) -> Any:
    inside = keep(torch.arange(col) - torch.arange(row)[:, None], offset)
    return inside.nonzero().T.to(options.get("dtype") or torch.int64)


dynamic_patch(torch.triu_indices)(functools.partial(_triangle_indices, torch.ge))
dynamic_patch(torch.tril_indices)(functools.partial(_triangle_indices, torch.le))


def _frequencies(one_sided: bool, n: int, d: float = 1.0, **options: Any) -> Tensor:
    places = torch.arange(n // 2 + 1 if one_sided else n)
    if not one_sided:
        places = places.where(2 * places < n, places - n)
    return (places.double() / n / d).to(options.get("dtype") or torch.get_default_dtype())


capture_patch(torch.fft.fftfreq)(functools.partial(_frequencies, False))
capture_patch(torch.fft.rfftfreq)(functools.partial(_frequencies, True))


@capture_patch(torch.nn.functional.affine_grid, torch.affine_grid_generator)
def _affine_grid(theta: Tensor, size: Sequence[Any], align_corners: bool | None = None) -> Any:
    if not symbols_in(size[2:]):
        return NotImplemented

    def centres(length: int) -> Tensor:
        span = torch.full((), length - bool(align_corners)).clamp(min=1)
        return (2 * torch.arange(length) + 1 - length).to(theta.dtype) / span

    axes = torch.meshgrid([centres(length) for length in size[2:]], indexing="ij")
    points = torch.stack([*reversed(axes), torch.ones_like(axes[0])], -1)
    return (points.flatten(0, -2) @ theta.mT).unflatten(1, size[2:])
