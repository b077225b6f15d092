"""Log, LeakyRelu and Variance."""

import numpy as np
import onnx

from opferry.evaluator.native_kernels.arguments import attributes


def log(node: onnx.NodeProto, x: np.ndarray) -> np.ndarray:
    attributes(node)
    return np.asarray(np.log(x, dtype=np.float64), x.dtype)


def leaky_relu(node: onnx.NodeProto, x: np.ndarray) -> np.ndarray:
    (alpha,) = attributes(node, alpha=0.01)
    return np.where(x < 0, x * np.float32(alpha), x)


def variance(node: onnx.NodeProto, x: np.ndarray) -> tuple[np.ndarray, ...]:
    axes, correction, empty, keepdims, root = attributes(
        node, axes=[], correction=0.0, empty=np.nan, keepdims=True, root=False
    )
    if not np.isfinite(correction):
        raise ValueError("attribute 'correction' must be finite")
    axes = np.lib.array_utils.normalize_axis_tuple(axes or range(x.ndim), x.ndim)
    count = np.prod([x.shape[axis] for axis in axes], dtype=np.float64)
    mean = x.sum(axes, np.float64, keepdims=True) / count
    distance = x - mean
    distance -= distance.sum(axes, keepdims=True) / count  # What rounding left in the mean.
    result = np.square(distance).sum(axes, keepdims=True) / max(count - correction, 0.0)
    result = np.where(count == 0, empty, np.sqrt(result) if root else result)
    outputs = [np.asarray(value, x.dtype) for value in (result, mean)]
    return tuple(
        value if keepdims else value.squeeze(axes) for value in outputs[: len(node.output)]
    )
