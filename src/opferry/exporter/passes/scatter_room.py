"""``index_add`` for OpenCV."""

import onnx_ir as ir

from opferry.exporter.diagnostics.origin import origin_of_onnx
from opferry.graph.builder import FLOAT, Traced, constant, op, trace
from opferry.graph.editing import NodePass, replace


class MakeRoomForUpdates(NodePass):
    """Pad the data of an ``index_add`` to at least as many rows as it has updates.

    OpenCV refuses a ``ScatterElements`` with fewer. It takes the stock exporter's ``ScatterND``,
    but that loses updates in ONNX Runtime.
    """

    op_types = ("ScatterElements",)

    def rewrite_node(self, node: ir.Node, model: ir.Model) -> None:
        data, index, _ = node.inputs
        operator = origin_of_onnx(node).operator
        is_ours = "index_add" in operator or "index_put" in operator
        if not (is_ours and node.attributes.get_string("reduction") == "add" and data and index):
            return
        axis = node.attributes.get_int("axis", 0)
        have, need = (value.shape[axis] if value.shape else None for value in (data, index))
        fits = isinstance(have, int) and isinstance(need, int) and have >= need
        if data.shape and data.dtype == FLOAT and not fits and (have != need or have is None):
            replace(node, lambda: _padded(node, axis % len(data.shape or ())))


def _padded(node: ir.Node, axis: int) -> Traced:
    data, index, updates = trace(list(node.inputs))
    expansion = node.inputs[1].producer() if node.inputs[1] else None
    length = data.size(axis)
    # The look-up wraps a negative index, and refuses one that would land in the padding.
    numbers = op.Range(0, length, 1)
    if expansion and expansion.op_type == "Expand":
        index = op.Expand(op.Gather(numbers, expansion.inputs[0]), expansion.inputs[1])
    else:
        index = op.Gather(numbers, index)
    sizes = [data.size(each) for each in range(data.rank)]
    sizes[axis] = op.Max(updates.size(axis) - length, 1)
    roomy = op.Concat(data, op.Expand(constant(0, data.dtype), sizes), axis=axis)
    result = op.ScatterElements(roomy, index, updates, axis=axis, reduction="add")
    return op.Slice(result, [0], op.Reshape(length, [1]), [axis])
