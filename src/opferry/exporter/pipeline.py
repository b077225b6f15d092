"""capture -> convert -> passes -> checking, with a finding for whatever is in the way."""

import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from opferry.compat.tracing import as_onnx_export
from opferry.exporter.capture import sizes
from opferry.exporter.capture.control_flow.tracing.capturing import recording_of
from opferry.exporter.capture.control_flow.tracing.plan import Plan
from opferry.exporter.capture.failures import explain_capture
from opferry.exporter.capture.gradients import NoDerivative
from opferry.exporter.capture.stateful import export
from opferry.exporter.capture.stateful.memory import Memory
from opferry.exporter.capture.trace import blockers, capture
from opferry.exporter.checking.eager import run_eager
from opferry.exporter.checking.inputs.other_sizes import OtherSizes
from opferry.exporter.checking.subject import no_kernel
from opferry.exporter.checking.tolerance import Tolerance
from opferry.exporter.checking.verification import check_export
from opferry.exporter.convert.decompose import decompose
from opferry.exporter.convert.gaps import RuleError
from opferry.exporter.convert.translate import translate
from opferry.exporter.diagnostics import advice
from opferry.exporter.diagnostics.origin import Origin, is_from_a_rule, origin_of
from opferry.exporter.diagnostics.report import Caution, Finding, Report, one_line, root_cause
from opferry.exporter.passes.naming import give_names
from opferry.exporter.passes.optimize import OpsetError
from opferry.exporter.passes.order import passes_for
from opferry.exporter.program.onnx_program import FALLBACK_KEY, Program
from opferry.exporter.registry import load_rules
from opferry.exporter.request.options import Request
from opferry.exporter.saving import unpassable_types, weights_kept_apart
from opferry.ort.missing_kernels import nodes_without_kernel

#: Held while anything of PyTorch's, onnxscript's or the model's is patched.
LOCK = threading.RLock()
_MOST_EXPORTS = 4
MORE_MAY_FOLLOW = "Operators are translated once capture succeeds, so more findings may follow."


@dataclass
class Outcome:
    plan: Plan
    report: Report = field(default_factory=Report)
    program: Program | None = None  # With findings, it serves only to find more of them.
    fell_back: list[Origin] = field(default_factory=list)
    is_captured: bool = False
    memory: Memory | None = None
    sizes: OtherSizes | None = None


def run_pipeline(request: Request, tolerance: Tolerance | None) -> Outcome:
    """Export, and check too unless there is no ``tolerance``."""
    started = time.monotonic()

    def begin(stage: str) -> None:
        if request.options["verbose"]:
            print(f"[opferry {time.monotonic() - started:5.1f} s] {stage}", file=sys.stdout)

    with LOCK:
        load_rules()
        outcome = _export(request, tolerance, Plan(), begin)
        for _ in range(_MOST_EXPORTS - 1):
            if not (plan := _better_plan(outcome)):
                break
            other = _export(request, tolerance, plan, begin)
            if not other.report.ok:
                break
            outcome = other
        report = outcome.report
        if outcome.sizes and report.ok:
            outcome.sizes.enforce(report)
        if outcome.program is not None and outcome.memory:
            export.add_defaults(outcome.program.model, outcome.memory)
    report.findings = list(dict.fromkeys(report.findings))
    report.notes = list(dict.fromkeys(report.notes))
    begin(f"Done. Findings: {len(report.findings)}.")
    return outcome


def _better_plan(outcome: Outcome) -> Plan | None:
    """Branch on the sizes that turned out to matter; or on none, if a branch is at fault."""
    plan = outcome.plan
    if not outcome.report.ok:
        return plan.without_size_branches() if outcome.is_captured else None
    found = outcome.sizes
    return plan.with_branches_for(found.doubts, found.empty_tests) if found else None


def _export(
    request: Request, tolerance: Tolerance | None, plan: Plan, begin: Callable[[str], None]
) -> Outcome:
    outcome = Outcome(plan)
    report = outcome.report
    with torch.random.fork_rng(devices=[]), sizes.watch_freezing() as places:
        begin("Capturing the model with torch.export.")
        captured, request, outcome.memory = export.capture_with_state(
            request, lambda wanted: _capture(wanted, outcome, plan), report
        )
        try:
            if captured is not None:
                outcome.is_captured = True
                report.notes += map(Caution, dict.fromkeys(recording_of(captured).cautions))
                begin("Converting PyTorch operators to ONNX nodes.")
                outcome.program = _convert(captured, request, outcome, places)
            if outcome.program is not None:
                begin("Running the graph passes.")
                _finish(outcome.program, request, report)
                export.name_state(outcome.program.model, outcome.memory)
                outcome.sizes = OtherSizes(request, outcome.program)
        except Exception as error:
            outcome.program = None
            report.findings.append(_unexpected(error))
    if outcome.program is not None and outcome.sizes and tolerance is not None:
        begin("Checking the result in ONNX Runtime against PyTorch.")
        checked = check_export(request, outcome.program, tolerance, outcome.sizes)
        if checked.ok and outcome.memory:
            checked.findings += export.check_steps(
                request, outcome.memory, outcome.program, tolerance
            ).findings
        report.findings += checked.findings
        report.notes += checked.notes
        report.steps = checked.steps
    if not report.ok and outcome.is_captured:
        report.notes += outcome.plan.setbacks.values()
    return outcome


def _capture(request: Request, outcome: Outcome, plan: Plan) -> ExportedProgram | None:
    if isinstance(request.model, ExportedProgram):
        return request.model
    outcome.plan = plan.copy()
    arguments = request.model, request.inputs, request.dynamic_shapes, request.translations
    try:
        return capture(*arguments, outcome.plan)
    except NoDerivative as error:
        outcome.report.findings.append(error.finding)
        return None
    except Exception as error:
        eager = run_eager(request.model, request.inputs)
        if eager.error or eager.wrong_shapes:
            outcome.report.findings += eager.wrong_shapes or [eager.failure("capture")]
            return None
        findings = list(map(explain_capture, blockers(*arguments, outcome.plan)))
        first = explain_capture(error)
        if all(first.source != each.source for each in findings):
            findings.insert(0, first)
        outcome.report.findings += findings
        outcome.report.notes.append(MORE_MAY_FOLLOW)
        return None


@as_onnx_export
def _convert(
    captured: ExportedProgram, request: Request, outcome: Outcome, places: dict[int, Origin]
) -> Program | None:
    report = outcome.report
    decomposed, failures = decompose(captured, request)
    report.findings += sizes.frozen_sizes(decomposed, request, places)
    model, gaps = translate(decomposed, request, failures)
    for gap in gaps:
        if gap.refusal or not request.fallback:
            report.findings.append(gap.finding())
        else:
            outcome.fell_back.append(origin_of(gap.node))
    # Where the stock translation or the fallback took over, the reader still hears of our bug.
    for error in dict.fromkeys((*failures.values(), *(gap.error for gap in gaps))):
        if isinstance(error, RuleError) and error.finding() not in report.findings:
            report.notes.append(Caution(error.finding()))
    if not model.graph.outputs:
        message = "The model returns no tensor."
        report.findings.append(Finding("capture", "", "", message, advice.NO_OUTPUT))
    if any(gap.refusal for gap in gaps) or not model.graph.outputs:
        return None
    sizes.pin_frozen_sizes(model)
    return Program(model, decomposed)


def _finish(program: Program, request: Request, report: Report) -> None:
    model: ir.Model = program.model
    shapes = [output.shape for output in model.graph.outputs]
    with weights_kept_apart(program, request.options):
        for each in passes_for(request):
            each(model)
    # ONNX requires the shape of an output, which no pass can infer past a native node.
    for output, shape in zip(model.graph.outputs, shapes, strict=False):  # Less a last token.
        output.shape = shape if output.shape is None else output.shape
    if request.fallback:
        model.metadata_props[FALLBACK_KEY] = "1"
    elif report.findings:
        # The check runs fallback nodes in our session, which would hide these.
        report.findings += map(no_kernel, nodes_without_kernel(model))
    give_names(program, request)
    report.notes += unpassable_types(model)


def _unexpected(error: Exception) -> Finding:
    cause = root_cause(error)
    if isinstance(error, OpsetError):
        message, fix = one_line(error), advice.OTHER_OPSET
    elif isinstance(cause, KeyError) and cause.args and isinstance(cause.args[0], torch.dtype):
        message, fix = f"ONNX has no type for {cause.args[0]}.", "Compute in another type."
    elif is_from_a_rule(cause):
        message = f"opferry's own graph pass raised {type(cause).__name__}: {one_line(cause)}"
        fix = advice.OUR_BUG
    else:
        message, fix = f"{type(cause).__name__}: {one_line(cause)}", advice.BAD_NODE
    return Finding("translate", "", "", message, fix, error)
