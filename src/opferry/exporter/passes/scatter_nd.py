"""``ScatterND`` on several threads."""

import numpy as np
import onnx_ir as ir

from opferry.graph.builder import Traced, op, trace
from opferry.graph.editing import NodePass, replace

_REARRANGING = ("Unsqueeze", "Transpose", "Slice", "Reshape", "Identity")


class SerialiseScatterND(NodePass):
    """No two threads may write different things to one cell of a ``ScatterND``.

    ONNX Runtime shares the updates among its threads with no lock. With a reduction, a repeated
    index loses updates: the node becomes ``ScatterElements``, which is serial. Without one, it may
    leave a mixture of two rows: every repeat is given the last update, as on one thread.
    """

    op_types = ("ScatterND",)

    def rewrite_node(self, node: ir.Node, model: ir.Model) -> None:
        if node.attributes.get_string("reduction", "none") != "none":
            replace(node, lambda: _accumulate(node))
        elif not _is_unique(node.inputs[1]):
            replace(node, lambda: _last_wins(node))


def _is_unique(indices: ir.Value | None) -> bool:
    """Whether the indices are those of a slice or a mask, or constants that never repeat."""
    while indices is not None:
        if (tensor := ir.convenience.get_const_tensor(indices)) is not None:
            array = np.atleast_1d(tensor.numpy())
            rows = array.reshape(-1, array.shape[-1] or 1)
            return bool((rows >= 0).all()) and len(np.unique(rows, axis=0)) == len(rows)
        producer = indices.producer()
        if producer is None or producer.op_type not in _REARRANGING:
            return producer is not None and producer.op_type in ("Range", "NonZero")
        indices = producer.inputs[0]
    return False


def _as_rows(data: Traced, indices: Traced, updates: Traced) -> tuple[Traced, Traced, Traced]:
    """The data with its indexed axes made one, the row of each update, and the updates in order."""
    if indices.shape and indices.shape[-1] == 1 and len(indices.shape) == 2:
        return data, op.Reshape(indices, [-1]), updates
    shape, depth = op.Shape(data), op.Shape(indices, start=-1)
    indexed, rest = op.Slice(shape, [0], depth), shape.slice(0, depth)
    count = op.ReduceProd(indexed)
    # A look-up, unlike arithmetic on the indices, wraps the negative ones and refuses bad ones.
    numbers = op.Reshape(op.Range(0, op.Squeeze(count), 1), indexed, allowzero=1)
    rows = op.Reshape(op.GatherND(numbers, indices), [-1])
    data = op.Reshape(data, op.Concat(count, rest, axis=0), allowzero=1)
    return data, rows, op.Reshape(updates, op.Concat(op.Shape(rows), rest, axis=0), allowzero=1)


def _accumulate(node: ir.Node) -> Traced:
    data, indices, updates = trace(list(node.inputs))
    table, rows, updates = _as_rows(data, indices, updates)
    if table is data and data.shape:
        column = [-1] + [1] * (len(data.shape) - 1)
    else:
        ones = op.Expand(1, op.Shape(op.Shape(table, start=1)))
        column = op.Concat(op.Shape(rows), ones, axis=0)
    index = op.Expand(op.Reshape(rows, column), op.Shape(updates))
    reduction = node.attributes.get_string("reduction")
    result = op.ScatterElements(table, index, updates, axis=0, reduction=reduction)
    return result if table is data else op.Reshape(result, op.Shape(data), allowzero=1)


def _last_wins(node: ir.Node) -> Traced:
    data, indices, updates = trace(list(node.inputs))
    table, rows, ordered = _as_rows(data, indices, updates)
    positions = op.Range(0, rows.size(0), 1)
    last = op.ScatterElements(op.Expand(0, op.Shape(table, end=1)), rows, positions)
    winners = op.Gather(ordered, op.Gather(last, rows))
    return op.ScatterND(data, indices, op.Reshape(winners, op.Shape(updates), allowzero=1))
