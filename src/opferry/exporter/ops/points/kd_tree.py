"""The order in which a k-d tree meets the points, which native/kernels/kd_tree.h specifies.

That order decides which neighbours torch-cluster keeps when there are too many, or when several
are equally near. The trees of all clouds grow at once, a level a step. Every tensor has one row
for each place in the tree's order, and a row holds what is known of the node around that place.
"""

import math
from typing import NamedTuple

from opferry.graph.builder import INT64, Traced, constant, loop, op

_LEAF_SIZE = 10


class _Nodes:
    """For each place, the first place of its node and the place after the last."""

    def __init__(self, first: Traced, last: Traced) -> None:
        self.first, self.last = first, last
        self.places = op.Range(0, first.size(0), 1)

    def extreme(self, values: Traced, reduction: str, rank: int = 1) -> Traced:
        index = (
            op.Expand(op.Unsqueeze(self.first, [1]), op.Shape(values)) if rank > 1 else self.first
        )
        return op.Gather(op.ScatterElements(values, index, values, reduction=reduction), self.first)

    def counted(self, flags: Traced) -> tuple[Traced, Traced]:
        """How many flags come before each node, and how many up to its end."""
        running = op.Concat([0], op.CumSum(flags.to(INT64), 0), axis=0)
        return op.Gather(running, self.first), op.Gather(running, self.last)

    def partition(self, belongs: Traced) -> tuple[Traced, Traced]:
        """The permutation that brings these places to the front of each node, and their number."""
        before, through = self.counted(belongs)
        in_front = self.places - self.first < through - before
        strays = in_front & ~belongs
        front = op.Compress(self.places, strays)
        back = op.Compress(self.places, belongs & ~in_front)
        # The first stray in front changes places with the last behind, and so on.
        earlier, all_strays = self.counted(strays)
        mirrored = op.Gather(earlier + all_strays - 1, front) - op.Range(0, front.size(0), 1)
        back = op.Gather(back, mirrored)
        targets, sources = op.Concat(front, back, axis=0), op.Concat(back, front, axis=0)
        return op.ScatterElements(self.places, targets, sources), through - before


class Tree(NamedTuple):
    """The last four have one column for each level."""

    place_of: Traced  # By the row of a point.
    axis: Traced
    left_high: Traced
    right_low: Traced
    shift: Traced  # How far a place moves when the search takes the right child first.

    def turns(self, rows: Traced, queries: Traced) -> Traced:
        """When the search for each query meets the point in that row."""
        places = op.Gather(self.place_of, rows)
        axis, left_high, right_low, shift = (op.Gather(each, places) for each in self[1:])
        value = op.GatherElements(queries, axis, axis=1)
        right_first = (value - left_high) + (value - right_low) >= 0.0
        return places + op.ReduceSum(right_first.to(INT64) * shift, [1], keepdims=0)


def _roots(pointers: Traced, size: Traced) -> _Nodes:
    marks = op.ScatterElements(
        op.Expand(constant(0), [size + 1]), pointers, pointers * 0 + 1, reduction="add"
    )
    cloud, bounds = op.CumSum(marks, 0).slice(0, 0, size), constant([0, pointers, size])
    return _Nodes(op.Gather(bounds, cloud), op.Gather(bounds, cloud + 1))


def grow(points: Traced, pointers: Traced) -> Tree:
    """The trees of clouds whose coordinates are all finite."""
    size = points.size(0)

    def split(_: Traced, *state: Traced) -> list[Traced]:
        first, last, order, low, high, *log = state
        nodes, placed = _Nodes(first, last), op.Gather(points, order)
        least, greatest = (nodes.extreme(placed, each, rank=2) for each in ("min", "max"))
        sides = high - low
        is_long = sides > op.ReduceMax(sides, [1]) * (1.0 - constant(1e-5, points.dtype))
        axis = op.ArgMax(op.Where(is_long, greatest - least, -1.0), axis=1)

        def along_axis(table: Traced) -> Traced:
            return op.Squeeze(op.GatherElements(table, axis, axis=1), [1])

        centre = (along_axis(low) + along_axis(high)) / 2.0
        cut = op.Min(op.Max(centre, along_axis(least)), along_axis(greatest))
        # All of a leaf goes to the left, and so stays as it is.
        cut = op.Where(last - first > _LEAF_SIZE, cut, math.inf)
        values, counts = along_axis(placed), []
        for compare in (op.Less, op.LessOrEqual):
            moved, count = nodes.partition(compare(values, cut))
            values, order = op.Gather(values, moved), op.Gather(order, moved)
            counts.append(count)
        middle = first + op.Min(op.Max((last - first) / 2, counts[0]), counts[1])
        is_left = nodes.places < middle

        left_high = nodes.extreme(op.Where(is_left, values, -math.inf), "max")
        right_low = nodes.extreme(op.Where(is_left, math.inf, values), "min")
        shift = op.Where(is_left, last, first) - middle
        level = [axis, *(op.Unsqueeze(each, [1]) for each in (left_high, right_low, shift))]
        is_cut, on_left = op.Equal(op.Range(0, points.size(1), 1), axis), op.Unsqueeze(is_left, [1])
        return [
            op.Where(is_left, first, middle),
            op.Where(is_left, middle, last),
            order,
            op.Where(is_cut & ~on_left, op.Unsqueeze(cut, [1]), low),
            op.Where(is_cut & on_left, op.Unsqueeze(cut, [1]), high),
            *(op.Concat(*pair, axis=1) for pair in zip(log, level, strict=True)),
        ]

    roots = _roots(pointers, size)
    box = [roots.extreme(points, each, rank=2) for each in ("min", "max")]
    types = (INT64, points.dtype, points.dtype, INT64)
    blank = [op.Expand(constant(0, dtype), [size, 1]) for dtype in types]
    _, _, order, _, _, *log = loop(
        size,
        split,
        *(roots.first, roots.last, roots.places, *box, *blank),
        proceed=lambda first, last, *_: op.ReduceMax(last - first, keepdims=0) > _LEAF_SIZE,
    )
    return Tree(op.ScatterElements(order, order, roots.places), *log)
