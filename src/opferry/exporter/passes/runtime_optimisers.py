"""Nodes that a runtime's optimisers would round, crash on, make saturate, or fail to fuse."""

import numpy as np
import onnx_ir as ir

from opferry.graph import editing
from opferry.graph.builder import INT32, Traced, constant, op, trace
from opferry.graph.editing import (
    attribute,
    inputs_of,
    made_by,
    node_pass,
    rank,
    replace,
    respell,
    standard_nodes,
)

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
_VIEWS = ("Transpose", "Reshape", "Squeeze", "Unsqueeze", "Cast")
_SWAP = [0, 2, 1, 3]


@node_pass(*_NEUTRAL, "Relu", "Transpose")
def hide_float64_nodes(node: ir.Node) -> None:
    """Hide float64 nodes from three of ONNX Runtime's optimisers, which take them for float32.

    One drops ``x + 1e-300`` and ``x * (1 + 1e-9)``. One fails on a ``Clip`` after a ``Relu``. In
    older versions, one fuses ``Transpose`` and ``MatMul`` into a node that has no float64 kernel.
    """
    if node.outputs[0].dtype != ir.DataType.DOUBLE:
        return
    if node.op_type in _NEUTRAL and any(_looks_neutral(node, x) for x in node.inputs):
        respell(node, _disguised)
    elif node.op_type == "Relu" and any(n.op_type == "Clip" for n in node.successors()):
        replace(node, lambda: op.Max(trace(node.inputs[0]), 0.0))
    elif node.op_type == "Transpose" and any(n.op_type == "MatMul" for n in node.successors()):
        order = node.attributes.get_ints("perm")
        replace(node, lambda: op.Sum(op.Transpose(trace(node.inputs[0]), perm=order)))


@node_pass("Cast")
def cast_before_transpose(node: ir.Node) -> None:
    """Swap a ``Transpose`` and a ``Cast`` before a ``MatMul``, as bfloat16 attention has them.

    ONNX Runtime tries that swap itself, and kills the process if a batch axis is transposed.
    """
    source = made_by(editing.copied_from(node.inputs[0]), "Transpose")
    if source and any(user.op_type in ("MatMul", "Identity") for user in node.successors()):
        x, order = source.inputs[0], source.attributes.get_ints("perm")
        dtype = ir.DataType(node.attributes["to"].as_int())
        replace(node, lambda: op.Transpose(op.Cast(x, to=dtype), perm=order))


def _looks_neutral(node: ir.Node, value: ir.Value | None) -> bool:
    if (array := editing.fixed_array(value)) is None or array.size != 1:
        return False
    number, neutral = array.item(), _NEUTRAL[node.op_type]
    return 0 < abs(number - neutral) < 1 and np.float32(number) == neutral


def _disguised(node: ir.Node, a: Traced, b: Traced) -> Traced:
    if node.op_type in ("Add", "Sub"):
        return op.Sum(a, b if node.op_type == "Add" else -b)
    return getattr(op, node.op_type)(-a, -b)


@node_pass("Conv", "Gemm", "MatMul")
def make_weights_unsigned(node: ir.Node) -> None:
    """Shift an int8 weight and its zero point by 128 into uint8, which stands for the same numbers.

    ONNX Runtime computes a layer between ``QuantizeLinear`` nodes in integers. Without VNNI, it
    adds pairs of products of uint8 and int8 in 16 bits, which saturate. Two uint8 do not. The
    runtime folds the shift when it loads the file.
    """
    source = made_by(editing.copied_from(node.inputs[1], *_VIEWS), "DequantizeLinear")
    if source and source.inputs[0] and source.inputs[0].dtype == ir.DataType.INT8:
        respell(source, _from_unsigned)


def _from_unsigned(node: ir.Node, x: Traced, scale: Traced, zero: Traced | None = None) -> Traced:
    zero = op.Expand(constant(0), op.Shape(scale)) if zero is None else zero
    x, zero = ((each.to(INT32) + 128).to(ir.DataType.UINT8) for each in (x, zero))
    return op.DequantizeLinear(x, scale, zero, **node.attributes)


def scale_joined_heads(model: ir.Model) -> None:
    """Scale the rows of an attention's result after its heads are joined, and not before.

    That keeps the factor out of the nodes that other tools fuse into one attention.
    """
    squeezed: dict[object, Traced] = {}  # The layers of a graph share one factor.
    for node in standard_nodes(model, "Reshape"):
        _scale_joined(node, squeezed)


def _scale_joined(node: ir.Node, squeezed: dict[object, Traced]) -> None:
    source, sizes, result = *inputs_of(node, 2), node.outputs[0]
    swap = made_by(source, "Transpose")
    product = made_by(swap.inputs[0], "Mul") if swap else None
    if not (swap and product) or list(attribute(swap, "perm", ())) != _SWAP:
        return
    heads, factor = inputs_of(product, 2)
    if not (made_by(heads, "MatMul", "Attention") and rank(heads) == rank(factor) == 4):
        return
    batch, count, length, width = heads.shape
    is_fixed = isinstance(count, int) and isinstance(width, int) and factor.shape[3] == 1
    is_fixed &= heads.shape == product.outputs[0].shape and not heads.shape.has_unknown_dim()
    if not is_fixed or result.shape != [batch, length, count * width]:
        return

    def build() -> Traced:
        swapped = op.Transpose(trace(heads), perm=_SWAP)
        joined = op.Reshape(swapped, sizes, allowzero=attribute(node, "allowzero", 0))
        swapped.shape, joined.shape = source.shape, result.shape
        if factor.shape[1] == 1:
            if (key := (id(factor), id(node.graph))) not in squeezed:
                squeezed[key] = op.Squeeze(factor, [1])
            return joined * squeezed[key]
        spread = op.Expand(op.Transpose(factor, perm=_SWAP), [count, width])
        return joined * op.Reshape(spread, [0, 0, count * width])

    replace(node, build)
