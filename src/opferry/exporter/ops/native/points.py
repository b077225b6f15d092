"""Sampling and neighbour search on point clouds."""

from opferry.exporter.ops.native.node import native
from opferry.exporter.ops.points.clouds import farthest_points, nearest_neighbors, radius_neighbors
from opferry.exporter.registry import translation
from opferry.graph.builder import INT64, Traced, constant


@translation(farthest_points, native=True)
def _farthest(x: Traced, pointers: Traced, counts: Traced, starts: Traced) -> Traced:
    return native("FarthestPoints", [x, pointers, counts, starts], [INT64])[0]


@translation(nearest_neighbors, native=True)
def _nearest(x: Traced, y: Traced, ptr_x: Traced, ptr_y: Traced, count: int | Traced) -> Traced:
    return native("NearestNeighbors", [x, y, ptr_x, ptr_y, constant([count])], [INT64])[0]


@translation(radius_neighbors, native=True)
def _radius(
    x: Traced, y: Traced, ptr_x: Traced, ptr_y: Traced, count: int | Traced, r: float, skip: bool
) -> Traced:
    inputs = [x, y, ptr_x, ptr_y, constant([count]), constant(r * r, x.dtype)]
    return native("RadiusNeighbors", inputs, [INT64], skip_same=skip)[0]
