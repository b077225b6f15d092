"""Look at a graph and edit it."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from opferry.graph.editing import Input, attribute, fixed_array, insert, made_by, nodes_within, rank

DOMAIN = "opferry"
FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
TYPES = (*FLOATS, ir.DataType.INT32, ir.DataType.INT64)  # Of a scatter or a Take.


def uniform_value(value: Input) -> np.ndarray | None:
    """The scalar that fills a tensor, if the graph shows that there is one."""
    if node := made_by(value, "Expand"):
        return uniform_value(node.inputs[0])
    if node := made_by(value, "ConstantOfShape"):
        fill = attribute(node, "value")
        return np.zeros((), np.float32) if fill is None else fill.numpy().reshape(())
    array = fixed_array(value)
    if array is None or array.size == 0:
        return None
    first = np.asarray(array.flat[0])
    return first if array.tobytes() == first.tobytes() * array.size else None


def as_int64(before: ir.Node, indices: ir.Value) -> ir.Value:
    if indices.dtype == ir.DataType.INT64:
        return indices
    cast = insert(before, "Cast", indices, to=int(ir.DataType.INT64))
    cast.dtype, cast.shape = ir.DataType.INT64, indices.shape
    return cast


def row_numbers(before: ir.Node, indices: Input) -> ir.Value | None:
    """As a vector, the indices of a GatherND or a ScatterND that pick along the first axis."""
    if rank(indices) != 2 or indices.shape[1] != 1:
        return None
    vector = insert(before, "Reshape", indices, np.array([-1], np.int64))
    vector.dtype, vector.shape = ir.DataType.INT64, ir.Shape([indices.shape[0]])
    return vector


def replace(node: ir.Node, value: ir.Value) -> None:
    """Let a new value take over the name, the type and the users of a node's output."""
    old, new_node = node.outputs[0], value.producer()
    assert new_node is not None
    value.name, value.type, value.shape = old.name, old.type, old.shape
    value.doc_string, new_node.name = old.doc_string, node.name
    value.metadata_props.update(old.metadata_props)
    new_node.metadata_props.update(node.metadata_props)  # It holds the line of the user's source.
    ir.convenience.replace_all_uses_with(old, value, replace_graph_outputs=True)
    remove_unused([old])


def set_inputs(node: ir.Node, inputs: Sequence[Input]) -> None:
    old = list(node.inputs)
    node.resize_inputs(max(i for i, value in enumerate(inputs) if value is not None) + 1)
    for index in range(len(node.inputs)):
        node.replace_input_with(index, inputs[index])
    remove_unused(old)


def remove_unused(values: Iterable[Input]) -> None:
    """Remove whatever served only to compute these values, if nothing reads them."""

    def is_unused(value: ir.Value) -> bool:
        return not (value.uses() or value.is_graph_output() or value.is_graph_input())

    pending = list(values)
    while pending:
        value = pending.pop()
        if value is None or value.graph is None or not is_unused(value):
            continue
        node = value.producer()
        if node is None:
            value.graph.initializers.pop(value.name, None)
        elif all(map(is_unused, node.outputs)):
            # The nodes of its subgraphs hold on to values of this graph too.
            for inner in nodes_within(node):
                pending += inner.inputs
                inner.resize_inputs(0)
                inner.graph.remove(inner)  # type: ignore[union-attr]
            pending += node.inputs
            value.graph.remove(node, safe=True)


def make_native(node: ir.Node, op_type: str, *inputs: Input, **attributes: object) -> None:
    """Replace the node with one of the plugin's."""
    replace(node, insert(node, op_type, *inputs, domain=DOMAIN, **attributes))
