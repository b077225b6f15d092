"""Scatters, and picking by index and by mask."""

from typing import Any

import numpy as np

from opferry.evaluator.native_kernels.linalg import single_value


def _checked(name: str, indices: np.ndarray, length: int) -> np.ndarray:
    outside = indices[(indices < -length) | (indices >= length)]
    if outside.size:
        raise ValueError(
            f"{name} holds {outside[0]}, which is out of range for an axis of length {length}"
        )
    return np.where(indices < 0, indices + length, indices)


def _messages(
    axis: int,
    crop: bool,
    data: np.ndarray,
    indices: np.ndarray,
    updates: np.ndarray,
    shape: np.ndarray | None = None,
    rows: np.ndarray | None = None,
    weights: np.ndarray | None = None,
    start: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the messages, the cell of each, its position on the axis, and the cells' start.

    Cells number the elements of ``data`` in row-major order.
    """
    axis = np.lib.array_utils.normalize_axis_index(axis, data.ndim)
    if updates.ndim != data.ndim:
        raise ValueError(f"updates {updates.shape} and data {data.shape} differ in rank")
    messages = updates
    if rows is not None:
        if rows.ndim != 1:
            raise ValueError(f"rows {rows.shape} must have rank 1")
        messages = messages.take(_checked("rows", rows, updates.shape[axis]), axis)
    if weights is not None:
        messages = messages * weights

    if shape is not None:
        indices = np.broadcast_to(indices, np.broadcast_shapes(indices.shape, tuple(shape)))
    elif indices.ndim == 1:
        column = indices.reshape(len(indices), *[1] * (data.ndim - axis - 1))
        indices = np.broadcast_to(
            column, (*messages.shape[:axis], len(indices), *messages.shape[axis + 1 :])
        )
    if crop and indices.ndim == messages.ndim:
        messages = messages[tuple(map(slice, indices.shape))]
    if indices.shape != messages.shape:
        raise ValueError(f"indices {indices.shape} do not match messages {messages.shape}")
    if messages.ndim != data.ndim or np.delete(np.greater(messages.shape, data.shape), axis).any():
        raise ValueError(f"messages {messages.shape} do not fit data {data.shape}")

    places: list[np.ndarray] = list(np.indices(messages.shape, sparse=True))
    positions = np.broadcast_to(places[axis], messages.shape)
    places[axis] = _checked("indices", indices, data.shape[axis])
    cells = np.ravel_multi_index(places, np.maximum(data.shape, 1))
    initial = data.flatten()
    if start is not None:
        initial[cells] = single_value("start", start)
    return messages, cells, positions, initial


def scatter(
    data: np.ndarray,
    *inputs: Any,
    axis: int = 0,
    crop: bool = False,
    reduction: bytes = b"",
    propagate_nan: bool = True,
) -> np.ndarray:
    combine = {b"sum": np.add, b"mean": np.add, b"min": np.minimum, b"max": np.maximum}
    if reduction not in combine:
        raise ValueError("attribute 'reduction' must be 'sum', 'mean', 'min' or 'max'")
    messages, cells, positions, output = _messages(axis, crop, data, *inputs)

    if reduction in (b"min", b"max") and not propagate_nan:
        # A NaN replaces what came before it, and the next message replaces the NaN.
        last_nan = np.where(np.isnan(output), -1, -2)
        np.maximum.at(last_nan, cells, np.where(np.isnan(messages), positions, -2))
        output[last_nan >= 0] = np.nan if data.dtype.kind == "f" else 0
        later = positions > last_nan[cells]
        afresh = later & (last_nan[cells] > -2)
        output[cells[afresh]] = messages[afresh]
        messages, cells = messages[later], cells[later]

    combine[reduction].at(output, cells, messages)
    if reduction == b"mean":
        has_start = len(inputs) > 5 and inputs[5] is not None
        counts = np.maximum(np.bincount(cells.ravel(), minlength=output.size) + (not has_start), 1)
        divide = np.divide if data.dtype.kind == "f" else np.floor_divide
        output = divide(output, counts.astype(data.dtype))
    return output.reshape(data.shape)


def scatter_with_arg(
    data: np.ndarray, *inputs: Any, axis: int = 0, crop: bool = False, reduction: bytes = b""
) -> tuple[np.ndarray, np.ndarray]:
    if reduction not in (b"min", b"max"):
        raise ValueError("attribute 'reduction' must be 'min' or 'max'")
    beats, combine = (np.greater, np.maximum) if reduction == b"max" else (np.less, np.minimum)
    messages, cells, positions, best = _messages(axis, crop, data, *inputs)
    count = messages.shape[axis]

    contends = beats(messages, best[cells])
    combine.at(best, cells[contends], messages[contends])
    wins = contends & (messages == best[cells])
    arg = np.full(data.size, count, np.int64)
    np.minimum.at(arg, cells[wins], positions[wins])
    first = wins & (positions == arg[cells])
    output = data.flatten()
    output[cells[first]] = messages[first]
    return output.reshape(data.shape), arg.reshape(data.shape)


def take(x: np.ndarray, indices: np.ndarray, *, axis: int = 0) -> np.ndarray:
    axis = np.lib.array_utils.normalize_axis_index(axis, x.ndim)
    if indices.ndim != 1:
        raise ValueError("indices must have rank 1")
    return x.take(_checked("indices", indices, x.shape[axis]), axis)


def nonzero_1d(mask: np.ndarray) -> np.ndarray:
    if mask.ndim != 1:
        raise ValueError("mask must have rank 1")
    return np.array(mask.nonzero(), np.int64)
