"""Once the outputs differ: find the operator that is to blame, or clear the model.

Every operator is judged alone, so that none is blamed for what it inherits. One that is off is
to blame only if its error reaches an output. If none is, the difference is rounding, a tie, a
free sign or chance.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opferry.exporter import advice
from opferry.exporter.checking.alignment import align
from opferry.exporter.checking.judge import (
    ELEMENTWISE,
    SATURATION_ERROR,
    Judgement,
    Verdict,
    judge,
)
from opferry.exporter.checking.replay import Replay, Values
from opferry.exporter.checking.subject import Subject, as_tensor
from opferry.exporter.checking.tolerance import DEFAULT, NOTICEABLE, Tolerance, relative_error
from opferry.exporter.origin import origin_of
from opferry.exporter.report import Caution, Finding, Report, Step
from opferry.exporter.request import Inputs, Model


def first_difference(got: list[Tensor], expected: list[Tensor], tolerance: Tolerance) -> str:
    for place, (ours, theirs) in enumerate(zip(got, expected, strict=False)):
        if not tolerance.accepts(ours, theirs):
            return f"Output {place} is wrong: {tolerance.describe(ours, theirs)}."
    return f"ONNX Runtime gives {len(got)} outputs, and PyTorch {len(expected)}."


def unlocated(got: list[Tensor], expected: list[Tensor], tolerance: Tolerance, fix: str) -> Finding:
    return Finding("mismatch", "", "", first_difference(got, expected, tolerance), fix)


class Investigation:
    def __init__(
        self, model: Model, subject: Subject, inputs: Inputs, tolerance: Tolerance
    ) -> None:
        self.tolerance, self.replay = tolerance, Replay(model, inputs)
        self.outputs: list[Node] = subject.outputs_among(self.replay.leaves, Node)
        self.can_locate = subject.program is not None
        aligned = {}
        if subject.program is not None and subject.model is not None:
            aligned = align(self.replay.program.graph, subject.program.graph, subject.model)
        extra = list({value for value in aligned.values() if not value.is_graph_output()})
        results = subject.run_with(subject.feeds(inputs), extra)
        self.probed = results[: subject.output_count]
        by_value = dict(zip(extra, results[subject.output_count :], strict=True))
        found = {node: by_value[value] for node, value in aligned.items() if value in by_value}
        found.update(zip(self.outputs, self.probed, strict=True))
        replayed = {*self.replay.given, *(self.replay.strided_sources() - set(self.outputs))}
        self.known = {node: _like(node, x) for node, x in found.items() if node not in replayed}
        self.judged: dict[Node, Judgement] = {}

    def conclude(self, got: list[Tensor], expected: list[Tensor]) -> Report:
        report = Report()
        nodes = sorted(self.known, key=self.replay.position.__getitem__)
        try:
            for node in nodes:
                self.judged[node] = judge(node, self.replay, self.known)
        except Exception:
            # PyTorch refuses what a wrong operator handed on, such as an index out of range.
            if not self._with(Verdict.WRONG):
                raise
        errors, followed = self._follow()
        if self.can_locate:
            report.steps = [
                Step(*origin_of(node), errors.get(node, torch.inf), judgement.error)
                for node, judgement in self.judged.items()
            ]
        culprit = self._culprit()
        unseen = [
            node for node in self._with(Verdict.UNKNOWN) if self.judged[node].expected is not None
        ]
        if not self.can_locate and (culprit or unseen):
            blamed = self.outputs.index(culprit or unseen[0])
            ours = [
                g if place == blamed else e
                for place, (g, e) in enumerate(zip(got, expected, strict=True))
            ]
            report.findings.append(unlocated(ours, expected, self.tolerance, advice.NOT_LOCATED))
        elif not culprit and not (followed and self._unjudged_outputs_hold()):
            report.findings.append(unlocated(got, expected, self.tolerance, advice.NOT_LOCATED))
        elif culprit:
            report.findings.append(self._blame(culprit))
        else:
            self._clear(report, got, expected, followed)
        return report

    def _unjudged_outputs_hold(self) -> bool:
        """An output that is an input, or that repeats another, has no operator of its own."""
        values = [as_tensor(self.replay.value(node, self.known)) for node in self.outputs]
        return self.tolerance.accepts_all(self.probed, values)

    def _with(self, *verdicts: Verdict) -> list[Node]:
        return [node for node, judgement in self.judged.items() if judgement.verdict in verdicts]

    def _follow(self) -> tuple[dict[Node, float], list[Tensor]]:
        """Run PyTorch throughout, taking ONNX Runtime's choice where there is one."""
        errors, choices = {}, set(self._with(Verdict.FREE, Verdict.UNKNOWN))

        def measure(node: Node, value: Any) -> Any:
            value = self.known[node] if node in choices else value
            if node in self.known:
                errors[node] = relative_error(self.known[node], torch.as_tensor(value))
            return value

        return errors, self._outputs_given({}, measure)

    def _outputs_given(self, values: Values, *adjust: Any) -> list[Tensor]:
        """PyTorch's outputs with some values replaced; none if it cannot go on from them."""
        torch.manual_seed(0)
        with contextlib.suppress(Exception):
            computed = [node for node in self.outputs if node not in values]
            results = dict(zip(computed, self.replay.run(computed, values, *adjust), strict=True))
            return [as_tensor({**results, **values}[node]) for node in self.outputs]
        return []

    def _matters(self, suspects: list[Node], tolerance: Tolerance, slack: float = 0.0) -> bool:
        wrong = self._outputs_given({node: self.known[node] for node in suspects})
        right = self._outputs_given({node: self.judged[node].expected for node in suspects})
        pairs = zip(wrong, right, strict=False)
        return not (wrong and right) or not all(tolerance.accepts(a, b, slack) for a, b in pairs)

    def _culprit(self) -> Node | None:
        for node in self._with(Verdict.WRONG, Verdict.IMPRECISE):
            if self.judged[node].verdict is Verdict.WRONG:
                if self._matters([node], self.tolerance):
                    return node
            elif self._matters([node], Tolerance(rtol=1e-3), SATURATION_ERROR) and self._matters(
                [node], self.tolerance
            ):
                return node
        wrong = self._with(Verdict.WRONG)
        return wrong[0] if len(wrong) > 1 and self._matters(wrong, self.tolerance) else None

    def _blame(self, node: Node) -> Finding:
        got, (verdict, _, expected) = self.known[node], self.judged[node]
        assert expected is not None
        how = (ELEMENTWISE if verdict is Verdict.IMPRECISE else DEFAULT).describe(got, expected)
        # The optimiser may have merged it with the operators before it, and any may be at fault.
        merged = [
            each
            for each in self.replay.segment([node], self.known)
            if each is node
            or (self._depends_on_inputs(each) and not getattr(each.target, "is_view", True))
        ]
        names = dict.fromkeys(origin_of(each) for each in merged)
        if len(names) > 1:
            how += "; merged into one step: " + ", ".join(filter(None, (n.source for n in names)))
        operator = " + ".join(dict.fromkeys(name.operator for name in names))
        source = next(iter(names)).source
        return Finding(
            "mismatch", operator, source, f"The first wrong result: {how}.", advice.WRONG_NUMBERS
        )

    def _depends_on_inputs(self, node: Node) -> bool:
        inputs = self.replay.program.graph_signature.user_inputs
        sources = (
            s for each in self.replay.segment([node], self.known) for s in each.all_input_nodes
        )
        return any(source in self.known or source.name in inputs for source in sources)

    def _clear(
        self,
        report: Report,
        got: list[Tensor],
        expected: list[Tensor],
        followed: list[Tensor],
    ) -> None:
        """No operator is wrong. Rule out the causes that lie outside the operators."""
        choices = self._with(Verdict.FREE, Verdict.UNKNOWN)
        is_random = bool(self._with(Verdict.UNKNOWN))
        captured = self._outputs_given({})
        strict = self.tolerance != DEFAULT
        if captured and not is_random and not self.tolerance.accepts_all(captured, expected):
            difference = first_difference(captured, expected, self.tolerance)
            message = (
                f"The captured graph differs from the model before any translation. {difference}"
            )
            message = message.replace("ONNX Runtime", "captured")
            if strict or not NOTICEABLE.accepts_all(captured, expected):
                report.findings.append(
                    Finding("mismatch", "", "", message, advice.CAPTURED_DIFFERS)
                )
                return
            report.notes.append(Caution(message))
        floats = [place for place, output in enumerate(got) if output.is_floating_point()]
        if (
            not choices
            and DEFAULT.accepts_all(self.probed, followed)
            and not all(NOTICEABLE.accepts(got[place], followed[place]) for place in floats)
        ):
            report.findings.append(unlocated(got, followed, NOTICEABLE, advice.ORT_OPTIMISER))
        elif strict and not self.tolerance.accepts_all(self.probed if choices else got, followed):
            worst = max(self.judged, key=lambda node: self.judged[node].error, default=None)
            called = origin_of(worst) if worst and self.can_locate else ("", "")
            difference = first_difference(self.probed if choices else got, followed, self.tolerance)
            message = (
                f"{difference} No operator is off by more than rounding; this one is off the most."
            )
            fix = "Raise rtol and atol, or compute in a wider type."
            report.findings.append(Finding("mismatch", *called, message, fix))
        elif choices:
            names = ", ".join(dict.fromkeys(origin_of(node).operator for node in choices))
            report.notes.append(f"Random or not unique, so not compared value by value: {names}.")
        elif not any(judgement.error for judgement in self.judged.values()) and (
            not DEFAULT.accepts_all(self.probed, followed)
        ):
            # Nothing was rounded differently, so there is nothing to amplify.
            report.findings.append(unlocated(got, expected, self.tolerance, advice.NOT_LOCATED))
        else:
            note = (
                "Every operator is right to rounding, but the model amplifies that rounding. "
                + first_difference(got, expected, DEFAULT).replace("is wrong", "differs")
            )
            report.notes.append(note if NOTICEABLE.accepts_all(got, expected) else Caution(note))


def _like(node: Node, value: Tensor) -> Any:
    """An ONNX value, as PyTorch's graph holds it."""
    traced = node.meta.get("val")
    is_pair = value.shape[-1:] == (2,) and value.is_floating_point()
    if isinstance(traced, Tensor) and traced.is_complex() and is_pair:
        return torch.view_as_complex(value.contiguous())
    return value
