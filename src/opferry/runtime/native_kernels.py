"""NumPy kernels of domain ``opferry``: the native operators, for the reference evaluator."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}


def log(node: onnx.NodeProto, x: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(np.log(x))


def leaky_relu(node: onnx.NodeProto, x: np.ndarray) -> np.ndarray:
    alpha = np.float32(_attributes(node).get("alpha", 0.01))
    return np.where(x < 0, x * alpha, x)


KERNELS: dict[tuple[str, str], Callable[..., Any]] = {
    ("opferry", "LeakyRelu"): leaky_relu,
    ("opferry", "Log"): log,
}
