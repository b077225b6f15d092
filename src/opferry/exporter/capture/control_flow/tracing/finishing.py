"""Once the model has returned: check what regions cannot hold, and mark them in the graph."""

import itertools
from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node

from opferry.compat.operators import OpOverload
from opferry.compat.shapes import SYMBOLIC
from opferry.exporter.capture.control_flow.plan import Refusal, Restart
from opferry.exporter.capture.control_flow.tracing.aliasing import is_same_view, owner_of, writes
from opferry.exporter.capture.control_flow.tracing.dependence import Dependence
from opferry.exporter.capture.control_flow.tracing.derivatives import DERIVATIVE_OF
from opferry.exporter.capture.control_flow.tracing.recording import Recording
from opferry.exporter.diagnostics import advice, origin
from opferry.exporter.diagnostics.origin import Site
from opferry.exporter.program import markers
from opferry.exporter.program.structure import is_size

#: In the meta of a node that saves or restores a tensor which a region writes to.
RESTORING = "opferry.restoring"
_MODULES = "nn_module_stack"  # torch.export wants it on every node.
_aten = torch.ops.aten
# What merging makes, for variables that nothing may read again.
_SPARE = (markers.join, _aten.clone.default, _aten.zeros.default, _aten.scalar_tensor.default)


def finish(recording: Recording) -> None:
    """Call this once the graph has its output."""
    graph = recording.tracer.graph
    token = recording.node_of(recording.token()) if recording.hidden else None
    if changed := {recording.folded[node] for node in recording.written & recording.folded.keys()}:
        recording.plan.changing |= changed
        raise Restart
    if token is not None and token.target is not _aten.zeros.default:
        with graph.inserting_before(graph.output_node()):
            graph.call_function(markers.keep, (token,)).meta["val"] = token.meta["val"]
    _refuse_forbidden(recording, graph, token)
    if has_blocks := len(recording.assumptions.regions) > 1:
        _skip_idle_calls(recording, graph)
        _erase_unused(recording, graph)
        _refuse_leaks(recording, graph)
    _refuse_shared_memory(recording, graph)
    for node in reversed(graph.nodes):  # Tracing records each question about a size.
        is_number = isinstance(node.meta.get("val"), SYMBOLIC) and node.op == "call_function"
        is_pure = node.target is _aten.sym_size.int or not isinstance(node.target, OpOverload)
        if is_number and is_pure and not node.users:
            graph.erase_node(node)
    if has_blocks:
        _mark(recording, graph)
    calls = [node for node in graph.nodes if node.op == "call_function"]
    modules: Any = next((node.meta[_MODULES] for node in calls if _MODULES in node.meta), {})
    for node in calls:
        node.meta.setdefault(_MODULES, dict(itertools.islice(modules.items(), 1)))


def _refuse_forbidden(recording: Recording, graph: Graph, token: Node | None) -> None:
    if recording.forbidden:
        dependence = Dependence(recording, {node: {node} for node in recording.forbidden})
        results = filter(None, (*graph.output_node().all_input_nodes, token))
        if reached := set().union(*map(dependence.labels_of, results)):
            raise next(refusal for node, refusal in recording.forbidden.items() if node in reached)


def _skip_idle_calls(recording: Recording, graph: Graph) -> None:
    """``x.float()`` may return ``x`` itself, for which tracing uses that call from then on."""
    for node in reversed(graph.nodes):
        source = next(iter(node.all_input_nodes), None)
        region = recording.region_of[node]
        if source and region is not recording.root and not writes(node):
            outside = [x for x in node.users if not recording.region_of[x].is_within(region)]
            if outside and is_same_view(node.meta.get("val"), source.meta.get("val")):
                for user in outside:
                    user.replace_input_with(node, source)


def _erase_unused(recording: Recording, graph: Graph) -> None:
    for node in reversed(graph.nodes):
        region = recording.region_of[node]
        discarded = [each for each in region.outwards() if each.is_discarded]
        if discarded and writes(node):
            node.replace_all_uses_with(writes(node)[0])
        if not node.users and (discarded or node.target in _SPARE or node.op == "get_attr"):
            graph.erase_node(node)
        elif discarded:  # A size that was first needed there.
            recording.region_of[node] = discarded[-1].parent or recording.root


def _refuse_leaks(recording: Recording, graph: Graph) -> None:
    """A tensor may leave a region through Python state that we did not see, such as a cache."""
    variable = set(graph.find_nodes(op="placeholder")[len(recording.weights) :])
    for node in graph.nodes:
        region = recording.region_of[node]
        for source in variable.intersection(node.all_input_nodes):
            variable.add(node)
            while writes(source):  # Such a node stands for the tensor that it wrote to.
                source = writes(source)[0]
            is_exit = node.target in (markers.join, markers.last) or is_size(node)
            is_exit |= DERIVATIVE_OF in node.meta  # It computes the side's value again.
            is_tensor = isinstance(source.meta.get("val"), torch.Tensor)
            if is_tensor and not is_exit and not region.is_within(recording.region_of[source]):
                raise Refusal(
                    f"A tensor that {origin.origin_of(source).source} computes in a branch or loop "
                    "is kept in Python state that the export cannot carry, and is used later.",
                    advice.STATE_IN_BRANCH,
                )


def _last_reads(recording: Recording, places: dict[Node, int]) -> dict[Node, int]:
    """For each memory, the place up to which it is read. A loop reads it again in each pass."""
    region_of = recording.region_of
    ends = {each: place for node, place in places.items() for each in region_of[node].outwards()}
    weights = list(places)[: len(recording.weights)]
    last_read = dict.fromkeys(weights, len(places))  # By the model's next call.
    for node, place in places.items():
        is_reading = not is_size(node) and not node.meta.get(RESTORING)
        for owner in map(owner_of, node.all_input_nodes) if is_reading else ():
            loops = (each for each in region_of[node].outwards() if each.is_loop)
            around = [ends[each] for each in loops if not region_of[owner].is_within(each)]
            last_read[owner] = max(last_read.get(owner, 0), place, *around)
    return last_read


def _refuse_shared_memory(recording: Recording, graph: Graph) -> None:
    """A merged value is a copy, so a write to it or to its original would miss the other."""
    if not recording.aliases or not recording.written:
        return
    # For each memory, the ones that it may be in PyTorch, each with the line that copied it.
    originals: dict[Node, dict[Node, Site]] = defaultdict(dict)
    for copy, original, site in recording.aliases:
        originals[copy] |= {**originals[original], original: site}
    copies: dict[Node, dict[Node, Site]] = defaultdict(dict)
    for copy, sites in originals.items():
        for original, site in sites.items():
            copies[original][copy] = site
    places = {node: place for place, node in enumerate(graph.nodes)}
    last_read = _last_reads(recording, places)
    for node, place in places.items():
        for written in () if node.meta.get(RESTORING) else map(owner_of, writes(node)):
            related = (originals[written], *(copies[x] for x in (written, *originals[written])))
            for other, site in (pair for each in related for pair in each.items()):
                is_older = other is not written and places.get(other, place) < place
                if is_older and place < last_read.get(other, 0):
                    line = origin.origin_of(node).source
                    how = f"share their memory on some paths only, and {line} writes to it"
                    recording.keep_aliases(site, how)


def _mark(recording: Recording, graph: Graph) -> None:
    current: Any = recording.root
    for node in list(graph.nodes):
        region = recording.region_of[node]
        if node.op in ("call_function", "output") and region is not current:
            with graph.inserting_before(node):
                graph.call_function(markers.enter, (region.index,)).meta["val"] = None
            current = region
        if node.op == "call_function" and not isinstance(node.target, OpOverload):
            # Export moves what lies between two changes of the grad mode, or drops it.
            current = current if node.meta.get("val") is not None else None
