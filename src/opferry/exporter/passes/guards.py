"""Which guards stay an ``If``."""

import onnx_ir as ir

from opferry.exporter.passes.long_sums import add_in_blocks, is_long_sum, may_need_branch
from opferry.graph import editing
from opferry.graph.builder import GUARD_KEY
from opferry.graph.editing import fixed_array, node_pass, nodes_within, subgraphs, typical_size

# ONNX Runtime's converter to float16 breaks a subgraph in which one of these works on floats.
_KEPT_IN_FLOAT32 = ("CumSum", "TopK", "Min", "Max", "Range")
_SLOW = ("ArgMax", "ArgMin", "TopK")


def place_guards(model: ir.Model) -> None:
    """Add long sums in blocks, and give an ``If`` only to the guard that saves most by having one.

    tract cannot load a graph with two ``If`` nodes. Every other guard of that graph therefore takes
    its careful way always. Where tract could not load the model anyway, all guards branch.
    """
    _place(model.graph, model, is_unlimited=_is_beyond_tract(model))


def _place(graph: ir.Graph, model: ir.Model, is_unlimited: bool) -> None:
    branching = [n for n in graph if may_need_branch(n) or (_is_guard(n) and _converts(n))]
    if not is_unlimited:
        room = 0 if any(n.op_type == "If" and not _is_guard(n) for n in graph) else 1
        branching = sorted(branching, key=_saving, reverse=True)[:room]
    for node in [node for node in graph if _is_guard(node) and node not in branching]:
        _inline(node, "then_branch")
    for node in list(graph):
        for inner in subgraphs(node):
            _place(inner, model, is_unlimited)
        if is_long_sum(node):
            add_in_blocks(node, model, branches=node in branching)


@node_pass("If")
def drop_guards(node: ir.Node) -> None:
    """For ``exact=False``: of each guard, keep the plain way alone."""
    if _is_guard(node):
        _inline(node, "else_branch")


def _is_guard(node: ir.Node) -> bool:
    return node.op_type == "If" and GUARD_KEY in node.metadata_props


def _converts(guard: ir.Node) -> bool:
    first_inputs = (n.inputs[0] for n in nodes_within(guard) if n.op_type in _KEPT_IN_FLOAT32)
    return all(x is None or x.dtype != ir.DataType.FLOAT for x in first_inputs)


def _is_beyond_tract(model: ir.Model) -> bool:
    for graph in model.graphs():
        if sum(node.op_type == "If" and not _is_guard(node) for node in graph) > 1:
            return True
    return any(
        node.domain
        or node.op_type == "Loop"
        or (node.op_type == "Resize" and any(fixed_array(x) is None for x in node.inputs[3:]))
        or (
            node.op_type == "ScatterElements"
            and node.attributes.get_string("reduction") in ("max", "min")
        )
        for node in model.graph.all_nodes()
    )


def _saving(node: ir.Node) -> float:
    """A rough measure of the work that the careful way adds."""
    nodes = [node, *nodes_within(node)]
    sizes = (typical_size(x) for each in nodes for x in each.inputs if x is not None and x.shape)
    return max(sizes, default=0) * (5 if any(each.op_type in _SLOW for each in nodes) else 1)


def _inline(guard: ir.Node, side: str) -> None:
    kept, graph = guard.attributes[side].as_graph(), guard.graph
    nodes, results = list(kept), list(kept.outputs)
    assert graph is not None
    editing.detach(node for each in subgraphs(guard) if each is not kept for node in each)
    kept.outputs.clear()
    kept.remove(nodes)
    described = {key: text for key, text in guard.metadata_props.items() if key != GUARD_KEY}
    for node in nodes:
        node.metadata_props.update(described)
        for value in node.outputs:  # Other branches may have used the same names.
            value.name = f"{guard.outputs[0].name}_{value.name}"
    for name, value in list(kept.initializers.items()):
        del kept.initializers[name]
        value.name = f"{guard.outputs[0].name}_{value.name}"
        graph.register_initializer(value)
    editing.substitute(guard, nodes, results)
