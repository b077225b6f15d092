"""QR by Householder reflections with LAPACK's signs, and the operators on its packed form.

The reflections work transposed: a column of the matrix is a row of the stack, and so lies
contiguous in memory.
"""

from typing import Any

import torch
from torch import Tensor

from opferry.exporter.ops.linalg import stacks
from opferry.exporter.ops.linalg.stacks import Batch, positions, row_numbers, transposed
from opferry.exporter.registry import aten, capture_patch, primitive, translation
from opferry.graph.builder import Traced, loop, op


def triangulate(columns: Traced) -> tuple[Traced, Traced]:
    """``geqrf``: R and the reflectors packed together, and a row of their weights."""
    width, height = columns.size(1), columns.size(2)
    count = op.Min(width, height)
    numbers, entries, places = row_numbers(width), positions(height), positions(count)

    def step(index: Traced, packed: Traced, weights: Traced) -> list[Traced]:
        k = op.Unsqueeze(index, [0])
        column = op.Gather(packed, k, axis=1)
        below, at = entries > k, op.Equal(entries, k)
        # Without a scale, the squares would overflow.
        scale = stacks.largest(op.Where(entries >= k, column, 0.0), [2])
        head, tail = op.Gather(column, k, axis=2) / scale, op.Where(below, column, 0.0) / scale
        length = op.Sqrt(head * head + op.ReduceSumSquare(tail, [2]))
        done = op.Equal(op.ReduceL1(tail, [2]), 0.0)
        # The reciprocal has a sign even when the head is a zero.
        image = op.Where(done, head, op.Where(op.Reciprocal(head) < 0.0, length, -length))
        weight = op.Where(done, 0.0, (image - head) / image)
        tail = tail / op.Where(done, 1.0, head - image)
        reflector = op.Where(at, 1.0, tail)
        overlap = op.Where(numbers > k, packed @ transposed(reflector), 0.0)
        finished = op.Where(below, tail, op.Where(at, image * scale, column))
        return [
            op.Where(op.Equal(numbers, k), finished, packed - overlap * weight * reflector),
            op.Where(op.Equal(places, k), weight, weights),
        ]

    return loop(
        stacks.steps(count, columns), step, columns, stacks.filled([columns.size(0), 1, count])
    )


def reflect(y: Traced, packed: Traced, weights: Traced, *, backwards: bool) -> Traced:
    """``y @ Q``, or backwards ``y @ Q.T``, where Q is the product of the reflections."""
    count, entries = weights.size(2), positions(packed.size(2))

    def step(index: Traced, y: Traced) -> Traced:
        k = op.Unsqueeze(count - 1 - index if backwards else index, [0])
        head = op.Equal(entries, k).to(y.dtype)
        reflector = op.Where(entries > k, op.Gather(packed, k, axis=1), head)
        return y - (y @ transposed(reflector)) * op.Gather(weights, k, axis=2) * reflector

    return loop(stacks.steps(count, y), step, y)


def _leading_columns(packed: Traced, weights: Traced, count: Traced) -> Traced:
    """The first ``count`` columns of Q."""
    start = stacks.identities(packed, count, packed.size(2))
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


@primitive("(Tensor a) -> (Tensor, Tensor)", _like_packed, lambda a: tuple(torch.geqrf(a)))
def _geqrf(a: Traced) -> tuple[Traced, Traced]:
    batch = Batch(a)
    packed, weights = triangulate(transposed(batch.stack))
    return batch.restore(transposed(packed)), batch.restore(weights, 1)


@capture_patch(torch.geqrf, Tensor.geqrf)
def geqrf(input: Tensor) -> Any:
    """PyTorch cannot tell the shapes of this operator's results without running it."""
    if input.dim() < 2 or not input.is_floating_point():
        return NotImplemented
    return torch.return_types.geqrf(_geqrf(input))  # type: ignore[call-arg]


@translation(aten.linalg_householder_product.default)
def householder_product(a: Traced, tau: Traced) -> Traced:
    batch = Batch(a)
    weights = stacks.stacked(op.Unsqueeze(tau, [-2]))
    return batch.restore(_leading_columns(transposed(batch.stack), weights, a.size(-1)))


@translation(aten.ormqr.default)
def ormqr(a: Traced, tau: Traced, other: Traced, left: bool, transpose: bool) -> Traced:
    batch = Batch(other)
    packed, weights = transposed(stacks.stacked(a)), stacks.stacked(op.Unsqueeze(tau, [-2]))
    y = transposed(batch.stack) if left else batch.stack
    product = reflect(y, packed, weights, backwards=left != transpose)
    return batch.restore(transposed(product) if left else product)
