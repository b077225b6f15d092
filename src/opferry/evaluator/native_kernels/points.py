"""Distances, sampling and neighbour search."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from opferry.evaluator.native_kernels.linalg import require_matrices, single_value

_LEAF_SIZE = 10


def _require_same_width(x: np.ndarray, y: np.ndarray) -> None:
    if x.shape[-1] != y.shape[-1]:
        raise ValueError("x and y differ in their number of coordinates")


def distances(x: np.ndarray, y: np.ndarray, *, p: float = 2.0) -> np.ndarray:
    if p not in (1, 2, np.inf):
        raise ValueError("attribute 'p' must be 1, 2 or infinity")
    require_matrices(x=x, y=y)
    _require_same_width(x, y)
    total = np.zeros((*np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-2]))
    for axis in range(x.shape[-1]):
        gaps = np.abs(x[..., :, None, axis].astype(np.float64) - y[..., None, :, axis])
        total = np.fmax(total, gaps) if p == np.inf else total + gaps**p
    return np.sqrt(total) if p == 2 else total


def _clouds(name: str, points: np.ndarray, pointers: np.ndarray) -> list[np.ndarray]:
    """The row numbers of each cloud."""
    if points.ndim != 2 or not points.shape[1]:
        raise ValueError(f"{name} {points.shape} must have rank 2, and at least one coordinate")
    if pointers.ndim != 1 or not pointers.size:
        raise ValueError(f"{name} needs a vector of at least one pointer")
    if any(first > last for first, last in itertools.pairwise([0, *pointers, len(points)])):
        raise ValueError(f"{name} needs pointers that ascend, between 0 and {len(points)}")
    return [np.arange(*ends) for ends in itertools.pairwise(pointers)]


def farthest_points(x: np.ndarray, pointers: np.ndarray, counts: Any, starts: Any) -> np.ndarray:
    clouds, samples = _clouds("x", x, pointers), []
    if not counts.shape == starts.shape == (len(clouds),):
        raise ValueError("counts and starts must have one entry for each cloud")
    for rows, count, chosen in zip(clouds, counts, starts, strict=True):
        if not 0 <= count < 2**31:
            raise ValueError(f"counts holds {count}, which is no number of points")
        if count and not 0 <= chosen < len(rows):
            raise ValueError(f"starts holds {chosen}, which is out of range for its cloud")
        columns, reach = x[rows].T.copy(), np.full(len(rows), np.inf, x.dtype)
        for _ in range(count):
            samples.append(rows[chosen])
            reach = np.minimum(reach, sum(np.square(columns - columns[:, chosen, None])))
            chosen = np.where(np.isnan(reach), np.inf, reach).argmax()
    return np.array(samples, np.int64)


def _partition(rows: np.ndarray, belongs: np.ndarray) -> int:
    size = int(belongs.sum())
    front, back = np.flatnonzero(~belongs[:size]), size + np.flatnonzero(belongs[size:])[::-1]
    rows[front], rows[back] = rows[back], rows[front]
    return size


def _turns(points: np.ndarray) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Grow a k-d tree. The function tells when its search for a query meets the given rows."""
    points = np.where(np.isfinite(points), points, 0)
    order, levels = np.arange(len(points)), []
    nodes = [(0, len(points), points.min(0), points.max(0))]
    while nodes := [node for node in nodes if node[1] - node[0] > _LEAF_SIZE]:
        axes, shifts = np.zeros((2, len(points)), np.int64)
        gaps, children = np.zeros((2, len(points)), points.dtype), []
        for first, last, low, high in nodes:
            rows, sides = order[first:last], high - low
            is_long = sides > sides.max() * (1 - points.dtype.type(1e-5))
            axis = np.where(is_long, np.ptp(points[rows], axis=0), -1).argmax()
            values = points[:, axis]
            cut = np.clip((low[axis] + high[axis]) / 2, values[rows].min(), values[rows].max())
            below = _partition(rows, values[rows] < cut)
            half = np.clip(len(rows) // 2, below, _partition(rows, values[rows] <= cut))
            left, right, is_cut = rows[:half], rows[half:], np.arange(len(low)) == axis
            axes[rows], shifts[left], shifts[right] = axis, len(right), -len(left)
            gaps[0, rows], gaps[1, rows] = values[left].max(), values[right].min()
            children.append((first, first + half, low, np.where(is_cut, cut, high)))
            children.append((first + half, last, np.where(is_cut, cut, low), high))
        levels.append((axes, *gaps, shifts))
        nodes = children
    places = order.argsort()

    def turns(query: np.ndarray, rows: np.ndarray) -> np.ndarray:
        total = places[rows]
        for axes, left_high, right_low, shifts in levels:
            value = query[axes[rows]]
            total += shifts[rows] * ((value - left_high[rows]) + (value - right_low[rows]) >= 0)
        return total

    return turns


def _squared_lengths(gaps: np.ndarray) -> np.ndarray:
    squares, whole = np.square(gaps).T, gaps.shape[1] // 4 * 4
    fours = [functools.reduce(np.add, squares[i : i + 4]) for i in range(0, whole, 4)]
    return sum([*fours, *squares[whole:]], np.zeros(len(gaps), gaps.dtype))


def _neighbors(inputs: tuple[np.ndarray, ...], limit: Any, skip_same: bool) -> np.ndarray:
    x, y, ptr_x, ptr_y, wanted = inputs
    clouds = zip(_clouds("x", x, ptr_x), _clouds("y", y, ptr_y), strict=False)
    _require_same_width(x, y)
    if (count := single_value("count", wanted)) < 0:
        raise ValueError("count must not be negative")
    pairs = [np.empty((2, 0), np.int64)]
    for rows, queries in (cloud for cloud in clouds if len(cloud[0]) and count):
        points = x[rows]
        turns = _turns(points)
        for query in queries:
            lengths = _squared_lengths(points - y[query])
            if limit is None:
                near = lengths < np.inf
                near &= ~(lengths > np.sort(lengths)[:count][-1])
            else:
                near = (lengths < limit) & ~((rows == query) & bool(skip_same))
            found = np.flatnonzero(near)
            keys = [turns(y[query], found), *([lengths[found]] if limit is None else [])]
            found = rows[found[np.lexsort(keys)[:count]]]
            pairs.append(np.stack([np.full_like(found, query), found]))
    return np.concatenate(pairs, 1)


def nearest_neighbors(*inputs: np.ndarray) -> np.ndarray:
    return _neighbors(inputs, None, False)


def radius_neighbors(*inputs: np.ndarray, skip_same: bool = False) -> np.ndarray:
    return _neighbors(inputs[:-1], single_value("squared_radius", inputs[-1]), skip_same)
