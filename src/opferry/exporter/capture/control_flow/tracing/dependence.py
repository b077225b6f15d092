"""Which nodes of the graph that is being traced a result depends on, also by way of memory."""

from collections import defaultdict
from collections.abc import Hashable, Mapping

from torch.fx import Node

from opferry.compat import shapes
from opferry.compat.operators import short_name
from opferry.exporter.capture.control_flow.tracing.aliasing import owner_of, writes
from opferry.exporter.capture.control_flow.tracing.recording import Recording
from opferry.exporter.program import markers

Labels = set[Hashable]
#: These write to their first argument without reading it.
OVERWRITING = {"copy_", "fill_", "zero_", "normal_", "uniform_"}


def reads_shape_only(node: Node) -> bool:
    """Whether the values of the node's first argument play no part in its result."""
    name = short_name(node.target)
    return name.endswith("_like") or name.startswith(("new_", "sym_"))


def _reads_type_only(node: Node) -> bool:
    """Whether its later arguments give nothing but a type."""
    return short_name(node.target) in ("type_as", "to")


class Dependence:
    """Labels each node with the labels of all the sources that it depends on."""

    def __init__(self, recording: Recording, sources: Mapping[Node, Labels]) -> None:
        self.recording = recording
        self.own: dict[Node, Labels] = defaultdict(set, {n: {*x} for n, x in sources.items()})
        graph = recording.tracer.graph
        ends = graph.find_nodes(op="call_function", target=markers.last)
        is_settled = False
        while not is_settled:
            #: What has been written to each memory so far.
            self.written: dict[Node, Labels] = defaultdict(set)
            for node in graph.nodes:
                self.visit(node)
            # What one pass of a loop leaves, the next one starts from.
            is_settled = all(self.own[end] <= self.own[end.args[3]] for end in ends)
            for end in ends:
                self.own[end.args[3]] |= self.own[end]

    def labels_of(self, node: Node) -> Labels:
        """Those of the node's value, once the nodes so far have run."""
        return self.own[node] | self.written[owner_of(node)]

    def visit(self, node: Node) -> None:
        """Label one node. All before it have their labels."""
        value, arguments = node.meta.get("val"), node.all_input_nodes
        first, targets, labels = next(iter(arguments), None), writes(node), self.own[node]
        is_of_sizes = self.recording.is_of_sizes
        if isinstance(value, shapes.SYMBOLIC) and is_of_sizes(value):
            labels |= self.of_sizes(node)
            return
        for argument in arguments:
            if argument is not first:
                labels |= set() if _reads_type_only(node) else self.read(argument, node)
            elif reads_shape_only(node) and all(map(is_of_sizes, argument.meta["val"].shape)):
                labels |= self.of_sizes(argument) if "new_" not in node.name else set()
            elif short_name(node.target) in OVERWRITING or (not targets and owner_of(node) != node):
                labels |= self.own[argument]  # Where a view lies, but not what it holds.
            else:
                labels |= self.read(argument, node)
        for target in targets:
            self.written[owner_of(target)] |= labels

    def of_sizes(self, node: Node) -> Labels:
        """The labels of a size that the input sizes decide, or of the sizes of a tensor."""
        return set()

    def read(self, argument: Node, reader: Node) -> Labels:
        """The labels that the reader gets from one of its arguments."""
        return self.labels_of(argument)
