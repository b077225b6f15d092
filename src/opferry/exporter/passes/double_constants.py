"""Float64 constants that ONNX Runtime's optimisers would round."""

import numpy as np
import onnx_ir as ir

from opferry.graph.builder import Traced, op, trace
from opferry.graph.editing import NodePass, replace

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}


class HideDoubleConstants(NodePass):
    """Hide float64 nodes from two of ONNX Runtime's optimisers, which read constants as float32.

    One drops ``x + 1e-300`` and ``x * (1 + 1e-9)``. The other fails on a ``Clip`` after a ``Relu``.
    """

    op_types = (*_NEUTRAL, "Relu")

    def rewrite_node(self, node: ir.Node, model: ir.Model) -> None:
        if node.outputs[0].dtype != ir.DataType.DOUBLE:
            return
        if node.op_type in _NEUTRAL and any(_looks_neutral(node, x) for x in node.inputs):
            replace(node, lambda: _disguised(node))
        elif node.op_type == "Relu" and any(n.op_type == "Clip" for n in node.successors()):
            replace(node, lambda: op.Max(trace(node.inputs[0]), 0.0))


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
