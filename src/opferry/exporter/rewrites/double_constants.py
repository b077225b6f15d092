"""Hide float64 nodes from two of ONNX Runtime's optimisers, which read constants as float32.

One drops ``x + 1e-300`` and ``x * (1 + 1e-9)``. The other fails on a ``Clip`` after a ``Relu``.
"""

import functools

import numpy as np
import onnx_ir as ir

from opferry.exporter.lowerings._nodes import Traced, op, trace
from opferry.exporter.replacing import replace

ORDER = 95  # After every pass that makes float64 nodes.

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}


def rewrite(model: ir.Model) -> None:
    for node in list(model.graph.all_nodes()):
        if node.domain == "" and node.outputs[0].dtype == ir.DataType.DOUBLE:
            if node.op_type in _NEUTRAL and any(_looks_neutral(node, x) for x in node.inputs):
                replace(node, functools.partial(_disguised, node))
            elif node.op_type == "Relu" and any(n.op_type == "Clip" for n in node.successors()):
                replace(node, functools.partial(_maximum, node))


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


def _maximum(node: ir.Node) -> Traced:
    return op.Max(trace(node.inputs[0]), 0.0)
