"""Vector and matrix norms, and condition numbers.

The stock vector norm ignores ``keepdim`` when it has no ``dim``, and drops NaN from the largest
and the smallest magnitude.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opferry.exporter.ops.reductions import extremes
from opferry.exporter.registry import aten, capture_patch, decomposition, translation
from opferry.graph.builder import Traced, constant, op, widened

_EXTREMES = (1, -1, 2, -2, math.inf, -math.inf)  # The matrix norms that have no name.


@decomposition(aten.linalg_vector_norm.default)
def cast_for_norm(
    x: Tensor, order: float, dim: Sequence[int] | None, keepdim: bool, *, dtype: torch.dtype | None
) -> Any:
    if dtype is None:
        return NotImplemented
    return torch.linalg.vector_norm(x.to(dtype), order, dim, keepdim)


@translation(aten.linalg_vector_norm.default)
def vector_norm(
    x: Traced, order: float, dim: Sequence[int] | None, keepdim: bool, *, dtype: object
) -> Traced:
    rank = x.rank
    # ORT's reductions mistake a negative axis of an empty tensor.
    axes = [axis % rank for axis in dim or range(rank)] if rank else []

    def reduce(reduction: Callable[..., Traced], terms: Traced) -> Traced:
        return reduction(terms, axes or None, keepdims=int(keepdim))

    wide = widened(x)
    wide.shape = x.shape
    if order in (1, 2):
        norm = reduce(op.ReduceL1 if order == 1 else op.ReduceL2, wide)
    elif order == 0:
        norm = reduce(op.ReduceSum, (~op.Equal(wide, 0.0)).to(wide.dtype))
    elif math.isinf(order):
        magnitudes = abs(wide)
        magnitudes.shape = x.shape
        find = op.ReduceMax if order > 0 else op.ReduceMin
        norm = op.Relu(extremes.extreme(find, magnitudes, axes, keepdim))  # 0 for no elements.
    else:
        is_even = order > 0 and order % 2 == 0
        powers = op.Pow(wide if is_even else abs(wide), constant(order, wide.dtype))
        norm = op.Pow(reduce(op.ReduceSum, powers), constant(1 / order, wide.dtype))
    return norm.to(x.dtype)


@decomposition(aten.linalg_matrix_norm.default, takes_complex=True)
def matrix_norm(
    a: Tensor, order: float, dim: Sequence[int], keepdim: bool, *, dtype: torch.dtype | None
) -> Any:
    """The largest or smallest singular value, column sum or row sum. Unlike ``amax``, keeps NaN."""
    if any(statically_known_true(a.shape[axis] == 0) for axis in dim):
        return NotImplemented
    a, extreme = a.to(dtype or a.dtype), math.copysign(math.inf, order)
    dim = [axis % a.dim() for axis in dim]  # Capture refuses a negative axis of an empty batch.
    if abs(order) == 2:
        values = torch.linalg.svdvals(a.movedim(tuple(dim), (-2, -1))).unsqueeze(-1)
        values = values.movedim((-2, -1), tuple(dim))
    else:
        values = torch.linalg.vector_norm(a, 1, dim[0 if abs(order) == 1 else 1], keepdim=True)
    return torch.linalg.vector_norm(values, extreme, dim, keepdim)


@decomposition(aten.linalg_cond.default, aten.linalg_cond.p_str)
def cond(a: Tensor, order: float | str | None) -> Tensor:
    if statically_known_true(a.numel() == 0):
        return a.new_zeros(a.shape[:-2])
    wide = a.double()
    if order in (None, 2, -2):
        values = torch.linalg.svdvals(wide)
        most, least = (torch.linalg.vector_norm(values, p, -1) for p in (math.inf, -math.inf))
        ratio = most / least
        # Only an empty matrix has the ratio 0.
        return (ratio if order != -2 else torch.where(ratio == 0, 0, 1 / ratio)).to(a.dtype)
    inverse, info = torch.linalg.inv_ex(wide)
    norm = torch.linalg.matrix_norm if isinstance(order, str) else capture_matrix_norm
    own, other = (norm(each, order) for each in (wide, inverse))
    return torch.where(info > 0, torch.inf, own * other).to(a.dtype)


# PyTorch's own versions of the next three freeze dynamic sizes during capture.


@capture_patch(torch.linalg.matrix_norm)
def capture_matrix_norm(
    input: Tensor, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, dtype: Any = None
) -> Any:
    if ord not in _EXTREMES or len(dim) != 2 or not input.is_floating_point():
        return NotImplemented
    return matrix_norm(input, ord, dim, keepdim, dtype=dtype)


@capture_patch(torch.linalg.norm)
def capture_norm(input: Tensor, ord: Any = None, dim: Any = None, *args: bool, **kw: Any) -> Any:
    axes = range(input.dim()) if dim is None else dim
    if isinstance(axes, int):
        return NotImplemented
    return capture_matrix_norm(input, ord, tuple(axes), *args, **kw)


@capture_patch(torch.linalg.cond)
def capture_cond(input: Tensor, p: float | str | None = None) -> Any:
    if p in (None, 2, -2) or not input.is_floating_point():
        return NotImplemented
    return cond(input, p)
