"""Read a node's attributes and inputs as strictly as the library does."""

from typing import Any

import numpy as np
import onnx


def attributes(node: onnx.NodeProto, **defaults: Any) -> list[Any]:
    """Return the values of these attributes, each of which has the type of its default."""
    values = dict(defaults)
    for entry in node.attribute:
        if entry.name not in defaults:
            raise ValueError(f"{node.op_type} has no attribute {entry.name!r}")
        value, default = onnx.helper.get_attribute_value(entry), defaults[entry.name]
        if isinstance(default, bool):
            if entry.type != entry.INT or value not in (0, 1):
                raise ValueError(f"attribute {entry.name!r} must be 0 or 1")
        elif type(value) is not type(default):
            raise ValueError(f"attribute {entry.name!r} must be of type {type(default).__name__}")
        values[entry.name] = value
    return list(values.values())


def single_value(name: str, array: np.ndarray) -> Any:
    if array.size != 1:
        raise ValueError(f"{name} must hold one value")
    return array.reshape(())[()]


def require_matrices(**operands: np.ndarray) -> None:
    for name, array in operands.items():
        if array.ndim < 2:
            raise ValueError(f"{name} {array.shape} must have rank 2 or more")
