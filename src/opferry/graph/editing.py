"""Look at a graph, and replace a node with several."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from opferry.graph.builder import constant, emit, listed, recording, trace

_TYPICAL_LENGTH = 100
# A node's input, which its schema may let be absent.
Input = Any
#: Changes a model in place. Its docstring states its rule.
Pass = Callable[[ir.Model], object]


def node_pass(*op_types: str) -> Callable[[Callable[[ir.Node], object]], Pass]:
    """Make a pass that gives the function each standard node of these types, in subgraphs too."""

    def decorate(rewrite: Callable[[ir.Node], object]) -> Pass:
        @functools.wraps(rewrite)
        def run(model: ir.Model) -> None:
            for node in standard_nodes(model, *op_types):
                rewrite(node)

        return run

    return decorate


def name_subgraphs_apart(model: ir.Model) -> None:
    """ONNX lets a subgraph use the name of a later outer value; ORT, which reorders, does not."""
    values = [value for graph in model.graphs() for value in values_of(graph) if value.name]
    taken, seen = {value.name for value in values}, set()
    for value in values:
        if value.name in seen:
            give_free_name(value, taken)
        seen.add(value.name)


def is_standard(node: ir.Node, *op_types: str) -> bool:
    return node.domain == "" and node.op_type in op_types


def only_user(value: ir.Value, op_type: str) -> ir.Node | None:
    """The one node that reads a value, if it has this type and lies in the same graph."""
    users = value.consumers()
    if len(users) != 1 or value.is_graph_output() or users[0].graph is not value.graph:
        return None
    return users[0] if is_standard(users[0], op_type) else None


def inputs_of(node: ir.Node, count: int) -> list[Input]:
    """The first ``count`` inputs, with None for those left out."""
    return [*node.inputs, *[None] * count][:count]


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def rank(value: Input) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def standard_nodes(model: ir.Model, *op_types: str) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if is_standard(node, *op_types)]


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The standard node of one of these types that computes a value."""
    node = value.producer() if value is not None else None
    return node if node is not None and is_standard(node, *op_types) else None


def copied_from(value: ir.Value | None, *op_types: str) -> Any:
    """The value before any ``Identity`` nodes, and any of these types, by their first inputs."""
    while node := made_by(value, "Identity", *op_types):
        value = node.inputs[0]
    return value


def fixed_array(value: ir.Value | None) -> np.ndarray | None:
    """The content of a constant. An initializer that is also an input is none: it may be fed."""
    node = made_by(value, "Constant")
    if value is None or value.is_graph_input() or (node and "sparse_value" in node.attributes):
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def nodes_within(node: ir.Node) -> list[ir.Node]:
    """Those of its subgraphs, at any depth."""
    return [inner for graph in subgraphs(node) for inner in graph.all_nodes()]


def every_node(model: ir.Model) -> list[ir.Node]:
    """Those of its subgraphs and local functions too."""
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    return [node for graph in graphs for node in graph.all_nodes()]


def values_of(graph: ir.Graph) -> list[ir.Value]:
    """Those that the graph itself defines, each once."""
    computed = (value for node in graph for value in node.outputs)
    return list(dict.fromkeys((*graph.inputs, *graph.initializers.values(), *computed)))


def give_free_name(value: ir.Value, taken: set[str | None]) -> None:
    """Rename the value to something that is not taken, and add that name."""
    value.name = next(n for i in itertools.count(1) if (n := f"{value.name}_{i}") not in taken)
    taken.add(value.name)


def uses_later_outputs(node: ir.Node) -> bool:
    """Whether anything reads another output of the node than its first."""
    return any(value.uses() or value.is_graph_output() for value in node.outputs[1:])


def typical_size(value: ir.Value) -> float:
    """A rough count of the value's elements, by which to compare costs."""
    sizes = [math.inf] if value.shape is None else value.shape
    return math.prod(n if isinstance(n, int | float) else _TYPICAL_LENGTH for n in sizes)


def replace(
    node: ir.Node, build: Callable[[], Any], only_if: Callable[[ir.Node], bool] | None = None
) -> list[ir.Node]:
    """Put the nodes that ``build`` records in the place of ``node``, and return them."""
    with recording() as nodes:
        results = listed(build())
    name_after(node, nodes)
    if only_if and not all(map(only_if, nodes)):
        detach(nodes)
        return []
    substitute(node, nodes, results)
    for new in nodes:
        source = new.inputs[0] if new.op_type == "Identity" else None
        if source is not None and new.graph is not None and new.outputs[0] not in results:
            new.outputs[0].replace_all_uses_with(source)
            new.graph.remove(new, safe=True)
    return [new for new in nodes if new.graph is not None]


def name_after(node: ir.Node, nodes: Iterable[ir.Node], place: int = 0) -> None:
    """Give new nodes the metadata of the node, and their results names like one of its own."""
    for index, new in enumerate(nodes):
        new.metadata_props.update(node.metadata_props)
        for position, value in enumerate(new.outputs):
            value.name = f"{node.outputs[place].name}_{index}_{position}"


def substitute(node: ir.Node, nodes: Sequence[ir.Node], results: Sequence[ir.Value]) -> None:
    """Put the nodes in its place. The results take over the names and users of its outputs."""
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], nodes, node.outputs, results)


def detach(nodes: Iterable[ir.Node]) -> None:
    """Let nodes that are dropped, and those of their subgraphs, use no value any more."""
    for each in [inner for node in nodes for inner in (node, *nodes_within(node))]:
        each.resize_inputs(0)


def respell(node: ir.Node, spell: Callable[..., Any], **settings: object) -> list[ir.Node]:
    """Replace a node with what ``spell(node, *inputs, **settings)`` records."""
    return replace(node, lambda: spell(node, *trace(node.inputs), **settings))


def insert(
    before: ir.Node, op_type: str, *inputs: Any, domain: str = "", **attributes: Any
) -> ir.Value:
    """Add a node and return its output. An input that is not a value becomes a constant."""
    with recording() as nodes:
        values = [x if x is None or isinstance(x, ir.Value) else constant(x) for x in inputs]
        (result,) = emit(op_type, values, attributes, [None], domain)
    for node in nodes:
        node.outputs[0].name = f"{before.outputs[0].name}_{node.op_type}"
        node.name = f"node_{node.outputs[0].name}"
    before.prepend(nodes)
    return result
