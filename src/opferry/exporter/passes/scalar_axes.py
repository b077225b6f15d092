"""Reductions of a scalar."""

import onnx_ir as ir

from opferry.graph.editing import ModelPass


class DropScalarAxes(ModelPass):
    """PyTorch lets a reduction name axis 0 or -1 of a scalar. In ONNX it must name none."""

    def rewrite(self, model: ir.Model) -> None:
        for node in model.graph.all_nodes():
            if node.domain == "" and node.op_type.startswith("Reduce") and len(node.inputs) > 1:
                x = node.inputs[0]
                is_noop = node.attributes.get_int("noop_with_empty_axes")
                if x is not None and x.shape is not None and not x.shape and not is_noop:
                    node.resize_inputs(1)
