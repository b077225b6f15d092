"""Bring a translated model to its opset, optimise it, and run our own passes."""

import importlib
import pkgutil
from unittest import mock

import onnx_ir as ir
import onnx_ir.passes.common as passes
from onnxscript import optimizer, rewriter, version_converter
from onnxscript.rewriter import onnx_fusions
from onnxscript.rewriter.rules.common import _no_op, _redundant_scatter_nd

from opferry.exporter import rewrites
from opferry.exporter.request import Request

# These rules change results. The first kind drops x + 1e-9 and x * 1.000001, as it compares
# constants with a tolerance; the second drops a ScatterND without a look at its reduction.
_UNSOUND = {*_no_op.rules, *_redundant_scatter_nd.rules} - {
    _no_op.dropout_zero_rule,
    _no_op.dropout_inference_rule,
}


def rewrite(model: ir.Model, request: Request) -> None:
    passes.InlinePass()(model)
    passes.NameFixPass()(model)
    model.opset_imports.setdefault("", 18)
    version_converter.convert_version(model, max(request.opset, 18), fallback=True)
    if request.options["optimize"]:
        sound = tuple(rule for rule in rewriter._DEFAULT_REWRITE_RULES if rule not in _UNSOUND)
        with mock.patch.object(rewriter, "_DEFAULT_REWRITE_RULES", sound):
            optimizer.optimize_ir(model)
        onnx_fusions.fuse(model)
    else:
        passes.ShapeInferencePass(strict_mode=False)(model)
    if request.native:
        from opferry.ort.native import rewrite_to_native

        rewrite_to_native(model)
    # Each module there has a function rewrite(model), and an ORDER: lower runs earlier.
    names = [
        f"{rewrites.__name__}.{module.name}" for module in pkgutil.iter_modules(rewrites.__path__)
    ]
    for module in sorted(map(importlib.import_module, names), key=lambda module: module.ORDER):
        module.rewrite(model)
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)
    _name_subgraphs_apart(model)
    if request.opset < 18:
        version_converter.convert_version(model, request.opset, fallback=True)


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
