"""The precision of long sums.

ONNX Runtime adds float32 numbers one after another, so its error grows with their count: about 1e-8
of the result for each term, and 1% for a million. PyTorch adds in a tree, and keeps seven digits.
``Softmax``, ``MatMul`` and ``AveragePool`` are left alone, as they lose the same in both.
"""

import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from opferry.exporter.passes.long_norms import normalise_in_blocks, single
from opferry.exporter.passes.missing_types import retyped, types_of
from opferry.graph import editing
from opferry.graph.builder import DOUBLE, FLOAT, GUARD_KEY, Traced, dims, op, trace
from opferry.graph.editing import fixed_array, replace, respell
from opferry.graph.sums import LANES, SHORT, SHORT_KEY, Reduction, running_sum

_NARROW = (FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_REDUCTIONS = {"ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare"}
_LOSSES = {"NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"}
_NORMS = {"LayerNormalization", "RMSNormalization", "InstanceNormalization"}
_TESTS = {"ReduceSum", "Reshape", "Add", "Greater"}
_OTHERS = {"ReduceLogSum", "ReduceLogSumExp", "BatchNormalization"}
_SUMS = _REDUCTIONS | _LOSSES | _NORMS | _OTHERS | {"CumSum"}


def is_long_sum(node: ir.Node) -> bool:
    """Whether a node may add too many float32 or half numbers, or take the mean of none."""
    x = node.inputs[0] if node.op_type in _SUMS and not node.domain else None
    if x is None or x.dtype not in (*_NARROW, DOUBLE) or _is_only_tested(node.outputs[0]):
        return False
    if SHORT_KEY in node.metadata_props or _only_sign_matters(node.outputs[0]):
        return False
    axes = _axes(node, x.shape)
    terms = _terms(x.shape, axes)
    is_long = x.dtype != DOUBLE and (terms is None or terms > _limit(node, x, axes))
    return is_long or (node.op_type == "ReduceMean" and not terms)


def may_need_branch(node: ir.Node) -> bool:
    """Not a ``CumSum``, which ONNX Runtime cannot convert to float16 inside a branch."""
    shape = node.inputs[0].shape if is_long_sum(node) and node.inputs[0] else None
    return bool(shape) and node.op_type != "CumSum" and _terms(shape, _axes(node, shape)) is None


def add_in_blocks(node: ir.Node, model: ir.Model, branches: bool) -> None:
    """A node whose rank or axes are not known cannot be cut into blocks, and adds in float64."""
    axes = _axes(node, node.inputs[0].shape if node.inputs[0] else None)
    how = branches, node.graph is model.graph
    if axes is None or _is_unusual(node):
        replace(node, lambda: _in_float64(node, model))
    elif node.op_type in _NORMS:
        mean = Reduction("ReduceMean", axes, 1, *how)
        normalise_in_blocks(node, mean, _limit(node, editing.inputs_of(node, 1)[0], axes))
    else:
        respell(node, _in_blocks, axes=axes, how=how)


def _is_only_tested(value: ir.Value) -> bool:
    """Whether a sum serves only to find a NaN or a true flag, for which it needs no digits."""
    return not value.is_graph_output() and all(
        GUARD_KEY in user.metadata_props
        or user.op_type == "IsNaN"
        or (user.op_type in _TESTS and _is_only_tested(user.outputs[0]))
        or (user.op_type == "Cast" and user.outputs[0].dtype == ir.DataType.BOOL)
        for user in value.consumers()
    )


def _only_sign_matters(value: ir.Value) -> bool:
    """As in ``if x.sum() > 0``, which lost digits can turn only where the terms all but cancel."""

    def takes_sign(user: ir.Node) -> bool:
        if user.op_type in ("Squeeze", "Reshape"):
            return _only_sign_matters(user.outputs[0])
        bound = fixed_array(user.inputs[1]) if user.op_type in ("Greater", "Less") else None
        return user.op_type == "Sign" or (bound is not None and not bound.any())

    return not value.is_graph_output() and all(map(takes_sign, value.consumers()))


def _is_unusual(node: ir.Node) -> bool:
    """Whether it has a form that only a user's own translation makes."""
    if node.op_type in _NORMS:
        return editing.uses_later_outputs(node)
    return node.op_type in _OTHERS or any(map(node.attributes.get_int, ("exclusive", "reverse")))


def _terms(shape: ir.Shape | None, axes: Sequence[int] | None) -> int | None:
    """How many numbers go into one sum, if that is known."""
    if axes is None:
        return None
    sizes = [shape[axis] for axis in axes] if shape else []
    known = [size for size in sizes if isinstance(size, int)]
    return math.prod(known) if known == sizes else None


def _limit(node: ir.Node, x: ir.Value, axes: Sequence[int] | None) -> int:
    if node.op_type in ("LayerNormalization", "InstanceNormalization"):
        return SHORT * LANES  # The first keeps a running mean, which does as well as lanes.
    return Reduction(node.op_type, axes, 0).limit(x) if axes else SHORT


def _axes(node: ir.Node, shape: ir.Shape | None) -> list[int] | None:
    """The axes that the node sums over, in order, or None if they are not known."""
    attributes = node.attributes
    if attributes.get_string("reduction") == "none":
        return []
    if node.op_type == "BatchNormalization" and not attributes.get_int("training_mode"):
        return []
    if shape is None:
        return None
    rank = len(shape)
    if node.op_type in (*_LOSSES, "BatchNormalization"):
        return [0, *range(2, rank)]
    if node.op_type in _NORMS:
        first = 2 if node.op_type == "InstanceNormalization" else attributes.get_int("axis", -1)
        return list(range(first % rank, rank))
    axes: list[int] = []
    if len(node.inputs) > 1 and node.inputs[1] is not None:
        if (given := fixed_array(node.inputs[1])) is None:
            return None
        axes = sorted({axis % rank for axis in given.ravel().tolist()}) if rank else []
    return axes or ([] if attributes.get_int("noop_with_empty_axes") else list(range(rank)))


def _in_float64(node: ir.Node, model: ir.Model) -> Any:
    if node.op_type == "ReduceMean":  # That of nothing is 0, where PyTorch gives NaN.
        x, *axes = trace(list(node.inputs))
        total = op.ReduceSum(x.to(DOUBLE), *axes, **node.attributes)
        return (total / (op.Size(x).to(DOUBLE) / op.Size(total).to(DOUBLE))).to(x.dtype)
    # The statistics that LayerNormalization returns, of type U, cannot be float64.
    own = types_of(node, model)
    narrow = [name for name in own.keys() - {"U"} if own[name] in _NARROW]
    return retyped(node, model, dict.fromkeys(narrow, DOUBLE))


def _in_blocks(node: ir.Node, x: Traced, *others: Any, axes: list[int], how: Any) -> Any:
    if node.op_type in _LOSSES:
        return _loss(node, x, *others)
    if node.op_type == "CumSum":
        return running_sum(single(x), axes[0]).to(x.dtype)
    keepdims = node.attributes.get_int("keepdims", 1)
    return Reduction(node.op_type, axes, keepdims, *how).accurate(single(x)).to(x.dtype)


def _loss(node: ir.Node, x: Traced, target: Traced, weights: Traced | None = None) -> list[Traced]:
    """Spelled out, as quant_pre_process takes the result of such a node for a scalar."""
    logs = op.LogSoftmax(x, axis=1) if node.op_type == "SoftmaxCrossEntropyLoss" else x
    rest = [logs] * (len(node.outputs) - 1)
    ignored = node.attributes.get_int("ignore_index")
    is_counted = op.Equal(target, target) if ignored is None else ~op.Equal(target, ignored)
    classes, counted = target * is_counted.to(target.dtype), is_counted.to(x.dtype)
    picked = op.Squeeze(op.GatherElements(logs, op.Unsqueeze(classes, [1]), axis=1), [1])
    losses = op.Where(is_counted, -picked, 0)
    if weights is not None:
        counted = op.Gather(weights, classes) * counted
        losses = losses * counted

    def total(terms: Traced) -> Traced:
        flat = op.Reshape(terms.to(FLOAT), [-1])
        flat.shape = ir.Shape([_terms(x.shape, [0, *range(2, len(dims(x)))])])
        return Reduction("ReduceSum", [0], 0).accurate(flat)

    if node.attributes.get_string("reduction", "mean") == "sum":
        return [total(losses).to(x.dtype), *rest]
    return [(total(losses) / total(counted)).to(x.dtype), *rest]
