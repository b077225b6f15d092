"""Move a model onto the native kernels."""

from collections.abc import Callable, Iterator, Mapping

import onnx
import onnx_ir as ir
import onnx_ir.passes.common as passes

from opferry.graph.editing import (
    every_node,
    inputs_of,
    is_standard,
    name_subgraphs_apart,
    subgraphs,
)
from opferry.graph.loading import ModelLike, densified, load_model
from opferry.ort.native import edges, messages, scatter, variance
from opferry.ort.native.matching import DOMAIN, make_native
from opferry.ort.native.plain_sums import plain_sums
from opferry.ort.types import infer_shapes, inline_functions


def _log(node: ir.Node) -> None:
    """A float32 ``Log`` becomes the native one. For float64, ORT's own is as fast."""
    (x,) = inputs_of(node, 1)
    if x.dtype == ir.DataType.FLOAT:
        make_native(node, "Log", x)


# The standard node at which each rule starts. LeakyRelu has none: ORT's own is at copy speed.
_RULES = {"Log": _log, "ScatterElements": scatter.rewrite_elements, "ScatterND": scatter.rewrite_nd}
_VARIANCE_RULES = {
    "Abs": variance.rewrite_corrected,
    "ReduceMean": variance.rewrite,
    "ReduceSum": variance.rewrite,
}
_MIN_OPSET = 7  # Before it, nodes broadcast by rules of their own.


def use_native_kernels(model: ModelLike) -> onnx.ModelProto:
    """Return a copy of a model that runs its scatters, variances and logarithms natively.

    A part of the graph changes only where the native operator computes the same and is faster;
    :doc:`/format` lists the rules. Inputs and outputs keep their names, types and shapes. Run the
    result with :class:`InferenceSession` or :class:`Evaluator`, or in any ONNX Runtime session
    that has loaded :func:`library_path`.

    :param model: A path, bytes, a ``ModelProto`` or an ``ONNXProgram``. It is left as it is.
    :return: A ``ModelProto`` that holds its weights, external ones too.
    :raises TypeError: If ``model`` is none of the accepted types.
    :raises ValueError: If the model is truncated or is not ONNX.
    :raises OSError: If the file cannot be read.
    """
    original = load_model(model)
    rewritten = ir.from_proto(densified(original))
    return ir.to_proto(rewritten) if rewrite_to_native(rewritten) else original


def rewrite_to_native(model: ir.Model) -> bool:
    """As :func:`use_native_kernels`, in place. Returns whether anything has changed."""
    opset = model.opset_imports.get("", model.opset_imports.get("ai.onnx", 0))
    if opset < _MIN_OPSET or not (any(map(_has_rule, every_node(model))) or _native_nodes(model)):
        return False
    # Types are known only at a function's call. ONNX Runtime inlines them as well.
    if any(_has_rule(node) for each in model.functions.values() for node in each.all_nodes()):
        inline_functions(model, keep=lambda function: False)
    # The rules need ranks and types, and ORT can infer nothing past a native node.
    declared = [(value, value.shape) for value in model.graph.outputs]
    infer_shapes(model)
    for value, shape in declared:
        value.shape = shape
    before = _native_nodes(model)
    with plain_sums(model):
        _apply(_VARIANCE_RULES, model)
    # An If comes before the nodes in it change.
    for rules in ({"Slice": scatter.drop_room}, {"If": scatter.rewrite_guarded}, _RULES):
        _apply(rules, model)
    if native := _native_nodes(model):
        model.opset_imports.setdefault(DOMAIN, 1)
    scatters = [node for node in native if node.op_type in ("Scatter", "ScatterWithArg")]
    if scatters and opset >= messages.MIN_OPSET:
        messages.fuse(scatters)
        _apply(edges.RULES, model)
    passes.NameFixPass()(model)
    name_subgraphs_apart(model)
    return _native_nodes(model) != before


def _native_nodes(model: ir.Model) -> dict[ir.Node, object]:
    return {node: node.inputs for node in model.graph.all_nodes() if node.domain == DOMAIN}


def _apply(rules: Mapping[str, Callable[[ir.Node], None]], model: ir.Model) -> None:
    # Backwards, so that a rule which spans several nodes meets the last of them first.
    for node in reversed(list(_computed_at_run_time(model))):
        if node.graph is not None and is_standard(node, *rules):
            rules[node.op_type](node)


def _computed_at_run_time(model: ir.Model) -> Iterator[ir.Node]:
    """Leave out what depends only on constants: ORT folds standard nodes, but not native ones."""
    varying = {value for graph in model.graphs() for value in graph.inputs}
    for node in model.graph.all_nodes():
        is_source = not node.inputs and node.op_type != "Constant"
        if subgraphs(node) or is_source or not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
            yield node


def _has_rule(node: ir.Node) -> bool:
    return is_standard(node, *_RULES, *_VARIANCE_RULES)
