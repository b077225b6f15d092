"""Float64 constants that ONNX Runtime's optimisers would round."""

import numpy as np
import onnx_ir as ir

from opferry.graph.builder import Traced, op, trace
from opferry.graph.editing import NodePass, replace

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}


class HideFloat64Nodes(NodePass):
    """Hide float64 nodes from three of ONNX Runtime's optimisers, which take them for float32.

    One drops ``x + 1e-300`` and ``x * (1 + 1e-9)``. One fails on a ``Clip`` after a ``Relu``. In
    older versions, one fuses ``Transpose`` and ``MatMul`` into a node that has no float64 kernel.
    """

    op_types = (*_NEUTRAL, "Relu", "Transpose")

    def rewrite_node(self, node: ir.Node, model: ir.Model) -> None:
        if node.outputs[0].dtype != ir.DataType.DOUBLE:
            return
        if node.op_type in _NEUTRAL and any(_looks_neutral(node, x) for x in node.inputs):
            replace(node, lambda: _disguised(node))
        elif node.op_type == "Relu" and any(n.op_type == "Clip" for n in node.successors()):
            replace(node, lambda: op.Max(trace(node.inputs[0]), 0.0))
        elif node.op_type == "Transpose" and any(n.op_type == "MatMul" for n in node.successors()):
            order = node.attributes.get_ints("perm")
            replace(node, lambda: op.Sum(op.Transpose(trace(node.inputs[0]), perm=order)))


def _looks_neutral(node: ir.Node, value: ir.Value | None) -> bool:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    if tensor is None or tensor.size != 1:
        return False
    number, neutral = tensor.numpy().item(), _NEUTRAL[node.op_type]
    return 0 < abs(number - neutral) < 1 and np.float32(number) == neutral


def _disguised(node: ir.Node) -> Traced:
    a, b = trace(list(node.inputs))
    if node.op_type in ("Add", "Sub"):
        return op.Sum(a, b if node.op_type == "Add" else -b)
    return getattr(op, node.op_type)(-a, -b)
