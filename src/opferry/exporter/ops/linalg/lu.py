"""LU factors by elimination, one row a step; substitution; and the determinants that follow."""

from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from opferry.exporter.ops.linalg import stacks
from opferry.exporter.ops.linalg.stacks import Batch, positions, row_numbers, transposed
from opferry.exporter.registry import Unsupported, aten, decomposition, primitive, translation
from opferry.graph.builder import DOUBLE, FLOAT, INT32, INT64, Traced, loop, op


class Factors(NamedTuple):
    """``A[order] = L @ U``, for a stack."""

    packed: Traced  # L below the diagonal, and U from the diagonal up.
    swaps: Traced  # A row: step k exchanged row k with row swaps[k].
    order: Traced  # A column.
    info: Traced


def noise_level(dtype: ir.DataType | None) -> float:
    """A pivot below this share of what was subtracted from it is a rounded zero.

    Narrower input leaves room for a wide margin: its own rounding is far above this.
    """
    return stacks.EPSILON if dtype == DOUBLE else 2.0**-43


def exchanged(rows: Traced, k: Traced, other: Traced) -> Traced:
    """Row numbers, with ``k`` and ``other`` exchanged."""
    return op.Where(op.Equal(rows, k), other, op.Where(op.Equal(rows, other), k, rows))


def eliminate(a: Traced, k: Traced, rows: Traced, columns: Traced) -> Traced:
    """Subtract row ``k`` (a list of one) from those below it, to the right of column ``k``."""
    row = op.Gather(a, k, axis=1)
    pivot = op.Gather(row, k, axis=2)
    below = (rows > k) & (abs(pivot) > 0.0)
    multipliers = op.Where(below, op.Gather(a, k, axis=2) / pivot, 0.0)
    return a - multipliers * op.Where(columns > k, row, 0.0)


def factor(batch: Batch) -> Factors:
    """LU with partial pivoting. A matrix that is not finite gives NaN."""
    a = batch.stack
    height, width = a.size(1), a.size(2)
    count = op.Min(height, width)
    rows, columns, places = row_numbers(height), positions(width), positions(count)

    def step(index: Traced, a: Traced, swaps: Traced, order: Traced) -> list[Traced]:
        k = op.Unsqueeze(index, [0])
        candidates = op.Where(rows >= k, abs(op.Gather(a, k, axis=2)), -1.0)
        best = op.Max(op.ArgMax(candidates, axis=1), k)  # All of them may be NaN.
        exchange = exchanged(rows, k, best)
        return [
            eliminate(stacks.take_rows(a, exchange), k, rows, columns),
            op.Where(op.Equal(places, k), best, swaps),
            op.GatherElements(order, exchange, axis=1),
        ]

    unmoved = op.Expand(places, [a.size(0), 1, count]), op.Expand(rows, [a.size(0), height, 1])
    reduced, swaps, order = loop(stacks.steps(count, a), step, a, *unmoved)
    pivots = stacks.diagonal(reduced)
    beyond = stacks.filled([a.size(0), 1, width - count], 1.0)  # The columns that have no pivot.
    divisors = op.Concat(op.Where(op.Equal(pivots, 0.0), 1.0, pivots), beyond, axis=2)
    packed = op.Where(rows > columns, reduced / divisors, reduced)

    square = abs(op.Slice(packed, [0, 0], [count, count], [1, 2]))
    subtracted = op.ReduceSum(op.Trilu(square, 1) * transposed(square), [1])
    # An overflow is no zero, and shows by itself.
    noise = op.Where(op.IsInf(subtracted), 0.0, subtracted * noise_level(batch.dtype))
    vanished = (abs(pivots) < noise) | op.Equal(pivots, 0.0)
    # The factors must agree with info, and so must the determinant.
    keep = op.Concat(op.Where(vanished, 0.0, pivots), beyond, axis=2)
    packed = stacks.spoiled(stacks.not_finite(a), op.Where(op.Equal(rows, columns), keep, packed))
    return Factors(packed, swaps, order, stacks.first_flag(vanished))


def broadcast_batch(b: Traced, a: Traced) -> Traced:
    """``b``, with the batch axes of ``a`` as well."""
    return op.Expand(b, op.Concat(op.Shape(a, end=-2), [1, 1], axis=0))


def substitute(t: Traced, b: Traced, *, upper: bool, unit: bool = False) -> Traced:
    """Solve ``t @ x = b``, reading one triangle. The batch axes of ``t`` broadcast to ``b``'s."""
    size = t.size(-1)
    rows, columns = row_numbers(size), positions(size)

    def step(index: Traced, x: Traced) -> Traced:
        k = op.Unsqueeze(size - 1 - index if upper else index, [0])
        row = op.Gather(t, k, axis=-2)
        known = op.Where(columns > k if upper else columns < k, row, 0.0)
        value = op.Gather(b, k, axis=-2) - known @ x
        value = value if unit else value / op.Gather(row, k, axis=-1)
        return op.Where(op.Equal(rows, k), value, x)

    return loop(stacks.steps(size, b), step, stacks.filled(op.Shape(b)))


def solve_factored(packed: Traced, order: Traced, b: Traced) -> Traced:
    """Solve ``A @ x = b`` from the factors of ``A``."""
    rows = stacks.take_rows(broadcast_batch(b, packed), order)
    return substitute(packed, substitute(packed, rows, upper=False, unit=True), upper=True)


def solve_on_a_side(
    packed: Traced, order: Traced, rank: int, b: Traced, left: bool, adjoint: bool = False
) -> Traced:
    """Solve ``A @ x = b`` or ``x @ A = b``, or with ``A.T``. The factors have ``rank`` axes."""
    wide = (b if left else transposed(b, b.rank)).to(DOUBLE)
    if adjoint != left:
        x = solve_factored(packed, order, wide)
    else:
        packed = transposed(packed, rank)
        y = substitute(packed, broadcast_batch(wide, packed), upper=False)
        z = substitute(packed, y, upper=True, unit=True)
        x = op.ScatterElements(z, op.Expand(order, op.Shape(z)), z, axis=-2)
    return (x if left else transposed(x, max(rank, b.rank))).to(b.dtype)


def _require_pivoting(pivot: bool) -> None:
    if not pivot:
        raise Unsupported("LU without pivoting is unstable, and PyTorch has none on a CPU")


def _row_order(pivots: Traced, height: Traced) -> Traced:
    """The stack of row numbers that LAPACK's exchanges, counted from 1, lead to."""
    swaps = stacks.stacked(op.Unsqueeze(pivots, [-2]), INT64) - 1
    swaps = op.Where(swaps < 0, height, swaps)  # An error in ORT, not a count from the end.
    rows = row_numbers(height)

    def step(k: Traced, order: Traced) -> Traced:
        other = op.Gather(swaps, [k], axis=2)
        return op.GatherElements(order, exchanged(rows, k, other), axis=1)

    unmoved = op.Expand(rows, [swaps.size(0), height, 1])
    return loop(stacks.steps(swaps.size(2), swaps), step, unmoved)


def _permutation(order: Traced) -> Traced:
    return op.Equal(row_numbers(order.size(1)), transposed(order))


def _triangles(packed: Traced) -> tuple[Traced, Traced]:
    height = packed.size(1)
    count = op.Min(height, packed.size(2))
    lower = op.Trilu(packed.slice(2, stop=count), -1, upper=0) + stacks.identity(height, count)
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
    pivots = stacks.diagonal(packed)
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


decomposition(aten.linalg_slogdet.default)(_slogdet)


@decomposition(aten.logdet.default)
def logdet(a: Tensor) -> Tensor:
    sign, log = _slogdet(a)
    return torch.where(sign < 0, torch.nan, log)
