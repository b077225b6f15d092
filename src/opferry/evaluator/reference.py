"""The operators of ``onnx.reference`` as kernels, at the precision of their inputs."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from opferry.evaluator.corrections import CORRECTIONS
from opferry.evaluator.kernels import Expected, key_of

LIBRARY = "onnx.reference"


class ReferenceKernel:
    """The built-in kernel of one standard node."""

    def __init__(self, node: onnx.NodeProto, opsets: Mapping[str, int]) -> None:
        self._node, self._opsets = node, dict(opsets)
        self._domain = key_of(node.domain, node.op_type)[0]
        self._correction = None if self._domain else CORRECTIONS.get(node.op_type)
        self._expected: dict[tuple[Any, ...], list[Expected]] = {}
        self._operators: dict[tuple[Any, ...], OpRun] = {}

    def exists(self) -> bool:
        """Whether ``onnx.reference`` implements this operator at all."""
        try:
            return bool(self._correction or self._load(self._node.input, {}, double=False))
        except NotImplementedError:
            return False

    def __call__(self, node: onnx.NodeProto, *inputs: Any) -> tuple[Any, ...]:
        types = _types(inputs)
        if types not in self._expected:
            self._expected[types] = inferred_outputs(self._node, self._opsets, inputs)
        # Infinities and NaNs are results here, as in any runtime.
        with np.errstate(all="ignore"):
            if self._correction is None:
                results = self._run(inputs, {})
            else:
                results = self._correction(self._original, self._attributes, *inputs)
                results = results if isinstance(results, tuple) else (results,)
            pairs = zip(results, self._expected[types], strict=False)
            return tuple(_as_type(result, expected.dtype) for result, expected in pairs)

    @functools.cached_property
    def _attributes(self) -> dict[str, Any]:
        schema = onnx.defs.get_schema(self._node.op_type, self._opsets[""])
        defaults = [a.default_value for a in schema.attributes.values() if a.default_value.type]
        given = (*defaults, *self._node.attribute)
        values = {a.name: onnx.helper.get_attribute_value(a) for a in given}
        return values | {"opset": self._opsets[""]}

    def _original(self, *inputs: Any, **changes: Any) -> np.ndarray:
        return self._run(inputs, changes)[0]

    def _run(self, inputs: Sequence[Any], changes: Mapping[str, Any]) -> tuple[Any, ...]:
        types = _types(inputs)
        key = types, repr(changes)
        if key not in self._operators:
            present = [x is not None for x in inputs]
            self._operators[key] = self._load(present, changes, "float64" in types)
        return self._operators[key].run(*inputs)

    def _load(self, present: Sequence[Any], changes: Mapping[str, Any], double: bool) -> OpRun:
        inputs = [f"input{index}" if given else "" for index, given in enumerate(present)]
        outputs = self._node.output
        node = onnx.helper.make_node(self._node.op_type, inputs, outputs, domain=self._domain)
        node.attribute.extend(a for a in self._node.attribute if a.name not in changes)
        node.attribute.extend(onnx.helper.make_attribute(*change) for change in changes.items())
        imports = [onnx.helper.make_opsetid(*pair) for pair in self._opsets.items()]
        holder = onnx.helper.make_function("", "", inputs, outputs, [node], imports)
        operator = ReferenceEvaluator(holder).rt_nodes_[0]
        for name in operator.attributes_names_ if double else ():
            # A float32 attribute would round every Python float that it meets.
            if isinstance(value := getattr(operator, name), np.float32):
                setattr(operator, name, np.float64(value))
        if double and node.op_type == "GridSample":
            operator._gs_denormalize_coordinates = _grid_position
        return operator


def _types(inputs: Sequence[Any]) -> tuple[str, ...]:
    return tuple(str(getattr(x, "dtype", type(x))) for x in inputs)


def _grid_position(n: np.ndarray, dims: Sequence[int], align_corners: bool) -> np.ndarray:
    """Replaces the step at which the reference GridSample rounds positions to float32."""
    size, fraction = np.array(dims, np.float64), (n.astype(np.float64) + 1) / 2
    return fraction * (size - 1) if align_corners else fraction * size - 0.5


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
