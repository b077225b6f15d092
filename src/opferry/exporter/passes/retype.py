"""Record a node of a translated model again, at other types."""

from typing import Any

import onnx_ir as ir

from opferry.graph.builder import Traced, emit, op
from opferry.ort.types import formals, schema_of

# For each type parameter in an operator's schema, such as "T", its type at one node.
Types = dict[str, ir.DataType]


def types_of(node: ir.Node, model: ir.Model) -> Types:
    pairs = formals(node, schema_of(node, model))
    return {
        formal.typeStr: value.type.dtype
        for value, formal in pairs
        if isinstance(value.type, ir.TensorType) and formal.isHomogeneous
    }


def retyped(node: ir.Node, model: ir.Model, types: Types) -> list[Traced]:
    """Record the node at ``types``, between casts from and to its own."""
    schema, own = schema_of(node, model), types_of(node, model)

    def wanted(value: ir.Value, parameters: list[Any], index: int) -> Any:
        name = parameters[min(index, len(parameters) - 1)].typeStr
        return types.get(name, value.dtype) if value.dtype == own.get(name) else value.dtype

    inputs = list(node.inputs)
    for index, value in enumerate(inputs):
        if value is not None and (dtype := wanted(value, schema.inputs, index)) != value.dtype:
            inputs[index] = cast = op.Cast(value, to=dtype)
            cast.shape = value.shape
    dtypes = [wanted(value, schema.outputs, index) for index, value in enumerate(node.outputs)]
    attributes: dict[str, Any] = dict(node.attributes)
    for name in attributes.keys() & {"dtype", "output_datatype", "to"}:
        attributes[name] = int(dtypes[0])
    if node.op_type == "ConstantOfShape" and (fill := node.attributes.get_tensor("value")):
        attributes["value"] = ir.tensor(fill.numpy().astype(dtypes[0].numpy()))
    results = emit(node.op_type, inputs, attributes, dtypes)
    for result, old in zip(results, node.outputs, strict=True):
        result.shape = old.shape
    return [new.to(old.dtype) for new, old in zip(results, node.outputs, strict=True)]
