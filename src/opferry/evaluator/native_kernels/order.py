"""Selection by rank, and scans."""

import numpy as np
import onnx
from numpy.lib.array_utils import normalize_axis_index

from opferry.evaluator.native_kernels.arguments import attributes


def _along(axis: int, vector: np.ndarray, x: np.ndarray) -> np.ndarray:
    return vector.reshape(len(vector), *[1] * (x.ndim - axis - 1))


def select(node: onnx.NodeProto, x: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, ...]:
    axis, propagate_nan = attributes(node, axis=-1, propagate_nan=False)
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


def _axis(node: onnx.NodeProto, x: np.ndarray) -> int:
    return normalize_axis_index(attributes(node, axis=-1)[0], x.ndim)


def running_product(node: onnx.NodeProto, x: np.ndarray) -> np.ndarray:
    return x.cumprod(_axis(node, x), np.float64 if x.dtype.kind == "f" else None).astype(x.dtype)


def running_log_sum(node: onnx.NodeProto, x: np.ndarray) -> np.ndarray:
    return np.logaddexp.accumulate(x, _axis(node, x), np.float64).astype(x.dtype)


def running_extreme(
    better: np.ufunc, node: onnx.NodeProto, x: np.ndarray
) -> tuple[np.ndarray, ...]:
    axis = _axis(node, x)
    takes_over = (x == better.accumulate(x, axis)) | np.isnan(x)
    positions = _along(axis, np.arange(x.shape[axis], dtype=np.int64), x)
    indices = np.maximum.accumulate(takes_over * positions, axis)
    return np.take_along_axis(x, indices, axis), indices
