"""Run the checking stage on sets of inputs. A mismatch is captured again, to be located."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.export import ExportedProgram

from opferry.comparing.report import Caution, Finding, Report, one_line
from opferry.compat.logs import without_warnings
from opferry.compat.operators import call_nodes, draws_at_random
from opferry.exporter.checking.eager import EagerRun, run_eager
from opferry.exporter.checking.inputs.other_sizes import OtherSizes
from opferry.exporter.checking.inputs.probes import probes
from opferry.exporter.checking.locating.locate import Mismatch, locate, unlocated
from opferry.exporter.checking.subject import Subject, as_tensor
from opferry.exporter.checking.tolerance import Tolerance, default_rtol, is_alike, typical_size
from opferry.exporter.diagnostics import advice
from opferry.exporter.program.onnx_program import FOREIGN_KEY
from opferry.exporter.request.options import Inputs, Model, Request

# A made-up input gets this many seconds, and this many times what the example took.
_LEAST_SECONDS, _TIMES_THE_EXAMPLE = 2.0, 100
# The operators of any other namespace may draw random numbers without saying so.
_KNOWN = ("aten", "prims", "opferry")


@dataclass
class Checker:
    """Compares one export with its model, on one set of inputs at a time."""

    model: Model
    subject: Subject
    tolerance: Tolerance
    #: Captures the model of a request, in which a mismatch is then located.
    capture: Callable[[Request], ExportedProgram]

    def __post_init__(self) -> None:
        program = self.subject.program
        operators = [] if program is None else list(call_nodes(program))
        is_foreign = any(getattr(x.target, "namespace", "aten") not in _KNOWN for x in operators)
        self.may_draw = program is None or is_foreign or any(map(draws_at_random, operators))
        #: How long the reader's inputs took, in PyTorch and in ONNX Runtime.
        self.seconds = [0.0, 0.0]
        self.has_timed_out = False
        #: For each output, how much rounding the reader's inputs were allowed.
        self.rounding: list[float] = []

    def check(self, inputs: Inputs) -> Report:
        """On the reader's inputs, which PyTorch has to accept."""
        eager = run_eager(self.model, inputs, may_draw=self.may_draw)
        if eager.error:
            return Report(eager.wrong_shapes or [eager.failure("run")])
        started = time.monotonic()
        outcome = self._compare(inputs, eager)
        self.seconds = [eager.seconds, time.monotonic() - started]
        results = map(as_tensor, self.subject.outputs_among(eager.leaves))
        self.rounding = [
            default_rtol(x.dtype) * typical_size(x) if x.is_floating_point() else 0 for x in results
        ]
        return self._explained(outcome)

    def check_made_up(
        self, inputs: Inputs, after: Sequence[Inputs] = (), must_be_finite: bool = False
    ) -> Report | None:
        """``None`` if PyTorch rejects the inputs, the file rules them out, or time runs out."""
        if self.has_timed_out:
            return None
        in_pytorch, in_runtime = (_LEAST_SECONDS + _TIMES_THE_EXAMPLE * x for x in self.seconds)
        with without_warnings():
            eager = run_eager(self.model, inputs, in_pytorch, self.may_draw, after)
        self.has_timed_out = isinstance(eager.error, TimeoutError)
        results = filter(torch.is_tensor, eager.leaves)
        if eager.error or (must_be_finite and not all(x.isfinite().all() for x in results)):
            return None
        try:
            outcome = self._compare(inputs, eager, in_runtime)
        except TimeoutError:
            self.has_timed_out = True
            return None
        if must_be_finite and isinstance(outcome, Mismatch) and self._is_only_noise(outcome):
            return Report()
        report = self._explained(outcome)
        return None if any(x.advice is advice.RULED_OUT for x in report.findings) else report

    def _compare(
        self, inputs: Inputs, eager: EagerRun, seconds: float | None = None
    ) -> Report | Mismatch:
        """Raises a ``TimeoutError`` if ONNX Runtime takes longer than ``seconds``."""
        if eager.wrong_shapes:
            return Report(eager.wrong_shapes)
        subject, feeds = self.subject, self.subject.feeds(inputs)
        try:
            got = subject.run(feeds, subject.load(), seconds)
        except TimeoutError:
            raise
        except Exception as error:
            return Report(subject.explain("run" if subject.session else "load", error))
        expected = [as_tensor(leaf) for leaf in subject.outputs_among(eager.leaves)]
        if self.tolerance.accepts_all(got, expected):
            return Report()
        return Mismatch(subject, inputs, self.tolerance, got, expected, eager.random_state)

    def _is_only_noise(self, mismatch: Mismatch) -> bool:
        """Whether each output that differs is zero to rounding in both, as if its terms cancel."""
        outputs = zip(mismatch.got, mismatch.expected, self.rounding, strict=False)
        return len(mismatch.got) == len(mismatch.expected) and all(
            self.tolerance.accepts(got, wanted)
            or (noise and is_alike(got, wanted) and torch.stack([got, wanted]).abs().max() < noise)
            for got, wanted, noise in outputs
        )

    def _explained(self, outcome: Report | Mismatch) -> Report:
        if not isinstance(outcome, Mismatch):
            return outcome
        try:
            with torch.random.fork_rng(devices=[]):
                return locate(outcome, self.capture(Request(self.model, outcome.inputs)))
        except Exception as error:
            note = f"The search for the operator failed: {one_line(error)}"
            return Report([unlocated(outcome.got, outcome.expected, self.tolerance)], [note])


def _check_examples(checker: Checker, request: Request, report: Report) -> None:
    """Add to the report what the reader's further examples show."""
    for place, inputs in enumerate(request.examples):
        if difference := checker.subject.misfit(inputs):
            other = Report([Finding("run", "", "", difference, advice.BAD_EXAMPLE)])
        else:
            other = checker.check(inputs)
        report.notes += [note for note in other.notes if note not in report.notes]
        if _adopt(report, other, f"With examples[{place}]: "):
            return


def _adopt(report: Report, other: Report | None, prefix: str = "") -> bool:
    """Add the other report's findings, and return whether it has any."""
    if other is None or other.ok:
        return False
    report.findings += [each.prefixed(prefix) for each in other.findings]
    report.steps = other.steps
    return True


def _check_values(checker: Checker, request: Request, report: Report) -> None:
    """A wrong number on a probe is a finding. A file that fails there gives none, so that warns."""
    program, model = checker.subject.program, checker.subject.model
    assert program is not None and model is not None
    for words, inputs in probes(request, program, model):
        prefix = f"Right on the example, but not with {words}. "
        other = checker.check_made_up(inputs, must_be_finite=True)
        if other is not None and not other.ok and other.findings[0].stage == "run":
            report.notes.append(Caution(other.findings[0].prefixed(prefix)))
            return
        if _adopt(report, other, prefix):
            return


def _check_cache(checker: Checker, sizes: OtherSizes, report: Report) -> None:
    """What one call leaves in a cache must not change the results of the next."""
    example, *others = sizes.inputs()
    pairs = [*((x, example) for x in (example, *others)), *((example, x) for x in others)]
    for first, second in pairs:
        other = checker.check_made_up(second, after=[first])
        if other is not None and not other.ok:
            message = (
                f"The model has state: after a call with input sizes {first.sizes()}, it gives "
                f"other results for the sizes {second.sizes()} than a new model does."
            )
            report.findings.append(Finding("capture", "", "", message, advice.STATE_OUT_OF_REACH))
            return


def check_export(
    checker: Checker, request: Request, sizes: OtherSizes, has_size_cache: bool
) -> Report:
    """Check on the examples, on other values, and on other sizes that PyTorch accepts."""
    assert checker.subject.model is not None
    # The custom nodes that symbolic functions asked for, such as a TensorRT plugin's.
    asked = (n for n in checker.subject.model.graph.all_nodes() if FOREIGN_KEY in n.metadata_props)
    if foreign := sorted({f"{node.domain}::{node.op_type}" for node in asked}):
        note = f"Nothing was checked, as ONNX Runtime has no kernel for {', '.join(foreign)}."
        return Report(notes=[Caution(note)])
    report = checker.check(request.inputs)
    if report.ok:
        _check_examples(checker, request, report)
    if report.ok and not report.notes:  # After chance, a tie or rounding, each probe would differ.
        _check_values(checker, request, report)
    if report.ok:
        checker.has_timed_out = False
        other = sizes.check(checker.check_made_up)
        report.notes += [] if _adopt(report, other) else other.notes
    if report.ok and has_size_cache:
        _check_cache(checker, sizes, report)
    return report
