"""Operators that ``onnx.reference`` lacks, rounds to float32, or computes unlike ONNX Runtime.

Each takes ``original``, the node's attributes with the defaults and ``opset``, and the inputs.
``original(*inputs, **changes)`` runs the reference on those inputs with some attributes changed.
Each returns an array, or a tuple with every output that the operator can have.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opferry.evaluator.kernels import Attributes
from opferry.evaluator.recurrent import recurrent

Original = Callable[..., np.ndarray]

_exact_erf = np.vectorize(math.erf, otypes=[np.float64])


def _erf(original: Original, attributes: Attributes, x: np.ndarray) -> np.ndarray:
    return _exact_erf(x).astype(x.dtype)


def _gelu(original: Original, attributes: Attributes, x: np.ndarray) -> np.ndarray:
    wide = x.astype(np.float64)
    if attributes["approximate"] == b"tanh":
        gate = np.tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide**3))
    else:
        gate = _exact_erf(wide / math.sqrt(2))
    return np.asarray(wide * (1 + gate) / 2).astype(x.dtype)


def _global_lp_pool(original: Original, attributes: Attributes, x: np.ndarray) -> np.ndarray:
    p = attributes["p"]
    return np.sum(np.abs(x) ** p, axis=tuple(range(2, x.ndim)), keepdims=True) ** (1 / p)


def _conv_transpose(
    original: Original, attributes: Attributes, x: np.ndarray, w: np.ndarray, bias: Any = None
) -> np.ndarray:
    # With several groups, the reference adds the first group's bias to all of them.
    groups = zip(np.split(x, attributes["group"], 1), np.split(w, attributes["group"]), strict=True)
    y = np.concatenate([original(*pair, group=1) for pair in groups], axis=1)
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


def _windows(attributes: Attributes, size: int, k: int) -> tuple[np.ndarray, int]:
    """The places in each window along spatial axis ``k``, and where the padding ends.

    The reference misplaces windows under ``ceil_mode`` and uneven padding.
    """
    taps, auto_pad = attributes["kernel_shape"], attributes["auto_pad"]
    rank = len(taps)
    stride, gap = (attributes.get(name, [1] * rank)[k] for name in ("strides", "dilations"))
    span, (before, after) = gap * (taps[k] - 1) + 1, attributes.get("pads", [0] * 2 * rank)[k::rank]
    if auto_pad.startswith(b"SAME"):
        total = max(0, (size - 1) // stride * stride + span - size)
        before = (total + (auto_pad == b"SAME_LOWER")) // 2
        after = total - before
    last = size + after - span
    if attributes.get("ceil_mode"):
        last = min(last + stride, size) - 1  # No window starts in the padding at the end.
    return np.arange(-before, last + 1, stride)[:, None] + gap * np.arange(taps[k]), size + after


def _pooled(attributes: Attributes, x: np.ndarray, mean: bool) -> np.ndarray:
    """The sum or the mean of each window."""
    for k, size in enumerate(x.shape[2:]):
        places, end = _windows(attributes, size, k)
        inside = (places >= 0) & (places < size)
        x = np.moveaxis(x, 2 + k, -1)[..., places.clip(0, size - 1)].sum(-1, where=inside)
        if mean:
            # The padding may count, but never the part of a last window that overhangs it.
            x /= (places < end if attributes.get("count_include_pad") else inside).sum(1)
        x = np.moveaxis(x, -1, 2 + k)
    return x


def _max_pool(original: Original, attributes: Attributes, x: np.ndarray) -> tuple[Any, ...]:
    plane, order = x.shape[2:], "F" if attributes.get("storage_order") else "C"
    starts = math.prod(plane) * np.arange(math.prod(x.shape[:2]), dtype=np.int64)
    offsets = np.arange(math.prod(plane)).reshape(plane, order=order)  # type: ignore[call-overload]
    indices = np.add.outer(starts, offsets).reshape(x.shape)
    # The last axis goes first, so that a tie goes to the first element in reading order.
    for k, size in reversed(list(enumerate(plane))):
        places, _ = _windows(attributes, size, k)
        inside = (places >= 0) & (places < size)
        first = np.take_along_axis(places, inside.argmax(1)[:, None], 1)
        places = np.where(inside, places, first).clip(0, size - 1)
        x, indices = (each.take(places, 2 + k) for each in (x, indices))
        best = x.argmax(3 + k, keepdims=True)
        x, indices = (np.take_along_axis(each, best, 3 + k).squeeze(3 + k) for each in (x, indices))
    return x, indices


def _average_pool(original: Original, attributes: Attributes, x: np.ndarray) -> np.ndarray:
    return _pooled(attributes, x.astype(np.float64), mean=True).astype(x.dtype)


def _lp_pool(original: Original, attributes: Attributes, x: np.ndarray) -> np.ndarray:
    p = attributes["p"]
    sums = _pooled(attributes, np.abs(x.astype(np.float64)) ** p, mean=False)
    return (sums ** (1 / p)).astype(x.dtype)


def _resize(original: Original, attributes: Attributes, x: np.ndarray, *rest: Any) -> np.ndarray:
    if attributes["opset"] == 10:
        # Opset 10 takes only scales. It rounds down when it enlarges, and up when it shrinks.
        for scales, rounding in ((rest[0].clip(min=1), "floor"), (rest[0].clip(max=1), "ceil")):
            changes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
            x = original(x, None, scales, **changes)
        return x
    roi, scales, sizes = (
        None if given is None or not given.size else given for given in (*rest, *[None] * 3)[:3]
    )
    corners = attributes["coordinate_transformation_mode"] == b"align_corners"
    if corners and scales is not None and not attributes.get("antialias"):
        # The corners are those of the result, not of a fractional size that it was rounded from.
        lengths = np.array(x.shape, np.float32)[attributes.get("axes", slice(None))]
        return original(x, roi, None, (lengths * scales).astype(np.int64))
    return original(x, roi, scales, sizes)


def _softmax(original: Original, attributes: Attributes, x: np.ndarray) -> np.ndarray:
    if attributes["opset"] >= 13:
        return original(x)
    # Before opset 13, all the axes from `axis` on count as one.
    rows, columns = x.shape[: attributes["axis"]], x.shape[attributes["axis"] :]
    return original(x.reshape(math.prod(rows), math.prod(columns)), axis=1).reshape(x.shape)


CORRECTIONS: dict[str, Callable[..., Any]] = {
    "AveragePool": _average_pool,
    "ConvTranspose": _conv_transpose,
    "Erf": _erf,
    "Gelu": _gelu,
    "GlobalLpPool": _global_lp_pool,
    "Hardmax": _softmax,
    "LogSoftmax": _softmax,
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
    "Resize": _resize,
    **dict.fromkeys(("GRU", "LSTM", "RNN"), recurrent),
    "Softmax": _softmax,
}
