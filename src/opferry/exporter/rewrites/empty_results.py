"""A result that is known to have no elements is a constant.

Many translations reshape with ``-1``, or use a kernel that refuses an empty input.
"""

import numpy as np
import onnx_ir as ir

ORDER = 5


def rewrite(model: ir.Model) -> None:
    # Not in subgraphs, where a value that starts empty may grow with each trip of a loop.
    for node in list(model.graph):
        if node.op_type == "Constant" or node.domain != "":
            continue
        for value in node.outputs:
            if value.shape is not None and value.shape.is_static() and 0 in value.shape:
                _replace(value, node, model.graph)


def _replace(value: ir.Value, node: ir.Node, graph: ir.Graph) -> None:
    if not isinstance(value.type, ir.TensorType) or value.shape is None:
        return
    tensor = ir.tensor(np.zeros(value.shape.numpy(), value.type.dtype.numpy()))
    name, value.name = value.name, f"{value.name}_unused"
    empty = ir.Value(name=name, type=value.type, shape=value.shape)
    graph.insert_after(node, ir.node("Constant", [], {"value": tensor}, outputs=[empty]))
    value.replace_all_uses_with(empty, replace_graph_outputs=True)
