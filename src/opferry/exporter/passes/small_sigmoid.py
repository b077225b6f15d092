"""The precision of a sigmoid far below zero."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from opferry.graph.builder import CAREFUL_WAY, Traced, op, widened
from opferry.graph.editing import fixed_array, respell, subgraphs, uses_later_outputs

_MAGNIFYING = {"Log", "Reciprocal", "Sqrt", "ReduceLogSum", "LpNormalization", "ReduceL2"}
_NORMS = {"LpNormalization", "ReduceL2"}
_PRODUCTS = {"MatMul", "Gemm", "Einsum", "Conv"}
_COMPARISONS = {"Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"}
_RANKING = {"ArgMax", "ArgMin", "TopK", "Hardmax", "NonMaxSuppression"}
_ORDERING = {*_RANKING, "Unique", "Sign", "NonZero"}
_KEEPING = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Sum", "Mean", "Max", "Min", "Clip", "Relu"),
    *("Identity", "Dropout", "Cast", "CastLike", "Where", "Reshape", "Flatten", "Squeeze"),
    *("Unsqueeze", "Transpose", "Expand", "Tile", "Slice", "Split", "Concat", "Pad", "Trilu"),
    *("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND", "Compress"),
    *("ReduceSum", "ReduceMean", "ReduceProd", "ReduceMax", "ReduceMin", "ReduceL1", "CumSum"),
    *("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "Resize", "GridSample"),
    *("DepthToSpace", "SpaceToDepth", "SplitToSequence", "SequenceAt", "SequenceConstruct"),
    *("ConcatFromSequence", "If", "Loop", "Scan"),
}
_LARGE = 1e3  # A factor that makes the error visible, and the inverse of a threshold that feels it.


def spell_out_small_sigmoids(model: ir.Model) -> None:
    """Write ``1 / (1 + exp(-x))`` for a ``Sigmoid`` whose small results are magnified later.

    ONNX Runtime's ``Sigmoid`` is right to about 1e-7 absolutely: at -17 it is off by a factor, and
    soon after it is zero. A logarithm, a power or a division turns that into a large error, and a
    ranking or a comparison into another answer. The pass follows each sigmoid through the nodes
    that can keep a number small, and looks for such a use.

    A sigmoid that gates another tensor, as in SiLU, is no longer followed into a square or a matrix
    product: those belong to the next normalisation or layer of an ordinary network.
    """
    nodes = list(model.graph.all_nodes())
    owners = {graph: node for node in nodes for graph in subgraphs(node)}
    harmless: set[tuple[ir.Value, bool]] = set()
    sigmoids = [node for node in nodes if (node.domain, node.op_type) == ("", "Sigmoid")]
    for node in [each for each in sigmoids if _is_magnified(each.outputs[0], owners, harmless)]:
        respell(node, _exact)


def _exact(node: ir.Node, x: Traced) -> Traced:
    return (1 / (1 + op.Exp(widened(x) * -1))).to(x.dtype)


def _is_magnified(
    start: ir.Value, owners: dict[ir.Graph, ir.Node], harmless: set[tuple[ir.Value, bool]]
) -> bool:
    """A search over values, each with whether the sigmoid has become a gate on the way there."""
    pending, seen = [(start, False)], set()
    while pending:
        state = value, gated = pending.pop()
        if state in seen or state in harmless:
            continue
        seen.add(state)
        if value.is_graph_output() and value.graph in owners:
            pending += ((each, gated) for each in _results(owners[value.graph]))
        for node, position in value.uses():
            if node.graph is not None and node.graph.name == CAREFUL_WAY:
                continue  # A guard's plain way shows what the result is for.
            if _magnifies(node, position, gated):
                return True
            pending += _onward(node, position, gated)
    harmless |= seen
    return False


def _results(node: ir.Node) -> list[ir.Value]:
    results = [*node.outputs, *(value for graph in subgraphs(node) for value in graph.inputs)]
    return [value for value in results if value.dtype is None or value.dtype.is_floating_point()]


def _other_operand(node: ir.Node, position: int) -> np.ndarray | None:
    """The magnitudes of a binary node's other input, if that is a constant."""
    other = fixed_array(node.inputs[1 - position])
    return None if other is None else np.abs(other.astype(np.float64))


def _magnifies(node: ir.Node, position: int, gated: bool) -> bool:
    if node.domain != "":  # What another domain's node does is not known, bar our own Log.
        return node.op_type == "Log" or not gated
    if node.op_type in _ORDERING or (node.op_type == "MaxPool" and uses_later_outputs(node)):
        return True
    if node.op_type not in ("Pow", "Div", "Mul", *_COMPARISONS):
        return node.op_type in _MAGNIFYING and not (gated and node.op_type in _NORMS)
    other = _other_operand(node, position)
    if node.op_type == "Pow":
        return not gated or other is None or bool((other < 1).any())
    if node.op_type == "Div" and position == 1:
        return True
    if gated or other is None:
        return node.op_type != "Mul" and not gated
    return bool((other > _LARGE if node.op_type == "Mul" else other < 1 / _LARGE).any())


def _onward(node: ir.Node, position: int, gated: bool) -> Iterator[tuple[ir.Value, bool]]:
    is_square = node.op_type == "Mul" and node.inputs[0] is node.inputs[1]
    if is_square or node.op_type in _PRODUCTS:
        if gated:
            return
        gated = not is_square
    elif node.op_type not in _KEEPING and node.domain == "":
        return
    elif node.op_type == "Mul" and _other_operand(node, position) is None:
        gated = True
    yield from ((value, gated) for value in _results(node))
