"""A native scatter takes over the ``Expand`` of its index, and the ``Mul`` and the row gather that
make its updates, so that no edges x features tensor is built.

The scatter broadcasts and checks as those nodes would, so the rule needs ranks but no lengths. A
node whose result has another use stays for that use, unless only its shape is read.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from opferry.graph.editing import Input, attribute, inputs_of, insert, is_standard, made_by, rank
from opferry.ort.native.matching import as_int64, replace, row_numbers, set_inputs

MIN_OPSET = 15  # For the start and end of Shape.


def fuse(scatters: Sequence[ir.Node]) -> None:
    for node in [node for scatter in scatters for node in _fuse(scatter)]:
        _answer_shape_readers(node)


def _fuse(scatter: ir.Node) -> list[ir.Node]:
    """Return the nodes that the scatter now reads past, each before those that feed it."""
    data, indices, updates, shape, rows, weights, start = inputs_of(scatter, 7)
    dimensions = rank(data) or rank(updates) or rank(scatter.outputs[0])
    if not dimensions:
        return []
    axis = attribute(scatter, "axis", 0) % dimensions
    bypassed = []

    cast = made_by(indices, "Cast")
    expand = made_by(cast.inputs[0] if cast else indices, "Expand")
    # An index of lower rank is not broadcast as Expand does it: it runs along the axis.
    if expand and shape is None and rank(indices) == dimensions:
        compact, shape = inputs_of(expand, 2)
        indices = as_int64(scatter, compact)
        bypassed.append(expand)

    product = made_by(updates, "Mul")
    if product and rows is None and weights is None:
        for factor, other in (inputs_of(product, 2), inputs_of(product, 2)[::-1]):
            # Rows are reduced fast only under one weight each.
            is_weight = dimensions == 1 or (rank(other) is not None and _is_column(other))
            if is_weight and rank(factor) == dimensions:
                updates, weights = factor, other
                bypassed.append(product)
                break

    gather = made_by(updates, "Gather", "GatherND")
    if gather and rows is None and rank(gather.inputs[0]) == dimensions:
        table, picks = inputs_of(gather, 2)
        if gather.op_type == "Gather":
            if rank(picks) == 1 and attribute(gather, "axis", 0) % dimensions == axis:
                rows = as_int64(scatter, picks)
        elif axis == 0 and attribute(gather, "batch_dims", 0) == 0:
            rows = row_numbers(scatter, picks)
        if rows is not None:
            updates = table
            bypassed.append(gather)

    set_inputs(scatter, [data, indices, updates, shape, rows, weights, start])
    return bypassed


def _is_column(value: Input) -> bool:
    return len(value.shape) == 0 or value.shape[-1] == 1


def _answer_shape_readers(node: ir.Node) -> None:
    """Work out a result's shape from the node's inputs, if nothing else of it is read."""
    result = node.outputs[0]
    readers = result.consumers()
    is_read = result.is_graph_output() or not all(is_standard(each, "Shape") for each in readers)
    if node.graph is None or is_read or (shape := _shape_of_result(node)) is None:
        return
    for reader in readers:
        bounds = attribute(reader, "start", 0), attribute(reader, "end", np.iinfo(np.int64).max)
        replace(reader, insert(reader, "Slice", shape, *np.array(bounds, np.int64)[:, None]))


def _shape_of_result(node: ir.Node) -> ir.Value | None:
    first, second = inputs_of(node, 2)
    dimensions = rank(first)
    if not dimensions:
        return None
    if node.op_type in ("Gather", "GatherND"):
        axis = attribute(node, "axis", 0) % dimensions
        before = [insert(node, "Shape", first, end=axis)] if axis else []
        after = [insert(node, "Shape", first, start=axis + 1)] if axis + 1 < dimensions else []
        return insert(node, "Concat", *before, insert(node, "Shape", second, end=1), *after, axis=0)
    if node.op_type == "Mul" and rank(second) == dimensions:
        other = insert(node, "Shape", second)
    elif node.op_type == "Expand" and second.shape == ir.Shape([dimensions]):
        other = second
    else:
        return None
    own = insert(node, "Shape", first)
    return insert(node, "Where", insert(node, "Equal", own, np.int64(1)), other, own)
