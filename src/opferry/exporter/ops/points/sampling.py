"""Farthest-point sampling: one pass over a cloud for each point that is chosen."""

import math

from opferry.exporter.ops.points.clouds import cloud_of, some_count, sum_in_order, width_of
from opferry.exporter.registry import primitive
from opferry.graph.builder import Traced, constant, loop, op


@primitive(
    "(Tensor x, Tensor pointers, Tensor counts, Tensor starts) -> Tensor",
    lambda x, pointers, *_: pointers.new_empty(some_count()),
)
def farthest_points(x: Traced, pointers: Traced, counts: Traced, starts: Traced) -> Traced:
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
