"""The precision of long sums."""

import functools
import math
from collections.abc import Sequence

import onnx_ir as ir

from opferry.exporter.passes.retype import retyped, types_of
from opferry.graph.builder import DOUBLE, Traced, op, trace
from opferry.graph.editing import NodePass, replace

_NARROW = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
# The most terms that stay in float32, for an error of at most about 5e-6.
_SHORT = 512
# These kernels spread a contiguous row over eight running sums, or keep a running mean.
_SHORT_ROW = 8 * _SHORT
_ROW_WISE = {"ReduceSum", "ReduceMean", "LayerNormalization", "InstanceNormalization"}
_REDUCTIONS = {"ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare"}
_REDUCTIONS |= {"ReduceLogSum", "ReduceLogSumExp"}
_LOSSES = {"NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"}
_NORMS = {"LayerNormalization", "RMSNormalization", "InstanceNormalization", "BatchNormalization"}
_SUMS = _REDUCTIONS | _LOSSES | _NORMS | {"CumSum"}


class WidenLongSums(NodePass):
    """Accumulate in float64 wherever a float32 or half sum is long, or of unknown length.

    ONNX Runtime adds float32 numbers one after another, so its error grows with their count: about
    1e-8 of the result for each term, and 1% for a million. PyTorch adds in a tree, and keeps seven
    digits. ``Softmax``, ``MatMul`` and ``AveragePool`` are left alone, as they lose the same in
    both.
    """

    op_types = _SUMS

    def rewrite_node(self, node: ir.Node, model: ir.Model) -> None:
        x = node.inputs[0]
        if x is None or x.dtype not in (*_NARROW, DOUBLE):
            return
        terms, limit = _terms(node, x.shape)
        is_long = x.dtype != DOUBLE and (terms is None or terms > limit)
        if node.op_type == "ReduceMean" and (is_long or not terms):
            replace(node, functools.partial(_mean, node))
        elif node.op_type == "InstanceNormalization":
            if is_long or x.dtype == DOUBLE:  # ONNX Runtime has no kernel in float64.
                replace(node, functools.partial(_instance_norm, node))
        elif is_long:
            # The statistics that LayerNormalization returns, of type U, cannot be float64.
            own = types_of(node, model)
            wide = {name: DOUBLE for name in own.keys() - {"U"} if own[name] in _NARROW}
            replace(node, functools.partial(retyped, node, model, wide))


def _terms(node: ir.Node, shape: ir.Shape | None) -> tuple[int | None, int]:
    """How many numbers go into one sum, if that is known, and how many may."""
    rank = 0 if shape is None else len(shape)
    axes = _axes(node, rank)
    if axes is not None and not axes and (shape is not None or node.op_type not in _REDUCTIONS):
        return 1, _SHORT
    if shape is None or axes is None:
        return None, _SHORT
    axes = sorted(axis % rank for axis in axes)
    sizes = [shape[axis] for axis in axes]
    known = [size for size in sizes if isinstance(size, int)]
    is_row = node.op_type in _ROW_WISE and axes == list(range(axes[0], rank))
    return math.prod(known) if known == sizes else None, _SHORT_ROW if is_row else _SHORT


def _axes(node: ir.Node, rank: int) -> Sequence[int] | None:
    """The axes that the node sums over, or None if they are not known."""
    attributes = node.attributes
    but_channels = [0, *range(2, rank)]
    if node.op_type in _LOSSES:
        return [] if attributes.get_string("reduction") == "none" else but_channels
    if node.op_type == "BatchNormalization":
        return but_channels if attributes.get_int("training_mode") else []
    if node.op_type == "InstanceNormalization":
        return range(2, rank) if rank else None
    if node.op_type in _NORMS:
        return range(attributes.get_int("axis", -1) % rank, rank) if rank else None
    axes: list[int] = []
    if len(node.inputs) > 1 and node.inputs[1] is not None:
        given = ir.convenience.get_const_tensor(node.inputs[1])
        if given is None:
            return None
        axes = given.numpy().ravel().tolist() if rank else []
    return axes or ([] if attributes.get_int("noop_with_empty_axes") else range(rank))


def _mean(node: ir.Node) -> Traced:
    """A sum and a division, since ``ReduceMean`` of nothing is 0 where PyTorch gives NaN."""
    x, *axes = trace(list(node.inputs))
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    wide = x.to(DOUBLE)
    total = op.ReduceSum(wide, *axes, **attributes)
    count = op.Size(wide).to(DOUBLE) / op.Size(total).to(DOUBLE)
    return (total / count).to(x.dtype)


def _instance_norm(node: ir.Node) -> Traced:
    """Only the two means are in float64: the tensors that are normalised are large."""
    x, scale, bias = trace(list(node.inputs))
    dtype = DOUBLE if x.dtype == DOUBLE else ir.DataType.FLOAT

    def mean(rows: Traced) -> Traced:
        return op.ReduceMean(rows.to(DOUBLE), [2])

    rows = op.Reshape(x.to(dtype), [x.size(0), x.size(1), _plane_size(x)], allowzero=1)
    centred = rows - mean(rows).to(dtype)
    spread = op.Sqrt(mean(centred * centred) + node.attributes.get_float("epsilon", 1e-5))
    factor = op.Unsqueeze(scale.to(dtype), [1]) / spread.to(dtype)
    result = centred * factor + op.Unsqueeze(bias.to(dtype), [1])
    return op.Reshape(result, op.Shape(x), allowzero=1).to(x.dtype)


def _plane_size(x: Traced) -> Traced:
    return op.ReduceProd(op.Shape(x, start=2))
