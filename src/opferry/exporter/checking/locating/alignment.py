"""Pair the nodes of a captured graph with the ONNX values that should equal them.

``torch.onnx`` names each value after its node in the decomposed graph, and each decomposed node
remembers the captured call that it came from.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import torch
from torch.fx import Graph, Node

from opferry.compat.translation import onnx_dtype
from opferry.exporter.diagnostics.origin import source_of_trace


def _call_of(node: Node) -> tuple[str, str]:
    """The name and the operator of the captured call."""
    name, target, sources = node.name, str(node.target), node.meta.get("from_node")
    while sources:
        name, target, sources = sources[0].name, sources[0].target, sources[0].from_node
    return name, target


def _results_by_call(graph: torch.fx.Graph) -> dict[Any, list[list[Node]]]:
    """For each line and operator, its calls in order; for each call, the tensors it hands on."""
    position = {node: place for place, node in enumerate(graph.nodes)}
    calls = {node: _call_of(node) for node in graph.nodes}
    first_node: dict[tuple[str, str], int] = {}
    for node, call in calls.items():
        first_node.setdefault(call, position[node])
    results: dict[Any, dict[str, list[Any]]] = defaultdict(dict)
    for node, call in calls.items():
        value = node.meta.get("val")
        users = [user for user in node.users if calls[user] != call and not _reads_size(user)]
        if node.op == "call_function" and isinstance(value, torch.Tensor) and users:
            # Results of one type and rank are told apart by the order of their use.
            use = min(
                (first_node[calls[user]], position[user], user.all_input_nodes.index(node))
                for user in users
            )
            key = (source_of_trace(node.meta.get("stack_trace")), call[1], value.dtype, value.dim())
            results[key].setdefault(call[0], []).append((use, node))
    return {
        key: [[node for _, node in sorted(handed_on)] for handed_on in by_call.values()]
        for key, by_call in results.items()
    }


def _reads_size(node: Node) -> bool:
    return str(node.target).startswith(("aten.sym_", "aten._assert"))


def _pairs(captured: torch.fx.Graph, decomposed: torch.fx.Graph) -> Iterator[tuple[Node, Node]]:
    theirs = _results_by_call(decomposed)
    for key, calls in _results_by_call(captured).items():
        if list(map(len, calls)) == list(map(len, theirs.get(key, ()))):
            for ours, others in zip(calls, theirs[key], strict=True):
                yield from zip(ours, others, strict=True)


def align(captured: Graph, decomposed: Graph, model: ir.Model) -> dict[Node, ir.Value]:
    """Nodes whose value the optimiser fused or folded away are left out."""
    values = {value.name: value for node in model.graph for value in node.outputs}
    aligned = {}
    for node, counterpart in _pairs(captured, decomposed):
        dtype, value = node.meta["val"].dtype, values.get(counterpart.name)
        dtype = dtype.to_real() if dtype.is_complex else dtype
        if value is not None and value.dtype == onnx_dtype(dtype):
            aligned[node] = value
    return aligned
