"""NaN, -inf and -0.0, which two of ONNX Runtime's kernels lose."""

import math

import numpy as np
import onnx_ir as ir

from opferry.exporter.diagnostics.origin import origin_of_onnx
from opferry.exporter.passes.conditions import wait_for
from opferry.graph import editing
from opferry.graph.builder import (
    FLOAT,
    INT64,
    Traced,
    constant,
    emit,
    failing_unless,
    op,
    recording,
    trace,
)
from opferry.graph.editing import made_by, respell

# What stands between a convolution and its pooling in a network.
_LAYERS = {
    *("Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Clip", "Sigmoid", "Tanh", "Gelu", "HardSwish"),
    *("BatchNormalization", "InstanceNormalization", "LRN", "MaxPool", "Pad", "Mul", "Div", "Cast"),
    *("Concat", "Split", "Reshape", "Unsqueeze", "Squeeze", "Mish"),
}
_NAN_IN_POOLING = "opferry: a max pooling got a NaN, which ONNX Runtime may skip"
# No zero's sign comes out of these as it went in.
_SIGNLESS = {"Abs", "Exp", "Softmax", "MatMul", "Gemm", "Conv", "ReduceSum", "ReduceMean"}


def guard_max_pools(model: ir.Model) -> None:
    """``MaxPool`` may skip a NaN, and gives the lowest finite number for a window of -inf.

    A second pooling, of flags, puts both back. That would slow a convolutional network, so there
    the run fails on a NaN instead, which takes one more reading of the pooling's input.
    """
    tested: dict[ir.Graph, list[ir.Value]] = {}
    for node in editing.standard_nodes(model, "MaxPool"):
        x = editing.copied_from(node.inputs[0])
        is_float = x.dtype and x.dtype.is_floating_point()
        if not is_float or made_by(x, "DequantizeLinear") or node.graph is None:
            continue
        # A sum may have added a mask of -inf, unless a Relu follows it.
        layers = {*_LAYERS, "Add"} if made_by(x, "Relu") else _LAYERS
        is_network = made_by(editing.copied_from(x, *layers), "Conv", "ConvTranspose")
        if is_network or editing.uses_later_outputs(node):
            tested.setdefault(node.graph, []).append(x)  # Flags would not find the last NaN.
        if not is_network:
            respell(node, _mended_pool)
    for graph, inputs in tested.items():
        with recording() as nodes:
            # This kernel reads the layout that ONNX Runtime keeps between convolutions.
            means = (op.GlobalAveragePool(trace(x).to(FLOAT)) for x in dict.fromkeys(inputs))
            flat = op.Concat(*(op.Reshape(mean, [-1]) for mean in means), axis=0)
            is_clean = ~op.IsNaN(op.ReduceSum(flat, [0]))
            token = failing_unless(is_clean, constant([0]), _NAN_IN_POOLING)
        wait_for(token, nodes, graph)


def _mended_pool(node: ir.Node, x: Traced) -> list[Traced]:
    dtypes = [x.dtype, INT64][: len(node.outputs)]
    values, *places = emit("MaxPool", [x], dict(node.attributes), dtypes)
    flags = (x > -math.inf).to(FLOAT) + op.IsNaN(x).to(FLOAT) * 2
    worst, *marked = emit("MaxPool", [flags], dict(node.attributes), [FLOAT, *dtypes[1:]])
    values = op.Where(worst > 1, math.nan, op.Where(worst < 1, -math.inf, values))
    return [values, op.Where(worst < 1, marked[0], places[0])] if places else [values]


def keep_negative_zeros(model: ir.Model) -> None:
    """``Where`` turns -0.0 from its first choice into 0.0. Put it back where the sign is read.

    That is in a division, and in ``atan2``, ``copysign`` and their kin, which take a reciprocal.
    """
    nodes = editing.standard_nodes(model, "Reciprocal", "Div")
    readers = (n for n in nodes if n.op_type != "Div" or "div" in origin_of_onnx(n).operator)
    pending = [node.inputs[-1] for node in readers]
    reached: dict[ir.Node, None] = {}
    while pending:
        node = (value := pending.pop()) and value.producer()
        is_float = value and (value.dtype is None or value.dtype.is_floating_point())
        if node and is_float and node not in reached and node.op_type not in _SIGNLESS:
            reached[node] = None
            pending += [
                *node.inputs,
                *(v for graph in editing.subgraphs(node) for v in graph.outputs),
            ]
    for node in (each for each in reached if each.op_type == "Where" and each.outputs[0].dtype):
        if _may_be_minus_zero(node.inputs[1]):
            respell(node, _signed_where)


def _may_be_minus_zero(value: ir.Value | None) -> bool:
    return (x := editing.fixed_array(value)) is None or bool((np.signbit(x) & (x == 0)).any())


def _signed_where(node: ir.Node, condition: Traced, x: Traced, y: Traced) -> Traced:
    # The second choice keeps its sign. After a Not, ONNX Runtime would swap the two.
    return op.Where(condition, 1, y) * op.Where(op.Xor(condition, True), 1, x)
