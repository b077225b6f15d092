"""Run any part of the captured graph in PyTorch, on values of our choice."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opferry.compat.decomposing import run_decompositions
from opferry.compat.operators import short_name
from opferry.compat.tracing import placeholder_values, symbolic_sizes
from opferry.exporter.program.size_questions import retracing
from opferry.exporter.program.structure import structure
from opferry.exporter.request.options import Inputs
from opferry.exporter.state.calling import copied

Values = Mapping[Node, Any]
Adjust = Callable[[Node, Any], Any]
# A value from ONNX has other strides than the graph was traced with.
_ANY_STRIDES: dict[object, object] = dict.fromkeys(
    (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default), torch.reshape
)


class Replay:
    """The model as the reader wrote it, without decompositions and without writes in place."""

    def __init__(self, captured: torch.export.ExportedProgram, inputs: Inputs) -> None:
        with symbolic_sizes(), retracing(captured):
            self.program = run_decompositions(captured, {})
            structure(self.program.graph_module)
        graph = self.program.graph
        self.position = {node: place for place, node in enumerate(graph.nodes)}
        arguments = placeholder_values(self.program, copied(tuple(inputs)))
        self.given = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in graph.find_nodes(op="get_attr"):
            self.given[node] = getattr(self.program.graph_module, node.target)
        signature = self.program.graph_signature
        specs = zip(graph.output_node().args[0], signature.output_specs, strict=True)
        self.leaves = [node for node, spec in specs if spec.kind.name == "USER_OUTPUT"]

    def strided_sources(self) -> set[Node]:
        """The values whose storage ``as_strided`` reads. One from ONNX has lost its strides."""
        found = set()
        for node in (each for each in self.position if "as_strided" in short_name(each.target)):
            found.add(source := node.all_input_nodes[0])
            while getattr(source.target, "is_view", False) or source.target is operator.getitem:
                found.add(source := source.all_input_nodes[0])
        return found

    def segment(self, targets: Iterable[Node], known: Values) -> list[Node]:
        """The targets and what they need, back to known values, in the order of the graph."""
        pending = [node for node in targets if node not in self.given]
        needed = set(pending)
        while pending:
            for source in pending.pop().all_input_nodes:
                if source not in needed and source not in known and source not in self.given:
                    needed.add(source)
                    pending.append(source)
        return sorted(needed, key=self.position.__getitem__)

    def run(self, targets: list[Node], known: Values, adjust: Adjust = lambda _, x: x) -> list[Any]:
        """Compute the targets, known or not. ``adjust`` may change each value before its use."""
        segment = self.segment(targets, known)
        last_user = {source: node for node in segment for source in node.all_input_nodes}
        values: dict[Node, Any] = {}

        def value_of(node: Node) -> Any:
            if node not in values:
                values[node] = adjust(node, self.given[node] if node in self.given else known[node])
            return values[node]

        with torch.no_grad():
            for node in segment:
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value_of)
                function: Any = _ANY_STRIDES.get(node.target, node.target)
                values[node] = adjust(node, function(*args, **kwargs))
                for source in node.all_input_nodes:
                    if last_user[source] is node and source not in targets:
                        del values[source]
            return [value_of(node) for node in targets]

    def tensor(self, node: Node, known: Values, adjust: Adjust = lambda _, value: value) -> Tensor:
        """Compute one node, known or not."""
        return torch.as_tensor(self.run([node], known, adjust)[0])

    def value(self, node: Node, known: Values) -> Any:
        return known[node] if node in known else self.run([node], known)[0]
