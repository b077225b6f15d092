"""Scatters: on negative indices, on several threads, with a reduction, and for OpenCV."""

import math

import numpy as np
import onnx_ir as ir

from opferry.exporter.diagnostics.origin import origin_of_onnx
from opferry.graph import editing
from opferry.graph.builder import FLOAT, INT32, KEEPS_NAN, Traced, constant, guarded, op, recording
from opferry.graph.editing import made_by, node_pass, respell

#: In the metadata of a scatter node whose indices, its second input, must not be negative.
FROM_ZERO = "opferry.from_zero"
_VIEWS = {"Expand", "Reshape", "Unsqueeze", "Squeeze", "Identity", "Tile"}
_OUT_OF_RANGE = -(2**31)
_REARRANGING = ("Unsqueeze", "Transpose", "Slice", "Reshape")
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def from_zero(result: Traced) -> Traced:
    """Mark the scatter node that made this value."""
    result.producer().metadata_props[FROM_ZERO] = "1"  # type: ignore[union-attr]
    return result


def refuse_negative_groups(model: ir.Model) -> None:
    """Move a negative index of a reducing scatter out of range, so that the run fails.

    PyTorch refuses such an index, and ONNX counts it from the end. It is moved before it is
    expanded to the shape of the values, where that costs little.
    """
    for node in list(model.graph.all_nodes()):
        if node.metadata_props.pop(FROM_ZERO, None):
            _guard(node)


def _guard(node: ir.Node) -> None:
    graph, index = node.graph, node.inputs[1]
    assert graph is not None and index is not None
    while (source := index.producer()) and source.op_type in _VIEWS and source.graph is graph:
        index = source.inputs[0] or index
    is_guarded = source is not None and FROM_ZERO in source.meta
    if is_guarded or index.dtype is None or editing.fixed_array(index) is not None:
        return
    # Every use takes the new index, so that nodes that shared one still do.
    uses = [use for use in index.uses() if use.node.graph is graph]
    with recording() as nodes:
        guarded = op.Where(op.Less(index, 0), _OUT_OF_RANGE, index)
    guarded.shape = index.shape
    for place, new in enumerate(nodes):
        new.metadata_props.update(node.metadata_props)
        new.outputs[0].name = f"{index.name}_from_zero_{place}"
    nodes[-1].meta[FROM_ZERO] = True
    if source is not None and source.graph is graph:
        graph.insert_after(source, nodes)
    else:
        graph.insert_before(graph[0], nodes)
    for use in uses:
        use.node.replace_input_with(use.idx, guarded)


@node_pass("ScatterND")
def serialise_scatter_nd(node: ir.Node) -> None:
    """No two threads may write different things to one cell of a ``ScatterND``.

    ONNX Runtime shares the updates among its threads with no lock. With a reduction, a repeated
    index loses updates: the node becomes ``ScatterElements``, which is serial. Without one, it may
    leave a mixture of two rows: every repeat is given the last update, as on one thread.
    """
    if node.attributes.get_string("reduction", "none") != "none":
        respell(node, _accumulate)
    elif not _is_unique(node.inputs[1]):
        respell(node, _last_wins)


def _is_unique(indices: ir.Value | None) -> bool:
    """Whether the indices are those of a slice or a mask, or constants that never repeat."""
    indices = editing.copied_from(indices, *_REARRANGING)
    if (array := editing.fixed_array(indices)) is None:
        return made_by(indices, "Range", "NonZero") is not None
    rows = array.reshape(-1, np.atleast_1d(array).shape[-1] or 1)
    return bool((rows >= 0).all()) and len(np.unique(rows, axis=0)) == len(rows)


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


def _accumulate(node: ir.Node, data: Traced, indices: Traced, updates: Traced) -> Traced:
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


def _last_wins(node: ir.Node, data: Traced, indices: Traced, updates: Traced) -> Traced:
    table, rows, ordered = _as_rows(data, indices, updates)
    positions = op.Range(0, rows.size(0), 1)
    last = op.ScatterElements(op.Expand(0, op.Shape(table, end=1)), rows, positions)
    winners = op.Gather(ordered, op.Gather(last, rows))
    return op.ScatterND(data, indices, op.Reshape(winners, op.Shape(updates), allowzero=1))


@node_pass("ScatterElements")
def mend_scatter_elements(node: ir.Node) -> None:
    """A ``ScatterElements`` with a reduction runs on every type, and its extremes keep NaN.

    ONNX Runtime reduces no 16-bit float, and takes no extreme of booleans. Its maximum and minimum
    forget a NaN as soon as a number follows it.
    """
    reduction, dtype = node.attributes.get_string("reduction", "none"), _dtype(node)
    is_extreme = reduction in ("max", "min") and dtype is not None and not dtype.is_integer()
    is_extreme = is_extreme and not all(map(_is_without_nan, node.inputs[::2]))
    if is_extreme or (reduction != "none" and dtype in _HALVES):
        respell(node, _reduce)


def _is_without_nan(value: ir.Value | None) -> bool:
    """Whether it is a constant, or a tensor in which one has replaced each NaN."""
    if value is None or value.dtype == ir.DataType.BOOL:
        return False
    if (array := editing.fixed_array(value)) is not None:
        return not np.isnan(array).any()
    if (node := made_by(value, "Where")) and (test := made_by(node.inputs[0], "IsNaN")):
        return test.inputs[0] is node.inputs[2] and _is_without_nan(node.inputs[1])
    return (node := made_by(value, "Expand")) is not None and _is_without_nan(node.inputs[0])


def _dtype(node: ir.Node) -> ir.DataType | None:
    values = (node.outputs[0], *node.inputs[::2])
    return next((value.dtype for value in values if value and value.dtype), None)


def _reduce(node: ir.Node, data: Traced, index: Traced, updates: Traced) -> Traced:
    dtype, axis = _dtype(node), node.attributes.get_int("axis", 0)
    reduction = node.attributes.get_string("reduction")
    data.dtype = updates.dtype = dtype  # type: ignore[assignment]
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
    return guarded(op.IsNaN(total), with_nan, lambda: result, KEEPS_NAN).to(dtype)


@node_pass("ScatterElements")
def make_room_for_updates(node: ir.Node) -> None:
    """Pad the data of an ``index_add`` to at least as many rows as it has updates.

    OpenCV refuses a ``ScatterElements`` with fewer. It takes the stock exporter's ``ScatterND``,
    but that loses updates in ONNX Runtime.
    """
    data, index, _ = node.inputs
    operator = origin_of_onnx(node).operator
    is_ours = "index_add" in operator or "index_put" in operator
    if not (is_ours and node.attributes.get_string("reduction") == "add" and data and index):
        return
    axis = node.attributes.get_int("axis", 0)
    have, need = (value.shape[axis] if value.shape else None for value in (data, index))
    fits = isinstance(have, int) and isinstance(need, int) and have >= need
    if data.shape and data.dtype == FLOAT and not fits and (have != need or have is None):
        respell(node, _padded, axis=axis % len(data.shape))


def _padded(node: ir.Node, data: Traced, index: Traced, updates: Traced, axis: int) -> Traced:
    length = data.size(axis)
    # The look-up wraps a negative index, and refuses one that would land in the padding.
    numbers = op.Range(0, length, 1)
    if expansion := made_by(node.inputs[1], "Expand"):
        index = op.Expand(op.Gather(numbers, expansion.inputs[0]), expansion.inputs[1])
    else:
        index = op.Gather(numbers, index)
    sizes = [data.size(each) for each in range(data.rank)]
    sizes[axis] = op.Max(updates.size(axis) - length, 1)
    roomy = op.Concat(data, op.Expand(constant(0, data.dtype), sizes), axis=axis)
    result = op.ScatterElements(roomy, index, updates, axis=axis, reduction="add")
    return op.Slice(result, [0], op.Reshape(length, [1]), [axis])
