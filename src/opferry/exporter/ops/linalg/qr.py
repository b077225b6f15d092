"""QR by Householder reflections, and the operators on its packed form."""

from typing import Any

import torch
from torch import Tensor

from opferry.exporter.ops.linalg.reflections import reflect, triangulate
from opferry.exporter.ops.linalg.stacks import Batch, identities, stacked, transposed
from opferry.exporter.registry import capture_patch, primitive, translation
from opferry.graph.builder import Traced, op

aten = torch.ops.aten


def _leading_columns(packed: Traced, weights: Traced, count: Traced) -> Traced:
    """The first ``count`` columns of Q."""
    start = identities(packed, count, packed.size(2))
    return transposed(reflect(start, packed, weights, backwards=True))


@translation(aten.linalg_qr.default)
def qr(a: Traced, mode: str) -> tuple[Traced, Traced]:
    batch = Batch(a)
    packed, weights = triangulate(transposed(batch.stack))
    count = a.size(-2) if mode == "complete" else weights.size(2)
    r = batch.restore(op.Trilu(transposed(packed).slice(1, stop=count)))
    if mode == "r":
        return batch.nothing(), r
    return batch.restore(_leading_columns(packed, weights, count)), r


def _like_packed(a: Tensor) -> tuple[Tensor, Tensor]:
    return a.new_empty(a.shape), a.new_empty(*a.shape[:-2], torch.sym_min(*a.shape[-2:]))


@primitive("(Tensor a) -> (Tensor, Tensor)", _like_packed)
def _geqrf(a: Traced) -> tuple[Traced, Traced]:
    batch = Batch(a)
    packed, weights = triangulate(transposed(batch.stack))
    return batch.restore(transposed(packed)), batch.restore(weights, 1)


# The check replays the captured graph in PyTorch.
torch.library.register_kernel(_geqrf, "cpu", lambda a: tuple(torch.geqrf(a)))


@capture_patch(torch.geqrf, Tensor.geqrf)
def geqrf(input: Tensor, *, out: Any = None) -> Any:
    """PyTorch cannot tell the shapes of this operator's results without running it."""
    if out is not None or input.dim() < 2 or not input.is_floating_point():
        return NotImplemented
    return torch.return_types.geqrf(_geqrf(input))  # type: ignore[call-arg]


@translation(aten.linalg_householder_product.default)
def householder_product(a: Traced, tau: Traced) -> Traced:
    batch = Batch(a)
    weights = stacked(op.Unsqueeze(tau, [-2]))
    return batch.restore(_leading_columns(transposed(batch.stack), weights, a.size(-1)))


@translation(aten.ormqr.default)
def ormqr(a: Traced, tau: Traced, other: Traced, left: bool, transpose: bool) -> Traced:
    batch = Batch(other)
    packed, weights = transposed(stacked(a)), stacked(op.Unsqueeze(tau, [-2]))
    y = transposed(batch.stack) if left else batch.stack
    product = reflect(y, packed, weights, backwards=left != transpose)
    return batch.restore(transposed(product) if left else product)
