"""Find nodes in every subgraph, and replace one with several."""

from collections.abc import Callable

import onnx_ir as ir

from opferry.exporter.lowerings._nodes import recording


def standard_nodes(model: ir.Model, op_type: str) -> list[ir.Node]:
    return [n for n in model.graph.all_nodes() if n.op_type == op_type and n.domain == ""]


def replace_node(node: ir.Node, build: Callable[[ir.Node], ir.Value]) -> None:
    """Put the nodes that ``build(node)`` records in the place of a node with one output."""
    with recording() as nodes:
        result = build(node)
    graph = node.graph
    assert graph is not None
    for new in nodes:
        new.metadata_props.update(node.metadata_props)
    ir.convenience.replace_nodes_and_values(graph, node, [node], nodes, node.outputs, [result])
    for new in nodes:
        if new.op_type == "Identity" and new.outputs[0] is not result:
            assert new.inputs[0] is not None
            new.outputs[0].replace_all_uses_with(new.inputs[0])
            graph.remove(new, safe=True)
