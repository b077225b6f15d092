"""``ScatterElements`` and ``ScatterND`` that add, or take a minimum or maximum, become ``Scatter``.

The result is that of ONNX Runtime on one thread, bit for bit, in its treatment of NaN too.
"""

import numpy as np
import onnx_ir as ir

from opferry.graph.builder import GUARD_KEY, KEEPS_NAN
from opferry.graph.editing import (
    Input,
    attribute,
    copied_from,
    fixed_array,
    inputs_of,
    insert,
    made_by,
    rank,
)
from opferry.ort.native import matching
from opferry.ort.native.lengths import count_along, product_in
from opferry.ort.native.matching import TYPES, make_native, replace

_REDUCTIONS: dict[str, dict[str, Input]] = {
    "add": {"reduction": "sum"},
    "max": {"reduction": "max", "propagate_nan": 0},
    "min": {"reduction": "min", "propagate_nan": 0},
}


def rewrite_elements(node: ir.Node) -> None:
    if attributes := _attributes(node):
        _make_scatter(node, node, attributes)


def rewrite_guarded(guard: ir.Node) -> None:
    """The native extremes keep NaN, and so need no ``If`` that ``opferry.export`` marked for it."""
    if guard.metadata_props.get(GUARD_KEY) != KEEPS_NAN or len(guard.outputs) != 1:
        return
    node = made_by(copied_from(attribute(guard, "else_branch").outputs[0]), "ScatterElements")
    attributes = _attributes(node) if node and node.graph is guard.graph else None
    if node and attributes and attributes.pop("propagate_nan", None) is not None:
        _make_scatter(guard, node, attributes)


def _make_scatter(old: ir.Node, node: ir.Node, attributes: dict[str, Input]) -> None:
    """Replace the old node with a native scatter that reads what a ``ScatterElements`` reads."""
    data, indices, updates = inputs_of(node, 3)
    data, start = _without_reset(data, indices, attribute(node, "axis", 0))
    if whole := _uncropped(updates, indices):
        updates, attributes["crop"] = whole, 1
    inputs = (data, matching.as_int64(old, indices), updates, None, None, None, start)
    make_native(old, "Scatter", *inputs, **attributes)


def rewrite_nd(node: ir.Node) -> None:
    data, indices, updates = inputs_of(node, 3)
    if (attributes := _attributes(node)) and (vector := matching.row_numbers(node, indices)):
        make_native(node, "Scatter", data, vector, updates, **attributes)


def drop_room(cut: ir.Node) -> None:
    """Undo the padding that ``opferry.export`` gives an ``index_add`` for OpenCV's sake."""
    result, starts, ends, axes, steps = inputs_of(cut, 5)
    node = made_by(result, "ScatterElements")
    padding = made_by(node.inputs[0], "Concat") if node else None
    if node is None or padding is None or steps is not None:
        return
    axis, data = attribute(node, "axis", 0), padding.inputs[0]
    spread = made_by(node.inputs[1], "Expand")
    look_up = made_by(spread.inputs[0] if spread else node.inputs[1], "Gather")
    numbers = made_by(look_up.inputs[0], "Range") if look_up else None
    if not (look_up and numbers and rank(data)) or attribute(padding, "axis") != axis:
        return
    given = [fixed_array(each) for each in (starts, axes, numbers.inputs[0], numbers.inputs[2])]
    is_whole = product_in(ends) == product_in(numbers.inputs[1]) == count_along(data, [axis])
    if [np.asarray(each).tolist() for each in given] != [[0], [axis], 0, 1] or not is_whole:
        return
    indices: Input = look_up.inputs[1]
    if spread:
        indices = insert(cut, "Expand", indices, spread.inputs[1])
        indices.type, indices.shape = spread.outputs[0].type, spread.outputs[0].shape
    settings = {"axis": axis, "reduction": attribute(node, "reduction", "none")}
    replace(cut, insert(cut, "ScatterElements", data, indices, node.inputs[2], **settings))


def _attributes(node: ir.Node) -> dict[str, Input] | None:
    data, _, updates = inputs_of(node, 3)
    reduction = _REDUCTIONS.get(attribute(node, "reduction"))
    if reduction is None or (data.dtype or updates.dtype) not in TYPES:
        return None
    return {"axis": attribute(node, "axis", 0), **reduction}


def _without_reset(data: Input, indices: Input, axis: int) -> tuple[Input, np.ndarray | None]:
    """See through an earlier scatter that sets the same cells to one value; return that value.

    This is how ``include_self=False`` is exported.
    """
    reset = made_by(data, "ScatterElements")
    if reset is None or reset.inputs[1] is not indices or attribute(reset, "axis", 0) != axis:
        return data, None
    before, start = reset.inputs[0], matching.uniform_value(reset.inputs[2])
    reduction = attribute(reset, "reduction", "none")
    if start is not None and reduction in ("min", "max"):
        # The fill wins only against data that is known, and not beyond it.
        kept = matching.uniform_value(before)
        if kept is not None and (start < kept if reduction == "min" else start > kept):
            return before, start
    return (before, start) if start is not None and reduction == "none" else (data, None)


def _uncropped(updates: Input, indices: Input) -> Input:
    """The source of ``Slice(source, zeros, Shape(indices))``, which the older exporter writes."""
    node = made_by(updates, "Slice")
    if node is None:
        return None
    source, starts, ends, axes, steps = inputs_of(node, 5)
    shape, zeros = made_by(ends, "Shape"), fixed_array(starts)
    if shape is None or zeros is None or zeros.any() or axes is not None or steps is not None:
        return None
    is_whole_shape = attribute(shape, "start", 0) == 0 and attribute(shape, "end") is None
    return source if is_whole_shape and shape.inputs[0] is indices and rank(source) else None
