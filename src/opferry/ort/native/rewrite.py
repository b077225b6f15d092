"""Move a model onto the native kernels."""

from collections.abc import Callable, Iterator, Mapping

import onnx
import onnx_ir as ir
import onnx_ir.passes.common as passes

from opferry.graph.editing import inputs_of, insert, is_standard, name_subgraphs_apart, subgraphs
from opferry.graph.loading import ModelLike, densified, load_model
from opferry.ort.native import edges, messages, scatter, variance
from opferry.ort.native.matching import DOMAIN, replace
from opferry.ort.native.plain_sums import plain_sums


def _log(node: ir.Node) -> bool:
    """A float32 ``Log`` becomes the native one. For float64, ORT's own is as fast."""
    (x,) = inputs_of(node, 1)
    if x.dtype != ir.DataType.FLOAT:
        return False
    replace(node, insert(node, "Log", x, domain=DOMAIN))
    return True


# The standard node at which each rule starts. LeakyRelu has none: ORT's own is at copy speed.
_RULES = {
    "Log": _log,
    "ScatterElements": scatter.rewrite_elements,
    "ScatterND": scatter.rewrite_rows,
}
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
    if _standard_opset(model) < _MIN_OPSET:
        return False
    _inline_functions(model)
    if not any(_has_rule(node) or node.domain == DOMAIN for node in model.graph.all_nodes()):
        return False
    _infer_shapes(model)

    with plain_sums(model):
        changed = _apply(_VARIANCE_RULES, model)
    changed |= _apply({"Slice": scatter.drop_room}, model)
    changed |= _apply({"If": scatter.rewrite_guarded}, model)  # Before the nodes in it change.
    changed |= _apply(_RULES, model)
    native = [node for node in model.graph.all_nodes() if node.domain == DOMAIN]
    if native:
        model.opset_imports.setdefault(DOMAIN, 1)
    scatters = [node for node in native if node.op_type in ("Scatter", "ScatterWithArg")]
    if scatters and _standard_opset(model) >= messages.MIN_OPSET:
        changed |= messages.fuse(scatters)
        changed |= _apply(edges.RULES, model)
    passes.NameFixPass()(model)
    name_subgraphs_apart(model)
    return changed


def _standard_opset(model: ir.Model) -> int:
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx", 0))


def _apply(rules: Mapping[str, Callable[[ir.Node], bool]], model: ir.Model) -> bool:
    changed = False
    # Backwards, so that a rule which spans several nodes meets the last of them first.
    for node in reversed(list(_computed_at_run_time(model))):
        if node.graph is not None and is_standard(node, *rules):
            changed |= rules[node.op_type](node)
    return changed


def _has_rule(node: ir.Node) -> bool:
    return is_standard(node, *_RULES, *_VARIANCE_RULES)


def _inline_functions(model: ir.Model) -> None:
    """Types are known only at a function's call. ONNX Runtime inlines them as well."""
    functions = model.functions.values()
    same_opsets = all(
        model.opset_imports.get(domain, version) == version
        for function in functions
        for domain, version in function.opset_imports.items()
    )
    if same_opsets and any(_has_rule(node) for each in functions for node in each.all_nodes()):
        passes.InlinePass()(model)


def _infer_shapes(model: ir.Model) -> None:
    """The rules need ranks and types, and ORT can infer nothing past a native node."""
    declared = [(value, value.shape) for value in model.graph.outputs]
    # ONNX's data propagation takes an empty slice of a shape for all of it, which ORT trusts.
    passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    for value, shape in declared:
        value.shape = shape


def _computed_at_run_time(model: ir.Model) -> Iterator[ir.Node]:
    """Leave out what depends only on constants: ORT folds standard nodes, but not native ones."""
    varying = {value for graph in model.graphs() for value in graph.inputs}
    for node in model.graph.all_nodes():
        is_source = not node.inputs and node.op_type != "Constant"
        if subgraphs(node) or is_source or not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
            yield node
