"""Sampling and neighbour search on point clouds."""

from opferry.exporter.ops.native.node import native, natively
from opferry.exporter.ops.points.clouds import farthest_points, nearest_neighbors, radius_neighbors
from opferry.graph.builder import INT64, Traced, constant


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
