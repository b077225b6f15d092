"""``eigh`` and the SVD, by Jacobi's method: two-sided for the first, one-sided for the second.

In round ``r`` of a sweep, row ``i`` turns against row ``(r - i) mod n``. So every pair meets
once a sweep, and a round is a few operations on whole matrices. Sweeps end as soon as every
matrix of the stack has converged; one that converged earlier is not changed by the wait.

The sign of a vector is free, and LAPACK's choice follows no rule. Here the largest entry of each
eigenvector is positive, and so is that of each singular vector on the matrix's shorter side.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opferry.exporter.ops.linalg import stacks
from opferry.exporter.ops.linalg.qr import reflect, triangulate
from opferry.exporter.ops.linalg.stacks import Batch, positions, row_numbers, transposed
from opferry.exporter.registry import aten, capture_patch, translation
from opferry.graph.builder import DOUBLE, Traced, branch, constant, loop, op

#: Given a matrix and each row's partner, returns the turned matrix and the rotation.
Turn = Callable[[Traced, Traced], tuple[Traced, Callable[[Traced], Traced]]]
_MAX_SWEEPS = 60
_NEGLIGIBLE = 1e-60  # Beside a largest entry of 1. It ends the chase after rounded zeros.


class Spectrum(NamedTuple):
    values: Traced  # A sorted row.
    turned: Traced  # The matrix after all rotations, divided by its largest entry.
    basis: Traced  # The product of the rotations, if asked for: a vector in each row.
    failed: Traced  # The matrix was not finite, or did not converge. Its values are NaN.


def _lengths(x: Traced) -> Traced:
    """The length of each row, as a row. The squares of a short one would underflow."""
    peak = stacks.largest(x, [2])
    return transposed(op.ReduceL2(x / peak, [2]) * peak)


class _Jacobi:
    """What the two methods share. Both make a symmetric matrix diagonal."""

    def __init__(self, stack: Traced) -> None:
        self.invalid = stacks.not_finite(stack)
        finite = op.Where(self.invalid, 0.0, stack)
        self.scale = stacks.largest(finite, [1, 2])
        self.start = finite / self.scale
        self.size = stack.size(1)
        self.rows = positions(self.size)
        # OpenVINO and TensorRT compute float64 as float32, and would never converge.
        one = self.scale / self.scale  # A constant would be folded during the export.
        is_double = one + 2.0**-30 > one
        self.negligible = op.Where(is_double, constant(_NEGLIGIBLE), 1e-15)
        epsilon = op.Where(is_double, constant(stacks.EPSILON), 2.0**-23)
        # Above the rounding noise of a scalar product of two rows.
        self.tolerance = (op.Sqrt(stack.size(2).to(DOUBLE)) + 2.0) * epsilon

    def rotation(self, own: Traced, cross: Traced, partner: Traced) -> Callable[[Traced], Traced]:
        """The rotations that zero ``cross``, the entries between the diagonal's ``own`` pairs."""
        other = op.Gather(own, partner, axis=1)
        side = op.Unsqueeze(op.Sign(partner - self.rows).to(DOUBLE), [1])
        # Both rows of a pair must find the same angle, to the last bit.
        twice = (cross + op.Gather(cross, partner, axis=1)) * side
        active = abs(twice) > op.Max(op.Sqrt(abs(own * other)) * self.tolerance, self.negligible)
        ratio = (other - own) / twice
        root = op.Sqrt(ratio * ratio + 1.0)
        tangent = op.Where(active, side / (ratio + op.Where(ratio < 0.0, -root, root)), 0.0)
        cosine = op.Reciprocal(op.Sqrt(tangent * tangent + 1.0))
        sine = cosine * tangent
        return lambda x: cosine * x - sine * op.Gather(x, partner, axis=1)

    def unsettled(self, symmetric: Traced, own: Traced) -> Traced:
        """How many entries off the diagonal ``own`` are still too large."""
        root = op.Sqrt(abs(own))
        limit = op.Max(root * transposed(root) * self.tolerance * 2.0, self.negligible)
        off = abs(symmetric) * (1.0 - stacks.identity(self.size, self.size))
        return op.ReduceSum((off > limit).to(DOUBLE), [1, 2])

    def run(self, turn: Turn, symmetric: bool, vectors: bool) -> tuple[Traced, Traced, Any]:
        """The turned matrix, whether it failed, and the product of the rotations."""

        def round_(index: Traced, x: Traced, *basis: Traced) -> list[Traced]:
            x, rotate = turn(x, op.Mod(index - self.rows, op.Max(self.size, 1)))
            return [x, *map(rotate, basis)]

        def sweep(_: Traced, __: Traced, *state: Traced) -> list[Traced]:
            turned = loop(self.size, round_, *state)
            x, *basis = turned if vectors else [turned]
            x = (x + transposed(x)) * 0.5 if symmetric else x
            measured = x if symmetric else x @ transposed(x)
            own = stacks.diagonal(measured)
            # Sorting also brings equal values together, which then converge much faster.
            keys = own if symmetric else -_lengths(x)
            order = transposed(op.TopK(keys, [self.size], axis=2, largest=0)[1])
            x = stacks.take_rows(transposed(stacks.take_rows(x, order)) if symmetric else x, order)
            return [self.unsettled(measured, own), x, *(stacks.take_rows(b, order) for b in basis)]

        left, x, *basis = loop(
            stacks.steps(_MAX_SWEEPS, self.start),
            sweep,
            self.invalid.to(DOUBLE),
            self.start,
            *([stacks.identities(self.start, self.size, self.size)] if vectors else []),
            proceed=lambda left, *_: op.ReduceSum(left, keepdims=0) > 0.0,
        )
        return x, self.invalid | (left > 0.0), basis[0] if vectors else None


def diagonalise(symmetric: Traced, vectors: bool) -> Spectrum:
    """Eigenvalues in ascending order, and their vectors."""
    jacobi = _Jacobi(symmetric)
    row_starts = jacobi.rows * jacobi.size

    def turn(a: Traced, partner: Traced) -> tuple[Traced, Callable[[Traced], Traced]]:
        cells = op.Reshape(a, [0, -1])
        own, cross = (
            op.Gather(cells, op.Unsqueeze(row_starts + columns, [1]), axis=1)
            for columns in (jacobi.rows, partner)
        )
        rotate = jacobi.rotation(own, cross, partner)
        return rotate(transposed(rotate(a))), rotate

    a, failed, basis = jacobi.run(turn, symmetric=True, vectors=vectors)
    return Spectrum(stacks.spoiled(failed, stacks.diagonal(a) * jacobi.scale), a, basis, failed)


def orthogonalise(wide: Traced, vectors: bool) -> Spectrum:
    """Turn the rows until they are orthogonal. Their lengths, longest first, are the values."""
    jacobi = _Jacobi(wide)

    def turn(x: Traced, partner: Traced) -> tuple[Traced, Callable[[Traced], Traced]]:
        cross = op.ReduceSum(x * op.Gather(x, partner, axis=1), [2])
        rotate = jacobi.rotation(op.ReduceSumSquare(x, [2]), cross, partner)
        return rotate(x), rotate

    x, failed, basis = jacobi.run(turn, symmetric=False, vectors=vectors)
    return Spectrum(stacks.spoiled(failed, _lengths(x) * jacobi.scale), x, basis, failed)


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
    vectors = transposed(stacks.spoiled(failed, basis * _orientation(basis)))
    return batch.restore(values, 1), batch.restore(vectors)


def _orthonormal(rows: Traced, count: Traced) -> Traced:
    """``count`` orthonormal rows that begin with the directions of ``rows``, the longest first.

    Dividing rows by their lengths would not do for those that are zero.
    """
    packed, weights = triangulate(rows)
    extra = stacks.filled([rows.size(0), 1, count - rows.size(1)], 1.0)
    signs = transposed(op.Concat(_signs(stacks.diagonal(packed)), extra, axis=2))
    return reflect(signs * stacks.identity(count, rows.size(2)), packed, weights, backwards=True)


@translation(aten._linalg_svd.default)
def svd(a: Traced, full: bool, compute_uv: bool, *, driver: str | None) -> list[Traced]:
    batch = Batch(a)
    tall = a.size(-2) >= a.size(-1)
    wide = branch(tall, lambda: transposed(batch.stack), lambda: batch.stack)
    values, turned, basis, failed = orthogonalise(wide, compute_uv)
    if not compute_uv:
        return [batch.nothing(), batch.restore(values, 1), batch.nothing()]
    signs = stacks.spoiled(failed, _orientation(basis))
    short = basis * signs
    long = _orthonormal(turned * signs, wide.size(2 if full else 1))
    ut, vh = branch(tall, lambda: [long, short], lambda: [short, long])
    return [batch.restore(transposed(ut)), batch.restore(values, 1), batch.restore(vh)]


@capture_patch(torch.svd, Tensor.svd)
def svd_without_vectors(input: Tensor, some: bool = True, compute_uv: bool = True) -> Any:
    """PyTorch freezes dynamic sizes to make the zeros that stand for the vectors."""
    if compute_uv:
        return NotImplemented
    values = torch.linalg.svdvals(input)
    u, v = (input.new_zeros(*input.shape[:-2], size, size) for size in input.shape[-2:])
    return torch.return_types.svd((u, values, v))  # type: ignore[call-arg]
