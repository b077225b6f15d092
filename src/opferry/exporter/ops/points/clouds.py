"""``fps``, ``knn`` and ``radius``, with the very results of torch-cluster.

Cloud ``i`` has the rows from ``pointers[i]`` to the next. A search takes a block of queries a step.

A matrix product rules out the pairs that are too far apart even with its rounding. The few that
remain are measured exactly, and put in the order in which a k-d tree would meet them.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opferry.exporter.ops.points import kd_tree
from opferry.exporter.registry import natively, primitive
from opferry.graph.builder import INT64, Traced, constant, dims, loop, native, op

_BLOCK = 2**19  # Pairs held at one time.


def some_count() -> torch.SymInt:
    """For a shape function: a length that depends on the data."""
    return torch.library.get_ctx().new_dynamic_size()


def width_of(points: Traced) -> int | None:
    """The number of coordinates of a translation's argument, if it is fixed."""
    width = dims(points)[1]
    return width if isinstance(width, int) else None


def cloud_of(points: Traced, pointers: Traced, cloud: Traced) -> tuple[Traced, Traced]:
    """The rows of one cloud, and the number of the first."""
    first = op.Gather(pointers, cloud)
    return points.slice(0, first, op.Gather(pointers, cloud + 1)), first


def sum_in_order(rows: Traced, count: int | None) -> Traced:
    """One row, added up from the first to the last, since the rounding decides between ties."""
    if count is None:
        return op.ReduceSum(rows, [0])
    return op.Sum(*op.Split(rows, num_outputs=count)) if count > 1 else rows


@primitive(
    "(Tensor x, Tensor pointers, Tensor counts, Tensor starts) -> Tensor",
    lambda x, pointers, *_: pointers.new_empty(some_count()),
)
def farthest_points(x: Traced, pointers: Traced, counts: Traced, starts: Traced) -> Traced:
    """One pass over a cloud for each point that is chosen."""

    def sample(cloud: Traced, earlier: Traced) -> Traced:
        points, first = cloud_of(x, pointers, cloud)
        columns = op.Transpose(points, perm=[1, 0])

        def choose(_: Traced, taken: Traced, chosen: Traced, reach: Traced) -> list[Traced]:
            gaps = columns - op.Gather(columns, chosen, axis=1)
            reach = op.Min(reach, sum_in_order(gaps * gaps, width_of(x)))
            farthest = op.ArgMax(op.Where(op.IsNaN(reach), math.inf, reach), axis=1, keepdims=0)
            return [op.Concat(taken, chosen, axis=0), farthest, reach]

        unreached = op.Expand(constant(math.inf, x.dtype), [1, points.size(0)])
        start = op.Gather(starts, [cloud])
        taken = loop(op.Gather(counts, cloud), choose, constant([]), start, unreached)[0]
        return op.Concat(earlier, taken + first, axis=0)

    return loop(counts.size(0), sample, constant([]))


def _squared_lengths(gaps: Traced, width: int | None) -> Traced:
    """Of each row, with the squares added in fours, as torch-cluster adds them."""
    squares = op.Transpose(gaps * gaps, perm=[1, 0])
    if width is not None and width >= 8:
        whole = width // 4 * 4
        fours = op.Sum(*(squares.slice(0, start, whole, 4) for start in range(4)))
        squares = op.Concat(fours, squares.slice(0, whole), axis=0) if whole < width else fours
        width = width // 4 + width % 4
    return op.Squeeze(sum_in_order(squares, width), [0])


def _finite(points: Traced) -> Traced:
    return op.Where(abs(points) < math.inf, points, 0.0)


def _sorted_by(*keys: Traced) -> Traced:
    """The order by the last key, then by the one before it, and so on."""
    order = op.Range(0, keys[0].size(0), 1)
    for key in keys:
        step = op.TopK(op.Gather(key, order), op.Shape(key), axis=0, largest=0)[1]
        order = op.Gather(order, step)
    return order


class _Sieve:
    """Bounds from below on the squared distances to the points of one cloud."""

    def __init__(self, points: Traced) -> None:
        self.limits = np.finfo(points.dtype.numpy())
        # The share of two squared lengths that rounding can take from their distance.
        self.slack = (points.size(1) * 2 + 32).to(points.dtype) * float(self.limits.eps)
        self.size, finite = points.size(0), _finite(points)
        self.centre = op.ReduceSum(finite, [0]) / op.Max(self.size, 1).to(points.dtype)
        centred = finite - self.centre
        self.lengths = op.ReduceSum(centred * centred, [1], keepdims=0)
        is_lost = op.IsNaN(op.ReduceSum(points * 0.0, [1], keepdims=0))
        self.offsets = op.Where(is_lost, math.inf, self.lengths * (1.0 - self.slack))
        self.columns = op.Transpose(centred, perm=[1, 0]) * -2.0

    def candidates(self, queries: Traced, count: Traced, limit: float | None) -> Traced:
        """The pairs that may be within the limit, or without one among the ``count`` nearest."""
        centred = _finite(queries) - self.centre
        own = op.ReduceSum(centred * centred, [1])
        scores = centred @ self.columns + self.offsets
        if limit is None:
            best, places = op.TopK(scores, [op.Min(count, self.size)], axis=1, largest=0)
            bound = best + (op.Gather(self.lengths, places) + own) * self.slack * 2.0
            bound = op.ReduceMax(bound, [1])
        else:
            bound = (1.0 + self.slack) * limit - own * (1.0 - self.slack)
        return op.NonZero(~(scores > bound + float(self.limits.tiny)))


def _search(
    x: Traced,
    y: Traced,
    ptr_x: Traced,
    ptr_y: Traced,
    wanted: int | Traced,
    limit: float | None = None,
    skip_same: bool = False,
) -> Traced:
    count, tree = wanted + constant(0), kd_tree.grow(_finite(x), ptr_x)

    def search_cloud(cloud: Traced, found: Traced) -> Traced:
        (points, first_x), (queries, first_y) = cloud_of(x, ptr_x, cloud), cloud_of(y, ptr_y, cloud)
        sieve = _Sieve(points)
        height = _BLOCK / op.Max(sieve.size, 1) + 1

        def search_block(block: Traced, found: Traced) -> Traced:
            top = block * height
            pairs = sieve.candidates(queries.slice(0, top, top + height), count, limit)
            pairs = pairs + op.Unsqueeze(constant([first_y + top, first_x]), [1])
            query, point = op.Gather(pairs, 0), op.Gather(pairs, 1)
            asked = op.Gather(y, query)
            distance = _squared_lengths(op.Gather(x, point) - asked, width_of(x))
            turn = tree.turns(point, asked)
            near = distance < (math.inf if limit is None else limit)
            near = near & ~op.Equal(query, point) if skip_same else near
            query, point, distance, turn = (
                op.Compress(each, near) for each in (query, point, distance, turn)
            )
            keys = [turn, distance, query] if limit is None else [query * x.size(0) + turn]
            point = op.Gather(point, _sorted_by(*keys))
            # The queries ascend, so one that also stands `count` places before has had its share.
            lead = op.Expand(constant(-1), [op.Min(count, query.size(0))])
            kept = op.Concat(lead, query, axis=0).slice(0, 0, query.size(0)) < query
            rows = (op.Unsqueeze(op.Compress(each, kept), [0]) for each in (query, point))
            return op.Concat(found, op.Concat(*rows, axis=0), axis=1)

        blocks = (queries.size(0) + height - 1) / height
        return loop(op.Where(op.Min(sieve.size, count) > 0, blocks, 0), search_block, found)

    clouds = op.Min(ptr_x.size(0), ptr_y.size(0)) - 1
    return loop(clouds, search_cloud, constant(np.zeros((2, 0), np.int64)))


def _like_pairs(x: Tensor, y: Tensor, pointers: Tensor, *_: object) -> Tensor:
    return pointers.new_empty(2, some_count())


_CLOUDS = "Tensor x, Tensor y, Tensor ptr_x, Tensor ptr_y, SymInt count"


@primitive(f"({_CLOUDS}) -> Tensor", _like_pairs)
def nearest_neighbors(*arguments: Any) -> Traced:
    return _search(*arguments)


@primitive(f"({_CLOUDS}, float r, bool skip_same) -> Tensor", _like_pairs)
def radius_neighbors(
    x: Traced, y: Traced, ptr_x: Traced, ptr_y: Traced, count: int | Traced, r: float, skip: bool
) -> Traced:
    return _search(x, y, ptr_x, ptr_y, count, r * r, skip)


@natively(farthest_points)
def _farthest(x: Traced, pointers: Traced, counts: Traced, starts: Traced) -> Traced:
    return native("FarthestPoints", [x, pointers, counts, starts], [INT64])[0]


@natively(nearest_neighbors)
def _nearest(x: Traced, y: Traced, ptr_x: Traced, ptr_y: Traced, count: int | Traced) -> Traced:
    return native("NearestNeighbors", [x, y, ptr_x, ptr_y, constant([count])], [INT64])[0]


@natively(radius_neighbors)
def _radius(
    x: Traced, y: Traced, ptr_x: Traced, ptr_y: Traced, count: int | Traced, r: float, skip: bool
) -> Traced:
    inputs = [x, y, ptr_x, ptr_y, constant([count]), constant(r * r, x.dtype)]
    return native("RadiusNeighbors", inputs, [INT64], skip_same=skip)[0]
