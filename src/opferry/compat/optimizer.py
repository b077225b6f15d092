"""onnxscript's optimiser and opset converter."""

from typing import Any

import onnx_ir as ir
from onnxscript import optimizer, rewriter, version_converter
from onnxscript.rewriter.pattern import Constant, RewriteRule, RewriteRuleSet
from onnxscript.rewriter.rules.common import (
    _basic_rules,
    _fuse_relus_clips,
    _min_max_to_clip,
    _no_op,
    _redundant_scatter_nd,
)
from onnxscript.rewriter.rules.fusion._rms_normalization import RmsNormFusion
from onnxscript.rewriter.rules.fusion._rotary_embedding import RotaryEmbedding23Fusion
from onnxscript.version_converter._version_converter import SUPPORTED_MAX_ONNX_OPSET

from opferry.compat.logs import without_logs
from opferry.compat.patching import patched

# These rules change results. The first kind drops x + 1e-9 and x * 1.000001, as it compares
# constants with a tolerance; the second drops a ScatterND without a look at its reduction.
_UNSOUND = {*_no_op.rules, *_redundant_scatter_nd.rules} - {
    _no_op.dropout_zero_rule,
    _no_op.dropout_inference_rule,
}
# These name their bounds after the input, so that a second clamp of it breaks the graph.
_UNSOUND |= {*_min_max_to_clip.rules, *_fuse_relus_clips.rules}
# This one saves next to nothing, and walks the whole graph once for each node.
_UNSOUND |= {_basic_rules.slice_split_rule}


def _is_whole(context: object, x: ir.Value, **_: object) -> bool:
    return x.dtype is not None and not x.dtype.is_floating_point()


# Adding zero is exact for integers, x & True for flags, and a factor of exactly one for all.
_ONE = Constant(1, rel_tol=0, abs_tol=0)
_EXACT = [
    *RewriteRule(_no_op.add_0, _no_op.identity, _is_whole).commute(),
    *RewriteRule(lambda op, x: op.And(x, True), _no_op.identity).commute(),
    *RewriteRule(lambda op, x: op.Mul(x, _ONE), _no_op.identity).commute(),
    RewriteRule(lambda op, x: op.Div(x, _ONE), _no_op.identity),
]


class _RmsNorm(RmsNormFusion):
    """Not where the node would lose float64's digits, or the weights would add axes."""

    def check(self, op: Any, **found: Any) -> Any:  # type: ignore[override]
        scale, cast = found["scale"], found["compute_dtype"]
        is_narrow = ir.DataType.DOUBLE not in (found["x"].dtype, scale.dtype, cast and cast.value)
        return is_narrow and len(scale.shape or ()) == 1 and super().check(op, **found)


class _Rotary(RotaryEmbedding23Fusion):
    """The node does not broadcast its angles, which a whole batch often shares."""

    def check(self, op: Any, **found: Any) -> Any:  # type: ignore[override]
        fits = found["x"].dtype != ir.DataType.DOUBLE and len(found["freqs"].shape or ()) == 3
        return fits and super().check(op, **found)

    def rewrite(self, op: Any, x: ir.Value, freqs: ir.Value, **_: object) -> Any:
        batch, tokens = op.Shape(x, end=1), op.Shape(x, start=2, end=3)
        shape = op.Concat(batch, tokens, op.Constant(value_ints=[1]), axis=0)
        return super().rewrite(op, x, op.Expand(freqs, shape))


# What the stock exporter fuses into nodes of opset 23.
_FUSIONS = [*(_RmsNorm.rule("rms", mul_order=order) for order in (True, False)), _Rotary.rule()]


def optimize_soundly(model: ir.Model) -> None:
    """The stock exporter's optimiser, without the rules that change results."""
    sound = tuple(rule for rule in rewriter._DEFAULT_REWRITE_RULES if rule not in _UNSOUND)
    # Its rules take the default of an input for a constant, so they must not see it.
    defaults = {value: value.const_value for value in model.graph.inputs if value.is_initializer()}
    for value in defaults:
        model.graph.initializers.pop(value.name or "").const_value = None
    # It warns about each node that it does not fold, and each constant that an If returns.
    with patched(rewriter, "_DEFAULT_REWRITE_RULES", (*_EXACT, *sound)), without_logs():
        optimizer.optimize_ir(model)
    if model.opset_imports[""] == 23:
        RewriteRuleSet(_FUSIONS).apply_to_model(model)
    for value, tensor in defaults.items():
        value.const_value = tensor
        model.graph.register_initializer(value)


def convert_version(model: ir.Model, opset: int) -> None:
    """The opsets beyond the converter's last only add types, and attributes with a default."""
    version_converter.convert_version(model, min(opset, SUPPORTED_MAX_ONNX_OPSET))
    model.opset_imports[""] = opset
