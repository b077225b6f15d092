"""Inverses, Cholesky factors, and square and triangular systems.

A singular matrix gives NaN, and so does the Cholesky factor of one that is not positive definite.
"""

import math

import torch
from torch import Tensor

from opferry.exporter.ops.linalg import stacks
from opferry.exporter.ops.linalg.lu import (
    broadcast_batch,
    eliminate,
    factor,
    noise_level,
    solve_factored,
    solve_on_a_side,
    substitute,
)
from opferry.exporter.ops.linalg.stacks import Batch, positions, row_numbers, transposed
from opferry.exporter.registry import aten, decomposition, primitive, translation
from opferry.graph.builder import DOUBLE, INT32, Traced, loop, op


@translation(aten.linalg_inv_ex.default)
def inv_ex(a: Traced, *, check_errors: bool) -> tuple[Traced, Traced]:
    batch = Batch(a)
    packed, _, order, info = factor(batch)
    size = a.size(-1)
    inverse = solve_factored(stacks.spoiled(info > 0, packed), order, stacks.identity(size, size))
    return batch.restore(inverse), batch.restore(info, 0, INT32)


@decomposition(aten.linalg_inv.default, takes_complex=True)
def inv(a: Tensor) -> Tensor:
    return torch.linalg.inv_ex(a)[0]


@decomposition(aten.linalg_tensorinv.default, takes_complex=True)
def tensorinv(a: Tensor, ind: int) -> Tensor:
    rows, columns = a.shape[:ind], a.shape[ind:]
    return inv(a.reshape(math.prod(rows), math.prod(columns))).reshape(*columns, *rows)


@decomposition(aten.linalg_matrix_power.default)
def matrix_power(a: Tensor, exponent: int) -> Tensor:
    if exponent < 0:
        return torch.linalg.matrix_power(inv(a.double()), -exponent).to(a.dtype)
    if exponent == 0:
        return torch.eye(a.shape[-1], dtype=a.dtype, device=a.device).expand(a.shape).clone()
    return NotImplemented


def _like_solution(a: Tensor, b: Tensor, left: bool) -> tuple[Tensor, ...]:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return b.new_empty(*batch, *b.shape[-2:]), a.new_empty(a.shape[:-2], dtype=torch.int32)


@primitive("(Tensor a, Tensor b, bool left) -> (Tensor, Tensor)", _like_solution)
def _solve(a: Traced, b: Traced, left: bool) -> tuple[Traced, Traced]:
    batch = Batch(a)
    packed, _, order, info = factor(batch)
    packed = batch.restore(stacks.spoiled(info > 0, packed), dtype=DOUBLE)
    order = batch.restore(order, dtype=order.dtype)
    return solve_on_a_side(packed, order, a.rank, b, left), batch.restore(info, 0, INT32)


@decomposition(aten.linalg_solve_ex.default)
def solve_ex(a: Tensor, b: Tensor, *, left: bool, check_errors: bool) -> tuple[Tensor, Tensor]:
    if not holds_vectors(a, b):
        return _solve(a, b, left)
    x, info = _solve(a, b.unsqueeze(-1), left)
    return x.squeeze(-1), info


@decomposition(aten.linalg_solve.default)
def solve(a: Tensor, b: Tensor, *, left: bool) -> Tensor:
    return solve_ex(a, b, left=left, check_errors=True)[0]


def holds_vectors(a: Tensor, b: Tensor) -> bool:
    """PyTorch's rule for a right-hand side. The example's sizes decide, as they did in capture."""
    return b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1])


@translation(aten.linalg_solve_triangular.default)
def solve_triangular(
    t: Traced, b: Traced, *, upper: bool, left: bool, unitriangular: bool
) -> Traced:
    rank = max(t.rank, b.rank)
    if not left:
        t, b, upper = transposed(t, t.rank), transposed(b, b.rank), not upper
    wide = broadcast_batch(b.to(DOUBLE), t)
    x = substitute(t.to(DOUBLE), wide, upper=upper, unit=unitriangular)
    return (x if left else transposed(x, rank)).to(b.dtype)


@decomposition(aten.triangular_solve.default, takes_complex=True)
def triangular_solve(
    b: Tensor, a: Tensor, upper: bool, transpose: bool, unit: bool
) -> tuple[Tensor, Tensor]:
    t = a.mT if transpose else a
    x = torch.linalg.solve_triangular(t, b, upper=upper != transpose, unitriangular=unit)
    return x, a.expand(*x.shape[:-2], -1, -1)


@translation(aten.linalg_cholesky_ex.default)
def cholesky_ex(a: Traced, *, upper: bool, check_errors: bool) -> tuple[Traced, Traced]:
    batch = Batch(a)
    size, given = a.size(-1), batch.stack
    rows, columns = row_numbers(size), positions(size)
    symmetric = op.Where(rows < columns if upper else rows > columns, given, transposed(given))
    reduced = loop(
        stacks.steps(size, given),
        lambda k, rest: eliminate(rest, op.Unsqueeze(k, [0]), rows, columns),
        symmetric,
    )
    pivots = stacks.diagonal(reduced)
    positive = (pivots > 0.0) & (pivots >= stacks.diagonal(given) * noise_level(batch.dtype))
    info = stacks.first_flag(~positive | op.IsInf(pivots))
    lower = stacks.spoiled(info > 0, op.Trilu(reduced / op.Sqrt(pivots), upper=0))
    result = transposed(lower) if upper else lower
    return batch.restore(result), batch.restore(info, 0, INT32)


@decomposition(aten.linalg_cholesky.default, takes_complex=True)
def cholesky(a: Tensor, upper: bool) -> Tensor:
    return torch.linalg.cholesky_ex(a, upper=upper)[0]


if hasattr(aten, "cholesky"):  # torch 2.14 has only linalg.cholesky.
    decomposition(aten.cholesky.default, takes_complex=True)(cholesky)


@decomposition(aten.cholesky_solve.default, takes_complex=True)
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    wide = b.dtype if b.is_complex() else torch.float64
    pair = [factor.to(wide), factor.to(wide).conj_physical().mT]
    first, second = reversed(pair) if upper else pair
    half = torch.linalg.solve_triangular(first, b.to(wide), upper=False)
    return torch.linalg.solve_triangular(second, half, upper=True).to(b.dtype)


@translation(aten.cholesky_inverse.default)
def cholesky_inverse(factor: Traced, upper: bool) -> Traced:
    batch, size = Batch(factor), factor.size(-1)
    lower = transposed(batch.stack) if upper else batch.stack
    half = substitute(lower, stacks.identities(lower, size, size), upper=False)
    inverse = substitute(transposed(lower), half, upper=True)
    symmetric = op.Where(row_numbers(size) > positions(size), inverse, transposed(inverse))
    singular = stacks.first_flag(op.Equal(stacks.diagonal(batch.stack), 0.0)) > 0
    return batch.restore(stacks.spoiled(singular, symmetric))
