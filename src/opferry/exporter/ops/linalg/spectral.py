"""``eigh`` and the SVD.

The sign of a vector is free, and LAPACK's choice follows no rule. Here the largest entry of each
eigenvector is positive, and so is that of each singular vector on the matrix's shorter side.
"""

from typing import Any

import torch
from torch import Tensor

from opferry.exporter.ops.linalg.jacobi import diagonalise, orthogonalise
from opferry.exporter.ops.linalg.reflections import reflect, triangulate
from opferry.exporter.ops.linalg.stacks import (
    Batch,
    diagonal,
    filled,
    identity,
    positions,
    row_numbers,
    spoiled,
    transposed,
)
from opferry.exporter.registry import capture_patch, translation
from opferry.graph.builder import DOUBLE, Traced, branch, op

aten = torch.ops.aten


def _signs(values: Traced) -> Traced:
    return 1.0 - (values < 0.0).to(DOUBLE) * 2.0


def _orientation(vectors: Traced) -> Traced:
    """The column of signs that makes the largest entry of each row positive."""
    return _signs(op.ReduceMax(vectors, [2]) + op.ReduceMin(vectors, [2]))


@translation(aten._linalg_eigh.default)
def eigh(a: Traced, triangle: str, compute_v: bool) -> tuple[Traced, Traced]:
    batch, size = Batch(a), a.size(-1)
    rows, columns = row_numbers(size), positions(size)
    given = rows > columns if triangle.upper() == "L" else rows < columns
    symmetric = op.Where(given, batch.stack, transposed(batch.stack))
    values, _, basis, failed = diagonalise(symmetric, compute_v)
    if not compute_v:
        return batch.restore(values, 1), batch.nothing()
    vectors = transposed(spoiled(failed, basis * _orientation(basis)))
    return batch.restore(values, 1), batch.restore(vectors)


def _orthonormal(rows: Traced, count: Traced) -> Traced:
    """``count`` orthonormal rows that begin with the directions of ``rows``, the longest first.

    Dividing rows by their lengths would not do for those that are zero.
    """
    packed, weights = triangulate(rows)
    extra = filled([rows.size(0), 1, count - rows.size(1)], 1.0)
    signs = transposed(op.Concat(_signs(diagonal(packed)), extra, axis=2))
    return reflect(signs * identity(count, rows.size(2)), packed, weights, backwards=True)


@translation(aten._linalg_svd.default)
def svd(a: Traced, full: bool, compute_uv: bool, *, driver: str | None) -> list[Traced]:
    batch = Batch(a)
    tall = a.size(-2) >= a.size(-1)
    wide = branch(tall, lambda: transposed(batch.stack), lambda: batch.stack)
    values, turned, basis, failed = orthogonalise(wide, compute_uv)
    if not compute_uv:
        return [batch.nothing(), batch.restore(values, 1), batch.nothing()]
    signs = spoiled(failed, _orientation(basis))
    short = basis * signs
    long = _orthonormal(turned * signs, wide.size(2 if full else 1))
    ut, vh = branch(tall, lambda: [long, short], lambda: [short, long])
    return [batch.restore(transposed(ut)), batch.restore(values, 1), batch.restore(vh)]


@capture_patch(torch.svd, Tensor.svd)
def svd_without_vectors(
    input: Tensor, some: bool = True, compute_uv: bool = True, *, out: Any = None
) -> Any:
    """PyTorch freezes dynamic sizes to make the zeros that stand for the vectors."""
    if compute_uv or out is not None:
        return NotImplemented
    values = torch.linalg.svdvals(input)
    u, v = (input.new_zeros(*input.shape[:-2], size, size) for size in input.shape[-2:])
    return torch.return_types.svd((u, values, v))  # type: ignore[call-arg]
