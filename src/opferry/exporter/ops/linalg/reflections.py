"""Householder reflections, with LAPACK's signs.

Everything here is transposed: a column of the matrix is a row of the stack, and so lies
contiguous in memory.
"""

from opferry.exporter.ops.linalg.stacks import (
    filled,
    largest,
    positions,
    row_numbers,
    steps,
    transposed,
)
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
        scale = largest(op.Where(entries >= k, column, 0.0), [2])  # Or squares would overflow.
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

    return loop(steps(count, columns), step, columns, filled([columns.size(0), 1, count]))


def reflect(y: Traced, packed: Traced, weights: Traced, *, backwards: bool) -> Traced:
    """``y @ Q``, or backwards ``y @ Q.T``, where Q is the product of the reflections."""
    count, entries = weights.size(2), positions(packed.size(2))

    def step(index: Traced, y: Traced) -> Traced:
        k = op.Unsqueeze(count - 1 - index if backwards else index, [0])
        head = op.Equal(entries, k).to(y.dtype)
        reflector = op.Where(entries > k, op.Gather(packed, k, axis=1), head)
        return y - (y @ transposed(reflector)) * op.Gather(weights, k, axis=2) * reflector

    return loop(steps(count, y), step, y)
