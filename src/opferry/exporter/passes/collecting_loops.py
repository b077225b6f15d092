"""Loops: give each a trip count, and let one that collects rows run in linear time."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from opferry.graph import editing
from opferry.graph.builder import INT64, OPSET, Traced, op, recording, trace
from opferry.graph.editing import attribute, insert, made_by, node_pass, rank, standard_nodes

#: Turns the first value of a carried tensor and the loop's scan outputs into its last value.
Assembly = Callable[..., Traced]


@node_pass("Loop")
def count_every_loop(node: ir.Node) -> None:
    """Give a ``Loop`` the largest trip count. ONNX Runtime's quantisation tools need one."""
    if node.inputs[0] is None:
        node.replace_input_with(0, insert(node, "Constant", value=ir.tensor(2**63 - 1, INT64)))


def collect_in_scan_outputs(model: ir.Model, opset: int) -> None:
    """A tensor that a loop only extends or fills is put together afterwards, and not carried.

    A ``Loop`` copies a carried tensor in each pass. A scan output needs pieces of one shape.
    """
    steps = ("Concat", "ScatterElements") if opset >= OPSET else ("Concat",)
    lasting: set[object] = {size for each in model.graph.inputs for size in each.shape or ()}
    for node in standard_nodes(model, "Loop"):
        _collect(node, steps, lasting)


def _collect(node: ir.Node, steps: tuple[str, ...], lasting: set[object]) -> None:
    body: ir.Graph = attribute(node, "body")
    for place in reversed(range(len(node.inputs) - 2)):
        carried, left = body.inputs[2 + place], body.outputs[1 + place]
        step = made_by(left, *steps)
        if not step or step.inputs[0] is not carried or len(carried.uses()) > 1 or left.uses():
            continue
        is_returned_once = [*body.outputs].count(left) == 1 and not carried.is_graph_output()
        plan = (_extended if step.op_type == "Concat" else _filled)(step, lasting)
        if plan and is_returned_once:
            node = _with_scan_outputs(node, place, *plan)
            body.remove(step, safe=True)


def _extended(step: ir.Node, lasting: set[object]) -> tuple[list[ir.Value], Assembly] | None:
    piece, axis = step.inputs[-1], attribute(step, "axis")
    if len(step.inputs) != 2 or piece is None or piece.shape is None:
        return None
    length = piece.shape[axis]
    if not isinstance(length, int) and (length.value is None or length not in lasting):
        return None
    return [piece], lambda first, pieces: _joined(first, pieces, axis % len(piece.shape or ()))


def _filled(step: ir.Node, _: set[object]) -> tuple[list[ir.Value], Assembly] | None:
    """``out[i] = row`` is a scatter whose indices all are ``i``."""
    carried, indices, row = step.inputs
    spread = made_by(indices, "Expand")
    index = spread and spread.inputs[0]
    if not (index and row and row.shape and carried and carried.shape) or rank(index) != 0:
        return None
    axis = attribute(step, "axis", 0) % len(row.shape)
    is_row = [*row.shape] == [1 if k == axis else n for k, n in enumerate(carried.shape)]
    is_plain = attribute(step, "reduction", "none") == "none" and index.dtype == INT64
    if not is_row or not is_plain or row.shape.has_unknown_dim():
        return None

    def assemble(first: Traced, rows: Traced, places: Traced) -> Traced:
        length = first.size(axis)
        old, new = op.Range(0, length, 1), op.Range(length, length + places.size(0), 1)
        latest = op.ScatterElements(old, places, new, reduction="max")
        return op.Gather(_joined(first, rows, axis), latest, axis=axis)

    return [row, index], assemble


def _joined(first: Traced, pieces: Traced, axis: int) -> Traced:
    """Only ``first`` has the other sizes if the loop made no pass."""
    count = pieces.rank
    if axis:
        pieces = op.Transpose(pieces, perm=[*range(1, axis + 1), 0, *range(axis + 1, count)])
    length = op.ReduceProd(op.Shape(pieces, start=axis, end=axis + 2))
    shape = op.Concat(op.Shape(first, end=axis), length, op.Shape(first, start=axis + 1), axis=0)
    return op.Concat(first, op.Reshape(pieces, shape, allowzero=1), axis=axis)


def _with_scan_outputs(loop: ir.Node, place: int, pieces: list[Any], assemble: Assembly) -> ir.Node:
    """Put a loop in its place that does not carry the value at ``place``, and return that loop."""
    body: ir.Graph = attribute(loop, "body")
    with recording() as copying:
        copies = trace(pieces)
    body.extend(copying)
    del body.inputs[2 + place], body.outputs[1 + place]
    body.outputs.extend(copies)
    inputs = list(loop.inputs)
    first, kept = inputs.pop(2 + place), len(loop.outputs) - 1
    new = ir.Node("", "Loop", inputs, loop.attributes.values(), num_outputs=kept + len(pieces))
    results = list(new.outputs[:kept])
    for stack, piece in zip(new.outputs[kept:], pieces, strict=True):
        stack.type, stack.shape = piece.type, ir.Shape([None, *(piece.shape or ())])
    with recording() as nodes:
        results.insert(place, assemble(*trace([first, *new.outputs[kept:]])))
    editing.name_after(loop, (new, *nodes, *copying), place)
    new.name = loop.name
    new.meta.update(loop.meta)
    editing.substitute(loop, [new, *nodes], results)
    return new
