"""Replace a node of a translated model, most often by itself at other types."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from opferry.exporter.lowerings._nodes import Traced, emit, op, recording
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


def replace(
    node: ir.Node,
    build: Callable[[], Any],
    only_if: Callable[[list[ir.Node]], bool] = lambda nodes: True,
) -> list[ir.Node]:
    """Put the nodes that ``build`` records in the place of ``node``, and return them."""
    with recording() as nodes:
        results = build()
    for index, new in enumerate(nodes):
        new.metadata_props.update(node.metadata_props)
        for position, value in enumerate(new.outputs):
            value.name = f"{node.outputs[0].name}_{index}_{position}"
    if not only_if(nodes):
        for new in nodes:
            new.resize_inputs(0)
        return []
    assert node.graph is not None
    results = [results] if isinstance(results, ir.Value) else results
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], nodes, node.outputs, results)
    return nodes
