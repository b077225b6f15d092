"""Cholesky factors and their solves. A matrix that is not positive definite gives NaN."""

import torch

from opferry.exporter.ops.linalg.elimination import (
    broadcast_batch,
    eliminate,
    noise_level,
    substitute,
)
from opferry.exporter.ops.linalg.stacks import (
    Batch,
    diagonal,
    first_flag,
    identity,
    positions,
    row_numbers,
    spoiled,
    steps,
    transposed,
)
from opferry.exporter.registry import decomposition, translation
from opferry.graph.builder import DOUBLE, INT32, Traced, loop, op

aten = torch.ops.aten


@translation(aten.linalg_cholesky_ex.default)
def cholesky_ex(a: Traced, *, upper: bool, check_errors: bool) -> tuple[Traced, Traced]:
    batch = Batch(a)
    size, given = a.size(-1), batch.stack
    rows, columns = row_numbers(size), positions(size)
    symmetric = op.Where(rows < columns if upper else rows > columns, given, transposed(given))
    reduced = loop(
        steps(size, given),
        lambda k, rest: eliminate(rest, op.Unsqueeze(k, [0]), rows, columns),
        symmetric,
    )
    pivots = diagonal(reduced)
    positive = (pivots > 0.0) & (pivots >= diagonal(given) * noise_level(batch.dtype))
    info = first_flag(~positive | op.IsInf(pivots))
    lower = spoiled(info > 0, op.Trilu(reduced / op.Sqrt(pivots), upper=0))
    result = transposed(lower) if upper else lower
    return batch.restore(result), batch.restore(info, 0, INT32)


if hasattr(aten, "cholesky"):  # torch 2.14 has only linalg.cholesky.

    @translation(aten.cholesky.default)
    def cholesky(a: Traced, upper: bool) -> Traced:
        return cholesky_ex(a, upper=upper, check_errors=True)[0]


@decomposition(aten.linalg_cholesky.default)
def linalg_cholesky(a: torch.Tensor, *, upper: bool) -> torch.Tensor:
    return torch.linalg.cholesky_ex(a, upper=upper)[0]


def _solve(given: Traced, b: Traced, upper: bool, rank: int) -> Traced:
    pair = [given, transposed(given, rank)]
    first, second = reversed(pair) if upper else pair
    return substitute(second, substitute(first, broadcast_batch(b, given), upper=False), upper=True)


@translation(aten.cholesky_solve.default)
def cholesky_solve(b: Traced, factor: Traced, upper: bool) -> Traced:
    return _solve(factor.to(DOUBLE), b.to(DOUBLE), upper, factor.rank).to(b.dtype)


@translation(aten.cholesky_inverse.default)
def cholesky_inverse(factor: Traced, upper: bool) -> Traced:
    batch, size = Batch(factor), factor.size(-1)
    inverse = _solve(batch.stack, identity(size, size), upper, 3)
    symmetric = op.Where(row_numbers(size) > positions(size), inverse, transposed(inverse))
    singular = first_flag(op.Equal(diagonal(batch.stack), 0.0)) > 0
    return batch.restore(spoiled(singular, symmetric))
