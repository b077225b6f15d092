"""Selection by rank, scans, and the variance."""

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple


def _along(axis: int, vector: np.ndarray, x: np.ndarray) -> np.ndarray:
    return vector.reshape(len(vector), *[1] * (x.ndim - axis - 1))


def select(
    x: np.ndarray, ranks: np.ndarray, *, axis: int = -1, propagate_nan: bool = False
) -> tuple[np.ndarray, ...]:
    axis = normalize_axis_index(axis, x.ndim)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if ranks.ndim == 1:
        ranks = np.broadcast_to(_along(axis, ranks, x), (*before, len(ranks), *after))
    if ranks.ndim != x.ndim or ranks.shape != (*before, ranks.shape[axis], *after):
        raise ValueError(f"ranks {ranks.shape} do not match x {x.shape}")
    if (outside := ranks[(ranks < 0) | (ranks >= length)]).size:
        raise ValueError(
            f"ranks holds {outside[0]}, which is out of range for a length of {length}"
        )
    if propagate_nan:
        numbers = (~np.isnan(x)).sum(axis, keepdims=True)
        ranks = np.where(numbers < length, numbers, ranks)
    indices = np.take_along_axis(x.argsort(axis, stable=True), ranks, axis).astype(np.int64)
    return np.take_along_axis(x, indices, axis), indices


def running_product(x: np.ndarray, *, axis: int = -1) -> np.ndarray:
    wide = np.float64 if x.dtype.kind == "f" else x.dtype
    return x.cumprod(normalize_axis_index(axis, x.ndim), wide)


def running_log_sum(x: np.ndarray, *, axis: int = -1) -> np.ndarray:
    return np.logaddexp.accumulate(x, normalize_axis_index(axis, x.ndim), np.float64)


def running_extreme(better: np.ufunc, x: np.ndarray, *, axis: int = -1) -> tuple[np.ndarray, ...]:
    axis = normalize_axis_index(axis, x.ndim)
    takes_over = (x == better.accumulate(x, axis)) | np.isnan(x)
    positions = _along(axis, np.arange(x.shape[axis], dtype=np.int64), x)
    indices = np.maximum.accumulate(takes_over * positions, axis)
    return np.take_along_axis(x, indices, axis), indices


def variance(
    x: np.ndarray,
    *,
    axes: tuple[int, ...] = (),
    correction: float = 0.0,
    empty: float = np.nan,
    keepdims: bool = True,
    root: bool = False,
) -> tuple[np.ndarray, ...]:
    if not np.isfinite(correction):
        raise ValueError("attribute 'correction' must be finite")
    over = normalize_axis_tuple(axes or range(x.ndim), x.ndim)
    count = np.prod([x.shape[axis] for axis in over], dtype=np.float64)
    mean = x.sum(over, np.float64, keepdims=True) / count
    distance = x - mean
    distance -= distance.sum(over, keepdims=True) / count  # What rounding left in the mean.
    result = np.square(distance).sum(over, keepdims=True) / max(count - correction, 0.0)
    result = np.where(count == 0, empty, np.sqrt(result) if root else result)
    return (result, mean) if keepdims else (result.squeeze(over), mean.squeeze(over))
