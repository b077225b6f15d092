"""Bring a translated model to its opset, optimise it, and run our own passes."""

import importlib
import pkgutil
from unittest import mock

import onnx_ir as ir
import onnx_ir.passes.common as passes
from onnxscript import optimizer, rewriter, version_converter
from onnxscript.rewriter import onnx_fusions
from onnxscript.rewriter.rules.common import (
    _basic_rules,
    _fuse_relus_clips,
    _min_max_to_clip,
    _no_op,
    _redundant_scatter_nd,
)

from opferry.exporter import rewrites
from opferry.exporter.request import Request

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


def rewrite(model: ir.Model, request: Request) -> None:
    passes.InlinePass()(model)
    passes.NameFixPass()(model)
    model.opset_imports.setdefault("", 18)
    _convert_opset(model, max(request.opset, 18))
    if request.options["optimize"]:
        sound = tuple(rule for rule in rewriter._DEFAULT_REWRITE_RULES if rule not in _UNSOUND)
        with mock.patch.object(rewriter, "_DEFAULT_REWRITE_RULES", sound):
            optimizer.optimize_ir(model)
        onnx_fusions.fuse(model)
    else:
        passes.ShapeInferencePass(strict_mode=False, data_prop=False)(model)
    # Each module there has a function rewrite(model), and an ORDER: lower runs earlier.
    names = [
        f"{rewrites.__name__}.{module.name}" for module in pkgutil.iter_modules(rewrites.__path__)
    ]
    for module in sorted(map(importlib.import_module, names), key=lambda module: module.ORDER):
        module.rewrite(model)
    passes.RemoveUnusedNodesPass()(model)
    if request.native:
        from opferry.ort.native import rewrite_to_native

        # Last, since it keeps what a graph computes in ORT, with any fault not yet mended.
        passes.NameFixPass()(model)
        rewrite_to_native(model)
    passes.NameFixPass()(model)
    _name_subgraphs_apart(model)
    if request.opset < 18:
        _convert_opset(model, request.opset)


class OpsetError(Exception):
    """The model cannot be brought to the opset that was asked for."""


def _convert_opset(model: ir.Model, opset: int) -> None:
    # The converter logs a failure with its traceback, and leaves the model as it was.
    with mock.patch.object(version_converter, "logger") as log:
        version_converter.convert_version(model, opset, fallback=True)
    if model.opset_imports[""] != opset:
        errors = [call.kwargs.get("exc_info") for call in log.warning.call_args_list]
        reason = str(next(filter(None, errors), "")).rpartition("failed: ")[2]
        raise OpsetError(f"The model cannot be converted to opset {opset}. {reason}".strip())


def _name_subgraphs_apart(model: ir.Model) -> None:
    """ONNX lets a subgraph use the name of a later outer value; ORT, which reorders, does not."""
    taken: set[str | None] = set()
    for graph in model.graphs():
        values = [*graph.inputs, *graph.initializers.values()]
        values += [value for node in graph for value in node.outputs]
        own = {value.name for value in values}
        for value in dict.fromkeys(values):
            if value.name and value.name in taken:
                name = f"{value.name}_{len(taken)}"
                while name in taken or name in own:
                    name += "_"
                value.name = name
                own.add(name)
        taken |= own
