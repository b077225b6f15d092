"""Results with no elements, and reductions of a scalar."""

import numpy as np
import onnx_ir as ir

from opferry.graph.builder import constant, recording
from opferry.graph.editing import ModelPass


class FoldEmptyResults(ModelPass):
    """A result that is known to have no elements is a constant.

    Many translations reshape with ``-1``, or use a kernel that refuses an empty input.
    """

    def rewrite(self, model: ir.Model) -> None:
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
    with recording() as nodes:
        empty = constant(np.zeros(value.shape.numpy()), value.type.dtype)
    empty.name, empty.shape, value.name = value.name, value.shape, f"{value.name}_unused"
    graph.insert_after(node, nodes)
    value.replace_all_uses_with(empty, replace_graph_outputs=True)


class DropScalarAxes(ModelPass):
    """PyTorch lets a reduction name axis 0 or -1 of a scalar. In ONNX it must name none."""

    def rewrite(self, model: ir.Model) -> None:
        for node in model.graph.all_nodes():
            if node.domain == "" and node.op_type.startswith("Reduce") and len(node.inputs) > 1:
                x = node.inputs[0]
                is_noop = node.attributes.get_int("noop_with_empty_axes")
                if x is not None and x.shape is not None and not x.shape and not is_noop:
                    node.resize_inputs(1)
