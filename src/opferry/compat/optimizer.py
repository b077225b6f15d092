"""onnxscript's optimiser and opset converter."""

import onnx_ir as ir
from onnxscript import optimizer, rewriter, version_converter
from onnxscript.rewriter import onnx_fusions
from onnxscript.rewriter.pattern import RewriteRule
from onnxscript.rewriter.rules.common import (
    _basic_rules,
    _fuse_relus_clips,
    _min_max_to_clip,
    _no_op,
    _redundant_scatter_nd,
)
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


# The first kind is exact for integers, and x & True for flags.
_EXACT = [
    rule
    for pattern in (_no_op.add_0, _no_op.mul_by_1, lambda op, x: op.And(x, True))
    for rule in RewriteRule(pattern, _no_op.identity, _is_whole).commute()
]


def optimize_soundly(model: ir.Model) -> None:
    """The stock exporter's optimiser, without the rules that change results."""
    sound = tuple(rule for rule in rewriter._DEFAULT_REWRITE_RULES if rule not in _UNSOUND)
    # It warns about each node that it does not fold, and each constant that an If returns.
    with patched(rewriter, "_DEFAULT_REWRITE_RULES", (*_EXACT, *sound)), without_logs():
        optimizer.optimize_ir(model)
    onnx_fusions.fuse(model)


def convert_version(model: ir.Model, opset: int) -> None:
    """The opsets beyond the converter's last only add types, and attributes with a default."""
    version_converter.convert_version(model, min(opset, SUPPORTED_MAX_ONNX_OPSET))
    model.opset_imports[""] = opset
