"""What the linear algebra translations share.

They work on a *stack*: float64 matrices under one batch axis. A number that belongs to a matrix
has shape ``[batch, 1, 1]``, so that it broadcasts. Sizes are always read at run time.
"""

import math
from typing import Any

import onnx_ir as ir

from opferry.graph.builder import DOUBLE, INT64, Traced, constant, op

EPSILON = 2.0**-52


class Batch:
    """Takes matrices to a stack, and results back to the batch axes and type of the input."""

    def __init__(self, matrices: Traced) -> None:
        self.dtype = matrices.dtype
        self.axes = op.Shape(matrices, end=-2)
        self.stack = stacked(matrices)

    def restore(self, stack: Traced, rank: int = 2, dtype: ir.DataType | None = None) -> Traced:
        """``rank`` is 2 for matrices, 1 for rows and 0 for numbers."""
        shape = op.Concat(self.axes, op.Shape(stack, start=3 - rank), axis=0) if rank else self.axes
        return op.Reshape(stack, shape, allowzero=1).to(dtype or self.dtype)

    def nothing(self) -> Traced:
        """What PyTorch returns for a result that was not asked for."""
        return constant([], self.dtype)


def stacked(matrices: Traced, dtype: ir.DataType = DOUBLE) -> Traced:
    count = op.ReduceProd(op.Concat(op.Shape(matrices, end=-2), [1], axis=0))
    shape = op.Concat(count, op.Shape(matrices, start=-2), axis=0)
    return op.Reshape(matrices, shape, allowzero=1).to(dtype)


def transposed(matrices: Traced, rank: int = 3) -> Traced:
    return op.Transpose(matrices, perm=[*range(rank - 2), rank - 1, rank - 2])


def filled(shape: Any, value: float = 0.0, dtype: ir.DataType = DOUBLE) -> Traced:
    return op.ConstantOfShape(shape, value=ir.tensor([value], dtype))


def positions(count: Traced) -> Traced:
    """0, 1, ... A ``Range`` would be folded into a constant that grows with the matrix."""
    return op.CumSum(filled([count], 1, INT64), 0, exclusive=1)


def row_numbers(count: Traced) -> Traced:
    """``positions`` as a column."""
    return op.Unsqueeze(positions(count), [1])


def identity(rows: Traced, columns: Traced) -> Traced:
    return op.Equal(row_numbers(rows), positions(columns)).to(DOUBLE)


def identities(like: Traced, rows: Traced, columns: Traced) -> Traced:
    """One identity for each matrix of a stack."""
    return op.Expand(identity(rows, columns), [like.size(0), rows, columns])


def diagonal(stack: Traced) -> Traced:
    """The diagonal of each matrix, as a row."""
    rows, columns = stack.size(1), stack.size(2)
    # The optimiser would turn a Flatten into a Reshape that fails on an empty batch.
    flat = op.Reshape(stack, [stack.size(0), rows * columns], allowzero=1)
    cells = positions(op.Min(rows, columns)) * (columns + 1)
    return op.Gather(flat, op.Unsqueeze(cells, [0]), axis=1)


def take_rows(matrices: Traced, order: Traced) -> Traced:
    """Reorder each matrix by its own column of row numbers."""
    return op.GatherElements(matrices, op.Expand(order, op.Shape(matrices)), axis=-2)


def steps(count: int | Traced, stack: Traced) -> Traced:
    """``count``, or no step on an empty stack, which many of ORT's kernels refuse."""
    return op.Where(op.Size(stack) > 0, count, 0)


def not_finite(stack: Traced) -> Traced:
    return op.IsNaN(op.ReduceSum(stack - stack, [1, 2]))


def spoiled(failed: Traced, result: Traced) -> Traced:
    """NaN in place of each result that failed: a graph cannot raise."""
    return op.Where(failed, math.nan, result)


def first_flag(flags: Traced) -> Traced:
    """LAPACK's ``info``: the place of the first flag in each row, counted from 1, or else 0."""
    lead = filled([flags.size(0), 1, 1], 0.5)
    return op.ArgMax(op.Concat(lead, flags.to(DOUBLE), axis=2), axis=2)


def largest(stack: Traced, axes: list[int]) -> Traced:
    """The largest magnitude, fit to divide by: 1 where there is none."""
    peak = op.ReduceMax(abs(stack), axes)
    return op.Where(peak > 0.0, peak, 1.0)
