"""What the point operators share. Cloud ``i`` has the rows from ``pointers[i]`` to the next."""

import torch

from opferry.graph.builder import Traced, op


def some_count() -> torch.SymInt:
    """For a shape function: a length that depends on the data."""
    return torch.library.get_ctx().new_dynamic_size()


def width_of(points: Traced) -> int | None:
    """The number of coordinates of a translation's argument, if it is fixed."""
    assert points.shape is not None
    width = points.shape[1]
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
