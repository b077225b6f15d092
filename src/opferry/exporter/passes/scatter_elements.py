"""``ScatterElements`` with a reduction."""

import math

import numpy as np
import onnx_ir as ir

from opferry.graph.builder import INT32, Traced, guarded, op, trace
from opferry.graph.editing import NodePass, replace

_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


class MendScatterElements(NodePass):
    """A ``ScatterElements`` with a reduction runs on every type, and its extremes keep NaN.

    ONNX Runtime reduces no 16-bit float, and takes no extreme of booleans. Its maximum and minimum
    forget a NaN as soon as a number follows it.
    """

    op_types = ("ScatterElements",)

    def rewrite_node(self, node: ir.Node, model: ir.Model) -> None:
        reduction, dtype = node.attributes.get_string("reduction", "none"), _dtype(node)
        is_extreme = reduction in ("max", "min") and dtype is not None and not dtype.is_integer()
        is_extreme = is_extreme and not all(map(_is_without_nan, node.inputs[::2]))
        if is_extreme or (reduction != "none" and dtype in _HALVES):
            replace(node, lambda: _reduce(node))


def _is_without_nan(value: ir.Value | None) -> bool:
    """Whether it is a constant, or a tensor in which one has replaced each NaN."""
    if value is None or value.dtype == ir.DataType.BOOL:
        return False
    if (tensor := ir.convenience.get_const_tensor(value)) is not None:
        return not np.isnan(tensor.numpy()).any()
    node = value.producer()
    if node is not None and node.op_type == "Where" and node.inputs[0] is not None:
        test = node.inputs[0].producer()
        is_tested = test and test.op_type == "IsNaN" and test.inputs[0] is node.inputs[2]
        return bool(is_tested) and _is_without_nan(node.inputs[1])
    return node is not None and node.op_type == "Expand" and _is_without_nan(node.inputs[0])


def _dtype(node: ir.Node) -> ir.DataType | None:
    values = (node.outputs[0], *node.inputs[::2])
    return next((value.dtype for value in values if value and value.dtype), None)


def _reduce(node: ir.Node) -> Traced:
    data, index, updates = trace(list(node.inputs))
    dtype, axis = _dtype(node), node.attributes.get_int("axis", 0)
    reduction = node.attributes.get_string("reduction")
    data.dtype = updates.dtype = dtype
    if dtype == ir.DataType.BOOL:
        reduction = "add" if reduction == "max" else "mul"
    elif dtype in _HALVES:
        data, updates = data.to(ir.DataType.FLOAT), updates.to(ir.DataType.FLOAT)
    result = op.ScatterElements(data, index, updates, axis=axis, reduction=reduction)
    if reduction in ("add", "mul"):
        return result.to(dtype)

    def with_nan() -> Traced:
        # TensorRT scatters no booleans.
        before, added = op.IsNaN(data).to(INT32), op.IsNaN(updates).to(INT32)
        hit = op.ScatterElements(before, index, added, axis=axis, reduction="add")
        return op.Where(hit.to(ir.DataType.BOOL), math.nan, result)

    # A sum finds out at a small part of the cost of a second scatter.
    total = op.ReduceSum(data, keepdims=0) + op.ReduceSum(updates, keepdims=0)
    return guarded(op.IsNaN(total), with_nan, lambda: result).to(dtype)
