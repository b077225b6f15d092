"""torch-scatter's ``scatter_max`` and ``scatter_min``, in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opferry.compat.operators import assume

# One operator in a captured graph, so that native=True can translate it whole.
torch.library.define(
    "opferry::scatter_extreme",
    "(Tensor src, Tensor index, int dim, SymInt size, bool largest, Tensor? start)"
    " -> (Tensor, Tensor)",
)


def broadcast_index(index: Tensor, src: Tensor, dim: int) -> Tensor:
    """A 1-D index runs along ``dim``; any other is padded with trailing axes."""
    if index.dim() == 1:
        index = index[(None,) * dim]
    return index[(..., *(None,) * (src.dim() - index.dim()))].expand(src.shape)


def group_count(index: Tensor) -> Any:
    """One more than the largest index, or 0 for none; a symbolic size during capture."""
    count = torch.cat([index.flatten(), index.new_full((1,), -1)]).max().item() + 1
    assume(count >= 0)
    return count


@torch.library.impl("opferry::scatter_extreme", "CompositeImplicitAutograd")
def _scatter_extreme(
    src: Tensor, index: Tensor, dim: int, size: int, largest: bool, start: Tensor | None
) -> tuple[Tensor, Tensor]:
    dtype, length = src.dtype, src.shape[dim]
    limits: Any = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    worst = limits.min if largest else limits.max
    if dtype in (torch.float16, torch.bfloat16):
        src = src.float()  # ONNX Runtime reduces neither type.
    index = broadcast_index(index, src, dim)
    shape = (*src.shape[:dim], size, *src.shape[dim + 1 :])
    initial = src.new_full(shape, worst) if start is None else start.to(src.dtype)

    loser = -torch.inf if largest else torch.inf
    numbers = torch.where(src.isnan(), loser, src) if dtype.is_floating_point else src
    best = initial.scatter_reduce(dim, index, numbers, "amax" if largest else "amin")
    taken = best > initial if largest else best < initial

    positions = broadcast_index(torch.arange(length, device=src.device), src, dim)
    # Read from one tensor, so that a later conversion to float16 rounds both sides alike.
    both = torch.cat([best, numbers], dim)
    own = both.index_select(dim, torch.arange(length, device=src.device) + size)
    winners = torch.where(own == best.gather(dim, index), positions, length)
    first = index.new_full(shape, length).scatter_reduce(dim, index, winners, "amin")
    values = torch.where(taken, best, 0 if start is None else initial)
    return values.to(dtype), torch.where(taken, first, length)


def scatter_extreme(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, largest: bool
) -> tuple[Tensor, Tensor]:
    if index.dtype != torch.int64:
        raise TypeError(f"index must be int64, not {index.dtype}.")
    if not -src.dim() <= dim < src.dim():
        raise IndexError(f"dim {dim} is out of range for a source with {src.dim()} axes.")
    dim %= src.dim()
    if out is not None:
        dim_size = out.shape[dim]
    elif dim_size is None:
        dim_size = 0 if statically_known_true(src.numel() == 0) else group_count(index)
    values, arg = torch.ops.opferry.scatter_extreme(src, index, dim, dim_size, largest, out)
    if src.requires_grad and not torch.compiler.is_exporting() and src.numel():
        # The gradient goes to the winner alone; scatter_reduce would share it among ties.
        length = src.shape[dim]
        chosen = src.gather(dim, arg.clamp(max=length - 1))
        values = torch.where(arg < length, chosen, values.detach())
    return values if out is None else out.copy_(values), arg


def scatter_max(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Find each group's largest value and its position, as ``torch_scatter.scatter_max`` does.

    An empty group gives 0, with position ``src.size(dim)``. A tie takes the first position. NaN is
    skipped, and a group of only NaN, ``-inf`` or the type's lowest value counts as empty.

    :param src: The values.
    :param index: The int64 group of each value: 1-D along ``dim``, or broadcast to ``src``.
    :param dim: The axis that is grouped.
    :param out: Values that take part, and that are overwritten with the result.
    :param dim_size: The number of groups; by default ``index.max() + 1``.
    :return: The tensors ``(values, arg)``, of length ``dim_size`` along ``dim``. ``arg`` is the
        int64 position in ``src`` that each value came from.
    :raises RuntimeError: If an index is out of range, or its shape does not fit ``src``.
    """
    return scatter_extreme(src, index, dim, out, dim_size, largest=True)


def scatter_min(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Find each group's smallest value and its position, as ``torch_scatter.scatter_min`` does.

    It takes the same arguments as :func:`scatter_max`, and treats ties and NaN in the same way.

    :return: The tensors ``(values, arg)``, of length ``dim_size`` along ``dim``. ``arg`` is the
        int64 position in ``src`` that each value came from.
    :raises RuntimeError: If an index is out of range, or its shape does not fit ``src``.
    """
    return scatter_extreme(src, index, dim, out, dim_size, largest=False)
