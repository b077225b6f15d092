"""Replace a node with several, and the base classes of passes that do so."""

import abc
from collections.abc import Callable, Collection
from typing import Any

import onnx_ir as ir

from opferry.graph.builder import recording


class ModelPass(ir.passes.InPlacePass):
    """A pass whose class docstring states its rule, and whose ``rewrite`` applies it."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        self.rewrite(model)
        return ir.passes.PassResult(model, modified=True)

    @abc.abstractmethod
    def rewrite(self, model: ir.Model) -> None: ...


class NodePass(ModelPass):
    """A pass that looks at each standard node of some types, in every subgraph."""

    op_types: Collection[str]

    def rewrite(self, model: ir.Model) -> None:
        for node in standard_nodes(model, *self.op_types):
            self.rewrite_node(node, model)

    @abc.abstractmethod
    def rewrite_node(self, node: ir.Node, model: ir.Model) -> None: ...


def standard_nodes(model: ir.Model, *op_types: str) -> list[ir.Node]:
    return [n for n in model.graph.all_nodes() if n.op_type in op_types and n.domain == ""]


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def replace(
    node: ir.Node,
    build: Callable[[], Any],
    only_if: Callable[[list[ir.Node]], bool] = lambda nodes: True,
) -> list[ir.Node]:
    """Put the nodes that ``build`` records in the place of ``node``, and return them."""
    with recording() as nodes:
        results = build()
    for index, new in enumerate(nodes):
        new.metadata_props.update(node.metadata_props)
        for position, value in enumerate(new.outputs):
            value.name = f"{node.outputs[0].name}_{index}_{position}"
    if not only_if(nodes):
        for new in nodes:
            new.resize_inputs(0)
        return []
    graph = node.graph
    assert graph is not None
    results = [results] if isinstance(results, ir.Value) else results
    ir.convenience.replace_nodes_and_values(graph, node, [node], nodes, node.outputs, results)
    for new in nodes:
        source = new.inputs[0] if new.op_type == "Identity" else None
        if source is not None and new.outputs[0] not in results:
            new.outputs[0].replace_all_uses_with(source)
            graph.remove(new, safe=True)
    return [new for new in nodes if new.graph is not None]
