"""Once its scatters are native, a graph network spends its time on the work around them: filtering
edges, looking up a number for each, and dividing by the counts. These rules apply only to a model
that has a native scatter, and all give identical results.
"""

import onnx_ir as ir

from opferry.graph.editing import Input, attribute, fixed_array, inputs_of, made_by, only_user, rank
from opferry.ort.native import matching
from opferry.ort.native.matching import DOMAIN, TYPES, make_native

_SHORT_ROW = 16  # Such as one attention score for each head.


def _gather(node: ir.Node) -> None:
    """ORT copies long rows well, but short ones and single elements slowly."""
    table, indices = inputs_of(node, 2)
    axis = attribute(node, "axis", 0)
    is_last_axis = axis in (-1, (rank(table) or 0) - 1)
    width = table.shape[1] if rank(table) == 2 else None
    is_short = is_last_axis or (isinstance(width, int) and width <= _SHORT_ROW)
    if is_short and rank(indices) == 1 and _is_lookup(table, indices):
        make_native(node, "Take", table, matching.as_int64(node, indices), axis=axis)


def _gather_rows(node: ir.Node) -> None:
    table, indices = inputs_of(node, 2)
    is_plain = not attribute(node, "batch_dims", 0) and _is_lookup(table, indices)
    if not is_plain or (rows := matching.row_numbers(node, indices)) is None:
        return
    # matrix[:, columns] is exported as a gather of rows between two transposes.
    before, after = made_by(table, "Transpose"), only_user(node.outputs[0], "Transpose")
    if before and after and all([*attribute(x, "perm", ())] == [1, 0] for x in (before, after)):
        make_native(after, "Take", before.inputs[0], rows, axis=1)
    else:
        make_native(node, "Take", table, rows, axis=0)


def _is_lookup(table: Input, indices: Input) -> bool:
    # A constant index most often picks from a shape, which ORT can fold.
    return table.dtype in TYPES and fixed_array(indices) is None


def _nonzero(node: ir.Node) -> None:
    (mask,) = inputs_of(node, 1)
    if mask.dtype == ir.DataType.BOOL and rank(mask) == 1:
        make_native(node, "NonZero1D", mask)


def _divide(node: ir.Node) -> None:
    """``Div`` broadcasts by itself, so counts need no ``Expand`` to the shape of the sums."""
    sums, counts = inputs_of(node, 2)
    scatter, expand = sums.producer(), made_by(counts, "Expand")
    is_native = scatter and (scatter.domain, scatter.op_type) == (DOMAIN, "Scatter")
    if expand and is_native and _is_shape_of(expand.inputs[1], scatter):
        matching.set_inputs(node, [sums, expand.inputs[0]])


def _is_shape_of(shape: Input, scatter: ir.Node) -> bool:
    data, result = inputs_of(scatter, 1)[0], scatter.outputs[0]
    if (lengths := fixed_array(shape)) is not None:
        return data.shape == ir.Shape(lengths.tolist())
    if (reader := made_by(shape, "Shape")) and reader.inputs[0] in (data, result):
        return attribute(reader, "end") is None
    fill = made_by(data, "ConstantOfShape", "Expand")
    return fill is not None and fill.inputs[-1] is shape


RULES = {"Div": _divide, "Gather": _gather, "GatherND": _gather_rows, "NonZero": _nonzero}
