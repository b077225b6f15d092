"""The operators of ``onnx.reference`` as kernels, at the precision of their inputs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from opferry.runtime.kernels import Expected, key_of

__all__ = ["LIBRARY", "ReferenceKernel", "inferred_outputs"]

LIBRARY = "onnx.reference"

_erf = np.vectorize(math.erf, otypes=[np.float64])


# onnx.reference takes these through float32 whatever the input. It finds them by class name.
class Erf(OpRun):
    def _run(self, x: np.ndarray) -> tuple[np.ndarray]:
        return (_erf(x).astype(x.dtype),)


class Gelu(OpRun):
    def _run(self, x: np.ndarray, approximate: str) -> tuple[np.ndarray]:
        wide = x.astype(np.float64)
        if approximate == "tanh":
            gate = np.tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide**3))
        else:
            gate = _erf(wide / math.sqrt(2))
        return (np.asarray(wide * (1 + gate) / 2).astype(x.dtype),)


def _grid_position(n: np.ndarray, dims: Sequence[int], align_corners: bool) -> np.ndarray:
    size, fraction = np.array(dims, np.float64), (n.astype(np.float64) + 1) / 2
    return fraction * (size - 1) if align_corners else fraction * size - 0.5


class ReferenceKernel:
    """The built-in kernel of one standard node."""

    def __init__(self, node: onnx.NodeProto, opsets: Mapping[str, int]) -> None:
        self._opsets = dict(opsets)
        self._node = onnx.NodeProto()
        self._node.CopyFrom(node)
        self._node.domain = key_of(node.domain, node.op_type)[0]
        self._node.input[:] = [name and f"input{i}" for i, name in enumerate(node.input)]
        self._by_types: dict[tuple[Any, ...], tuple[OpRun, list[Expected]]] = {}

    def __call__(self, node: onnx.NodeProto, *inputs: Any) -> tuple[Any, ...]:
        types = tuple(x.dtype if isinstance(x, np.ndarray) else type(x) for x in inputs)
        if types not in self._by_types:
            expected = inferred_outputs(self._node, self._opsets, inputs)
            self._by_types[types] = self._load(np.dtype(np.float64) in types), expected
        operator, expected = self._by_types[types]
        # Infinities and NaNs are results here, as in any runtime.
        with np.errstate(all="ignore"):
            results = operator.run(*inputs)
            return tuple(_as_type(x, e.dtype) for x, e in zip(results, expected, strict=False))

    def _load(self, double: bool) -> OpRun:
        imports = [onnx.helper.make_opsetid(*pair) for pair in self._opsets.items()]
        inputs = list(filter(None, self._node.input))
        holder = onnx.helper.make_function("", "", inputs, self._node.output, [self._node], imports)
        operator = ReferenceEvaluator(holder, new_ops=[Erf, Gelu]).rt_nodes_[0]
        for name in operator.attributes_names_ if double else ():
            # A float32 attribute would round every Python float that it meets.
            if isinstance(value := getattr(operator, name), np.float32):
                setattr(operator, name, np.float64(value))
        if double and self._node.op_type == "GridSample":
            operator._gs_denormalize_coordinates = _grid_position
        return operator


def _as_type(value: Any, dtype: np.dtype | None) -> Any:
    if dtype is None or not isinstance(value, np.ndarray) or value.dtype == dtype:
        return value
    if dtype == np.float64 and value.dtype in (np.float16, np.float32):
        raise TypeError(f"onnx.reference computes this in {value.dtype}, not in float64")
    return value.astype(dtype)


def inferred_outputs(
    node: onnx.NodeProto, opsets: Mapping[str, int], inputs: Sequence[Any]
) -> list[Expected]:
    """What the standard says that this node returns for these inputs, as far as it says."""
    domain, op_type = key_of(node.domain, node.op_type)
    inferred: Mapping[str, onnx.TypeProto] = {}
    given = [(name, x) for name, x in zip(node.input, inputs, strict=True) if name]
    if domain in opsets and all(isinstance(x, np.ndarray) for _, x in given):
        try:
            types = {
                name: onnx.helper.make_tensor_type_proto(
                    onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
                )
                for name, x in given
            }
            schema = onnx.defs.get_schema(op_type, opsets[domain], domain)
            inferred = onnx.shape_inference.infer_node_outputs(schema, node, types)
        except (
            onnx.defs.SchemaError,
            onnx.shape_inference.InferenceError,
            onnx.checker.ValidationError,
            ValueError,
        ):
            pass  # Not a standard node, or not a valid one: its kernel decides.
    return [Expected.of(inferred.get(name, onnx.TypeProto())) for name in node.output]
