"""Results with no elements, and reductions of a scalar."""

import numpy as np
import onnx_ir as ir

from opferry.graph.editing import insert


def fold_empty_results(model: ir.Model) -> None:
    """A result that is known to have no elements is a constant.

    Many translations reshape with ``-1``, or use a kernel that refuses an empty input.
    """
    # Not in subgraphs, where a value that starts empty may grow with each trip of a loop.
    for node in list(model.graph):
        if node.op_type == "Constant" or node.domain != "":
            continue
        for value in node.outputs:
            dtype = value.dtype if isinstance(value.type, ir.TensorType) else None
            if dtype and value.shape and value.shape.is_static() and 0 in value.shape:
                zeros = ir.tensor(np.zeros(value.shape.numpy(), dtype.numpy()))
                empty = insert(node, "Constant", value=zeros)
                empty.type, empty.shape = value.type, value.shape
                empty.name, value.name = value.name, f"{value.name}_unused"
                value.replace_all_uses_with(empty, replace_graph_outputs=True)


def drop_scalar_axes(model: ir.Model) -> None:
    """PyTorch lets a reduction name axis 0 or -1 of a scalar. In ONNX it must name none."""
    for node in model.graph.all_nodes():
        if node.domain == "" and node.op_type.startswith("Reduce") and len(node.inputs) > 1:
            x = node.inputs[0]
            is_noop = node.attributes.get_int("noop_with_empty_axes")
            if x is not None and x.shape is not None and not x.shape and not is_noop:
                node.resize_inputs(1)
