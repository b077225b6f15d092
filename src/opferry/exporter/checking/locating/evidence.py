"""ONNX Runtime's intermediate values beside the captured graph, and experiments on them."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opferry.exporter.checking.eager import SEED
from opferry.exporter.checking.locating import draws
from opferry.exporter.checking.locating.alignment import align
from opferry.exporter.checking.locating.judge import CHOICES, Judgement, Verdict, judge
from opferry.exporter.checking.locating.replay import Replay, Values
from opferry.exporter.checking.subject import Subject, as_tensor
from opferry.exporter.checking.tolerance import Tolerance, relative_error
from opferry.exporter.request.options import Inputs


class Evidence:
    def __init__(self, replay: Replay, subject: Subject, inputs: Inputs) -> None:
        self.replay = replay
        self.outputs: list[Node] = subject.outputs_among(replay.leaves, Node)
        aligned, ends = {}, list(subject.model.graph.outputs) if subject.model else []
        if subject.program is not None and subject.model is not None:
            aligned = align(replay.program.graph, subject.program.graph, subject.model)
        self.aligned = aligned | dict(zip(self.outputs, ends, strict=False))
        extra = list({value for value in aligned.values() if not value.is_graph_output()})
        feeds, session = subject.feeds(inputs), subject.showing(extra)
        replayed = {*replay.given, *(replay.strided_sources() - set(self.outputs))}
        returned = self.outputs  # A closure over self would keep the session alive in a cycle.

        def observe() -> tuple[list[Tensor], dict[Node, Any]]:
            results = subject.run(feeds, session)
            outputs = results[: subject.output_count]
            by_value = dict(zip(extra, results[subject.output_count :], strict=True))
            found = {node: by_value[value] for node, value in aligned.items() if value in by_value}
            found.update(zip(returned, outputs, strict=True))
            return outputs, {n: _like(n, x) for n, x in found.items() if n not in replayed}

        self.observe = observe
        #: The outputs of the run that shows its intermediate values, and so fuses fewer nodes.
        self.probed, self.known = observe()
        self.judged: dict[Node, Judgement] = {}

    def judge_each(self) -> None:
        try:
            for node in sorted(self.known, key=self.replay.position.__getitem__):
                self.judged[node] = judge(node, self.replay, self.known)
        except Exception:
            # PyTorch refuses what a wrong operator handed on, such as an index out of range.
            if not self.having(Verdict.WRONG):
                raise

    def misdrawn(self) -> tuple[Node, str] | None:
        """The first random operator with another distribution than PyTorch's, and how it is off."""
        suspects: dict[Node, set[str] | None] = dict.fromkeys(self.having(Verdict.RANDOM))
        known: dict[Node, Any] = self.known
        last: dict[Node, Any] = {}
        for _ in range(draws.ROUNDS):
            for node, before in list(suspects.items()):
                rivals = [self.replay.tensor(node, known) for _ in range(draws.RIVALS)]
                now = draws.oddities(known[node], rivals, last.get(node))
                suspects[node] = now if before is None else now & before
                if not suspects[node]:
                    del suspects[node]
            if not suspects:
                return None
            known, last = self.observe()[1], known
        return next((node, min(how or ())) for node, how in suspects.items())

    def follows_from(self, node: Node, *verdicts: Verdict) -> bool:
        return not set(self.having(*verdicts)).isdisjoint(self.replay.segment([node], {}))

    def having(self, *verdicts: Verdict) -> list[Node]:
        return [node for node, judgement in self.judged.items() if judgement.verdict in verdicts]

    def follow(self) -> tuple[dict[Node, float], list[Tensor]]:
        """Run PyTorch throughout, taking ONNX Runtime's choice where there is one.

        Returns the error that each node has gathered, and the outputs.
        """
        errors, choices = {}, set(self.having(*CHOICES))

        def measure(node: Node, value: Any) -> Any:
            value = self.known[node] if node in choices else value
            if node in self.known:
                errors[node] = relative_error(self.known[node], torch.as_tensor(value))
            return value

        return errors, self.outputs_given({}, measure)

    def outputs_given(self, values: Values, *adjust: Any, seed: int = SEED) -> list[Tensor]:
        """PyTorch's outputs with some values replaced; none if it cannot go on from them."""
        torch.default_generator.manual_seed(seed)
        with contextlib.suppress(Exception):
            computed = [node for node in self.outputs if node not in values]
            results = dict(zip(computed, self.replay.run(computed, values, *adjust), strict=True))
            return [as_tensor({**results, **values}[node]) for node in self.outputs]
        return []

    def matters(self, suspects: list[Node], tolerance: Tolerance, slack: float = 0.0) -> bool:
        """Whether the errors of these nodes reach an output."""
        wrong = self.outputs_given({node: self.known[node] for node in suspects})
        right = self.outputs_given({node: self.judged[node].expected for node in suspects})
        pairs = zip(wrong, right, strict=False)
        return not (wrong and right) or not all(tolerance.accepts(a, b, slack) for a, b in pairs)

    def unjudged_outputs_hold(self, tolerance: Tolerance) -> bool:
        """An output that is an input, or that repeats another, has no operator of its own."""
        values = [as_tensor(self.replay.value(node, self.known)) for node in self.outputs]
        return tolerance.accepts_all(self.probed, values)

    def depends_on_inputs(self, node: Node) -> bool:
        inputs = self.replay.program.graph_signature.user_inputs
        segment = self.replay.segment([node], self.known)
        sources = (source for each in segment for source in each.all_input_nodes)
        return any(source in self.known or source.name in inputs for source in sources)


def _like(node: Node, value: Tensor) -> Any:
    """An ONNX value, as PyTorch's graph holds it."""
    traced = node.meta.get("val")
    is_pair = value.shape[-1:] == (2,) and value.is_floating_point()
    if isinstance(traced, Tensor) and traced.is_complex() and is_pair:
        return torch.view_as_complex(value.contiguous())
    return value
