"""LU factors, and the determinants that follow from them."""

from typing import Any

import torch
from torch import Tensor

from opferry.exporter.ops.linalg.elimination import exchanged, factor, solve_on_a_side
from opferry.exporter.ops.linalg.stacks import (
    Batch,
    diagonal,
    identity,
    positions,
    row_numbers,
    spoiled,
    stacked,
    steps,
    transposed,
)
from opferry.exporter.registry import Unsupported, decomposition, primitive, translation
from opferry.graph.builder import DOUBLE, FLOAT, INT32, INT64, Traced, loop, op

aten = torch.ops.aten


def _require_pivoting(pivot: bool) -> None:
    if not pivot:
        raise Unsupported("LU without pivoting is unstable, and PyTorch has none on a CPU")


def _row_order(pivots: Traced, height: Traced) -> Traced:
    """The stack of row numbers that LAPACK's exchanges, counted from 1, lead to."""
    swaps = stacked(op.Unsqueeze(pivots, [-2]), INT64) - 1
    swaps = op.Where(swaps < 0, height, swaps)  # An error in ORT, not a count from the end.
    rows = row_numbers(height)

    def step(k: Traced, order: Traced) -> Traced:
        other = op.Gather(swaps, [k], axis=2)
        return op.GatherElements(order, exchanged(rows, k, other), axis=1)

    return loop(steps(swaps.size(2), swaps), step, op.Expand(rows, [swaps.size(0), height, 1]))


def _permutation(order: Traced) -> Traced:
    return op.Equal(row_numbers(order.size(1)), transposed(order))


def _triangles(packed: Traced) -> tuple[Traced, Traced]:
    height = packed.size(1)
    count = op.Min(height, packed.size(2))
    lower = op.Trilu(packed.slice(2, stop=count), -1, upper=0) + identity(height, count)
    return lower, op.Trilu(packed.slice(1, stop=count))


@translation(aten.linalg_lu_factor_ex.default)
def lu_factor_ex(a: Traced, *, pivot: bool, check_errors: bool) -> tuple[Traced, ...]:
    _require_pivoting(pivot)
    batch = Batch(a)
    packed, swaps, _, info = factor(batch)
    return batch.restore(packed), batch.restore(swaps + 1, 1, INT32), batch.restore(info, 0, INT32)


@decomposition(aten.linalg_lu_factor.default)
def lu_factor(a: Tensor, *, pivot: bool) -> tuple[Tensor, Tensor]:
    # A singular matrix has factors too. Its zero pivot shows in any solve.
    return torch.linalg.lu_factor_ex(a, pivot=pivot)[:2]


@translation(aten.linalg_lu.default)
def lu(a: Traced, *, pivot: bool) -> list[Traced]:
    _require_pivoting(pivot)
    batch = Batch(a)
    packed, _, order, _ = factor(batch)
    return [batch.restore(each) for each in (_permutation(order), *_triangles(packed))]


@translation(aten.lu_unpack.default)
def lu_unpack(packed: Traced, pivots: Traced, data: bool, permutation: bool) -> list[Traced]:
    batch = Batch(packed)
    results = [batch.nothing() for _ in "PLU"]
    if permutation:
        results[0] = batch.restore(_permutation(_row_order(pivots, packed.size(-2))))
    if data:
        results[1:] = map(batch.restore, _triangles(batch.stack))
    return results


@translation(aten.linalg_lu_solve.default)
def lu_solve(packed: Traced, pivots: Traced, b: Traced, *, left: bool, adjoint: bool) -> Traced:
    order = Batch(packed).restore(_row_order(pivots, packed.size(-2)), dtype=INT64)
    return solve_on_a_side(packed.to(DOUBLE), order, packed.rank, b, left, adjoint)


def _signed_pivots(batch: Batch) -> Traced:
    """A row of numbers whose product is the determinant."""
    packed, swaps, _, _ = factor(batch)
    pivots = diagonal(packed)
    return op.Where(op.Equal(swaps, positions(swaps.size(2))), pivots, -pivots)


def _sign_and_log(pivots: Traced) -> tuple[Traced, Traced]:
    return op.ReduceProd(op.Sign(pivots), [2]), op.ReduceSum(op.Log(abs(pivots)), [2])


@translation(aten.linalg_det.default, aten.det.default)
def det(a: Traced) -> Any:
    if a.dtype == FLOAT:
        return NotImplemented  # ORT has a kernel for this type.
    batch = Batch(a)
    pivots = _signed_pivots(batch)
    product = op.ReduceProd(pivots, [2])
    sign, log = _sign_and_log(pivots)
    # A product may leave the range of float64 on its way to a result that is inside it.
    in_range = (abs(product) > 0.0) & ~op.IsInf(product)
    return batch.restore(op.Where(in_range, product, sign * op.Exp(log)), 0)


@primitive("(Tensor a) -> (Tensor, Tensor)", lambda a: [a.new_empty(a.shape[:-2]) for _ in "sl"])
def _slogdet(a: Traced) -> list[Traced]:
    batch = Batch(a)
    return [batch.restore(each, 0) for each in _sign_and_log(_signed_pivots(batch))]


@decomposition(aten.linalg_slogdet.default)
def slogdet(a: Tensor) -> tuple[Tensor, Tensor]:
    return _slogdet(a)


@translation(aten.logdet.default)
def logdet(a: Traced) -> Traced:
    batch = Batch(a)
    sign, log = _sign_and_log(_signed_pivots(batch))
    return batch.restore(spoiled(sign < 0.0, log), 0)
