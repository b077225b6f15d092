"""The nodes that a ``symbolic`` function of the TorchScript exporter builds with ``g.op``."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx import version_converter
from torch import SymInt

from opferry.compat.operators import OpOverload, pytree, qualified_name
from opferry.compat.torchscript import Built, registered_symbolic, run_symbolic
from opferry.exporter.program.onnx_program import FOREIGN_KEY
from opferry.exporter.registry import Unsupported, with_defaults
from opferry.graph.builder import OPSET, Traced, emit

_KNOWN_DOMAINS = ("ai.onnx", "com.microsoft", "opferry")


def build(symbolic: Callable[..., Any], args: Sequence[Any], all_values: bool = False) -> Built:
    """Many were written for one older opset, in which ``axes`` was an attribute, for example."""
    built = run_symbolic(symbolic, args, OPSET, all_values)
    nodes = built.model.graph.node
    fitting = (v for v in range(OPSET, 8, -1) if all(_is_valid(node, v) for node in nodes))
    if (version := next(fitting, OPSET)) == OPSET:
        return built
    built = run_symbolic(symbolic, args, version, all_values)
    return built._replace(model=version_converter.convert_version(built.model, OPSET))


def _is_valid(node: onnx.NodeProto, opset: int) -> bool:
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
    has_graphs = any(each.type == each.GRAPH for each in node.attribute)
    with contextlib.suppress(onnx.checker.ValidationError):
        if not node.domain and not has_graphs:
            onnx.checker.check_node(node, context)
        return True
    return False


def splice(model: onnx.ModelProto, inputs: Sequence[ir.Value]) -> list[Traced]:
    """Record the model's nodes, reading from ``inputs``."""
    graph = ir.serde.deserialize_graph(model.graph)
    for node in ir.traversal.RecursiveGraphIterator(graph):
        for value in node.outputs:
            value.name = None  # A second call would repeat the names in a subgraph.

    results: list[Any] = list(graph.outputs)
    graph.outputs.clear()
    made: dict[ir.Value, Any] = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph:
        dtypes = [value.dtype for value in node.outputs]
        outputs = emit(node.op_type, node.inputs, dict(node.attributes), dtypes, node.domain)
        if node.domain and not node.domain.startswith(_KNOWN_DOMAINS):
            outputs[0].producer().metadata_props[FOREIGN_KEY] = "1"  # type: ignore[union-attr]
        made |= zip(node.outputs, outputs, strict=True)
    for old, new in made.items():
        old.replace_all_uses_with(new)
    for node in graph:
        node.resize_inputs(0)
    return [made[result] for result in results]


def registered(operator: OpOverload) -> Callable[..., Any] | None:
    """One for an ATen operator was a way around a gap in the old exporter, and is ignored."""
    return None if operator.namespace == "aten" else registered_symbolic(qualified_name(operator))


def as_rule(symbolic: Callable[..., Any], node: Any) -> Callable[..., Any]:
    def translate(*args: object, **kwargs: object) -> Any:
        positional, named = with_defaults(node.target, node.args, node.kwargs)
        examples = torch.fx.map_arg([*positional, *named.values()], lambda each: each.meta["val"])
        try:
            built = build(symbolic, sizes_as_tensors(examples), all_values=True)
        except Exception as error:
            raise Unsupported(f"its registered symbolic function fails: {error}") from error
        leaves = pytree.tree_leaves((args, kwargs))
        results = splice(built.model, [leaf for leaf in leaves if isinstance(leaf, ir.Value)])
        return results[0] if built.is_single else results

    return translate


def sizes_as_tensors(args: Sequence[Any]) -> Any:
    """A dynamic size is a value of the graph."""
    return pytree.tree_map_only(SymInt, lambda _: torch.empty((), dtype=torch.int64), list(args))
