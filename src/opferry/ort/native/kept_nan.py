"""A scattered extreme that an ``If`` corrects for NaN becomes one ``Scatter`` that keeps NaN.

This is the standard form that :func:`opferry.export` writes::

    result = ScatterElements(data, indices, updates)
    If IsNaN(ReduceSum(data) + ReduceSum(updates)):
        Where(ScatterElements(IsNaN(data), indices, IsNaN(updates)), NaN, result)
    else:
        result
"""

import numpy as np
import onnx_ir as ir

from opferry.graph.editing import Input, attribute, copied_from, fixed_array, inputs_of, made_by
from opferry.ort.native.matching import FLOATS, replace
from opferry.ort.native.scatter import insert_scatter


def rewrite(choice: ir.Node) -> bool:
    if len(choice.outputs) != 1:
        return False
    where = made_by(_result(choice, "then_branch"), "Where")
    scatter = made_by(_result(choice, "else_branch"), "ScatterElements")
    if not (scatter and where) or scatter.graph is not choice.graph:
        return False
    data, _, updates = inputs_of(scatter, 3)
    reduction = attribute(scatter, "reduction")
    if reduction not in ("min", "max") or updates.dtype not in FLOATS:
        return False
    if not (_puts_nan_back(where, scatter) and _finds_any_nan(choice.inputs[0], data, updates)):
        return False
    attributes = {"axis": attribute(scatter, "axis", 0), "reduction": reduction}
    replace(choice, insert_scatter(choice, scatter, attributes))
    return True


def _result(choice: ir.Node, branch: str) -> Input:
    return copied_from(attribute(choice, branch).outputs[0])


def _puts_nan_back(where: ir.Node, scatter: ir.Node) -> bool:
    hit, fill, result = inputs_of(where, 3)
    marks, nan = made_by(_uncast(hit), "ScatterElements"), fixed_array(fill)
    if marks is None or nan is None or nan.ndim or not np.isnan(nan):
        return False
    data, indices, updates = inputs_of(marks, 3)
    return (
        result is scatter.outputs[0]
        and (_tested(data), indices, _tested(updates)) == tuple(scatter.inputs)
        and attribute(marks, "reduction") == "add"
        and attribute(marks, "axis", 0) == attribute(scatter, "axis", 0)
    )


def _uncast(flags: Input) -> Input:
    """Flags may be counted as int32."""
    cast = made_by(flags, "Cast")
    is_exact = cast and attribute(cast, "to") in (ir.DataType.BOOL, ir.DataType.INT32)
    return cast.inputs[0] if cast and is_exact else flags


def _tested(flags: Input) -> Input:
    test = made_by(_uncast(flags), "IsNaN")
    return test.inputs[0] if test else None


def _finds_any_nan(condition: Input, data: Input, updates: Input) -> bool:
    total = made_by(_tested(condition), "Add")
    if total is None:
        return False
    return _is_sum_of(total.inputs[0], data) and _is_sum_of(total.inputs[1], updates)


def _is_sum_of(value: Input, tensor: Input) -> bool:
    while value is not tensor:
        node = made_by(value, "ReduceSum", "Cast")
        if node is None or (node.op_type == "Cast" and attribute(node, "to") not in FLOATS):
            return False
        value = node.inputs[0]
    return True
