"""Run the checking stage on sets of inputs. A mismatch is captured again, to be located."""

import warnings

import onnx_ir as ir
import torch

from opferry.exporter.capture.trace import capture
from opferry.exporter.checking.compare import Mismatch, compare
from opferry.exporter.checking.eager import EagerRun, run_eager
from opferry.exporter.checking.inputs.other_sizes import OtherSizes
from opferry.exporter.checking.inputs.probes import probes
from opferry.exporter.checking.locating.locate import locate, unlocated
from opferry.exporter.checking.subject import Subject
from opferry.exporter.checking.tolerance import NOTICEABLE, Tolerance
from opferry.exporter.diagnostics import advice
from opferry.exporter.diagnostics.report import Caution, Finding, Report, one_line
from opferry.exporter.program.onnx_program import FOREIGN_KEY
from opferry.exporter.request.options import Inputs, Model, Request

_PROBE_SECONDS = 3.0
_NEAR_ZERO = Tolerance(NOTICEABLE.rtol, atol=1e-4)


def check_inputs(
    model: Model,
    subject: Subject,
    inputs: Inputs,
    tolerance: Tolerance,
    eager: EagerRun | None = None,
) -> Report:
    eager = eager or run_eager(model, inputs)
    if eager.error:
        return Report(eager.wrong_shapes or [eager.failure("run")])
    outcome = compare(subject, inputs, eager, tolerance)
    return _explained(model, outcome) if isinstance(outcome, Mismatch) else outcome


def _explained(model: Model, outcome: Mismatch) -> Report:
    inputs, tolerance = outcome.inputs, outcome.tolerance
    try:
        with torch.random.fork_rng(devices=[]):
            captured = capture(model, inputs) if isinstance(model, torch.nn.Module) else model
            return locate(outcome, captured)
    except Exception as error:
        note = f"The search for the operator failed: {one_line(error)}"
        return Report([unlocated(outcome.got, outcome.expected, tolerance)], [note])


def check_examples(
    request: Request, subject: Subject, tolerance: Tolerance, report: Report
) -> None:
    """Add to the report what the reader's further examples show."""
    for place, inputs in enumerate(request.examples):
        if difference := subject.misfit(inputs):
            other = Report([Finding("run", "", "", difference, advice.BAD_EXAMPLE)])
        else:
            other = check_inputs(request.model, subject, inputs, tolerance)
        report.findings += [each.prefixed(f"With examples[{place}]: ") for each in other.findings]
        report.notes += [note for note in other.notes if note not in report.notes]
        if other.findings:
            report.steps = other.steps
            return


def check_values(request: Request, subject: Subject, tolerance: Tolerance) -> list[str]:
    """The model may never be meant for a probe's values, so a fault on them is only a warning."""
    assert subject.program is not None and subject.model is not None
    for words, inputs in probes(request, subject.program, subject.model):
        with warnings.catch_warnings(action="ignore"):
            eager = run_eager(request.model, inputs, _PROBE_SECONDS)
            results = filter(torch.is_tensor, eager.leaves)
            if eager.error or not all(x.isfinite().all() for x in results):
                continue
            outcome = compare(subject, inputs, eager, tolerance)
            if isinstance(outcome, Mismatch):
                pair = outcome.got, outcome.expected
                if NOTICEABLE.accepts_all(*pair) or _NEAR_ZERO.accepts_all(*pair):
                    continue
                outcome = _explained(request.model, outcome)
        for finding in outcome.findings:
            if finding.operator or finding.stage == "run":
                return [Caution(finding.prefixed(f"Right on the example, but not with {words}. "))]
    return []


def _for_another_runtime(model: ir.Model) -> list[str]:
    """The custom nodes that ``symbolic`` functions asked for, such as a TensorRT plugin's."""
    asked = (node for node in model.graph.all_nodes() if FOREIGN_KEY in node.metadata_props)
    return sorted({f"{node.domain}::{node.op_type}" for node in asked})


def check_export(
    request: Request, program: torch.onnx.ONNXProgram, tolerance: Tolerance, sizes: OtherSizes
) -> Report:
    """On the examples, and where sizes are dynamic, on other sizes that PyTorch accepts."""
    if foreign := _for_another_runtime(program.model):
        note = f"Nothing was checked, as ONNX Runtime has no kernel for {', '.join(foreign)}."
        return Report(notes=[Caution(note)])
    subject = Subject(program)
    report = check_inputs(request.model, subject, request.inputs, tolerance)
    if report.ok:
        check_examples(request, subject, tolerance, report)
    if report.ok and not report.notes:  # After chance, a tie or rounding, each probe would differ.
        report.notes += check_values(request, subject, tolerance)

    def if_accepted(inputs: Inputs) -> Report | None:
        eager = run_eager(request.model, inputs)
        return (
            None if eager.error else check_inputs(request.model, subject, inputs, tolerance, eager)
        )

    if report.ok:
        sizes.check(if_accepted, report)
    if report.ok:
        sizes.note_unreached(report)
    return report
