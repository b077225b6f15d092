"""capture -> convert -> passes -> checking, with a finding for whatever is in the way."""

import contextlib
import functools
import gc
import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from opferry.comparing.report import Caution, Finding, Report, one_line, root_cause, summary
from opferry.compat.patching import holding
from opferry.compat.shapes import quick_floor_division
from opferry.compat.tracing import as_onnx_export
from opferry.exporter.capture import dynamic_sizes
from opferry.exporter.capture.control_flow.capturing import sides_taken
from opferry.exporter.capture.control_flow.plan import Plan
from opferry.exporter.capture.failures import explain_capture
from opferry.exporter.capture.given_programs import adopted
from opferry.exporter.capture.gradients import NoDerivative
from opferry.exporter.capture.stateful.exporting import capture_with_state
from opferry.exporter.capture.trace import blockers, capture
from opferry.exporter.checking.eager import run_eager
from opferry.exporter.checking.inputs.other_sizes import OtherSizes
from opferry.exporter.checking.steps import check_steps
from opferry.exporter.checking.subject import Subject, no_kernel
from opferry.exporter.checking.tolerance import Tolerance
from opferry.exporter.checking.verification import Checker, check_export
from opferry.exporter.convert.decompose import decompose
from opferry.exporter.convert.gaps import RuleError
from opferry.exporter.convert.translate import translate
from opferry.exporter.diagnostics import advice
from opferry.exporter.diagnostics.origin import Origin, is_from_a_rule, origin_of
from opferry.exporter.diagnostics.progress import Begin, progress
from opferry.exporter.integrations.transformers_caches import caches_as_tensors, names_with_caches
from opferry.exporter.passes.naming import add_defaults, give_names, name_state
from opferry.exporter.passes.opsets import OpsetError
from opferry.exporter.passes.order import passes_for
from opferry.exporter.passes.size_conditions import enforce_assumptions
from opferry.exporter.program.assumptions import assumptions_of
from opferry.exporter.program.onnx_program import FALLBACK_KEY, Program
from opferry.exporter.registry import load_rules
from opferry.exporter.request.old_exporter import in_mode
from opferry.exporter.request.options import Request
from opferry.exporter.saving import unpassable_types, weights_kept_apart
from opferry.exporter.state.calling import initialise_lazy_layers
from opferry.exporter.state.preserving import CALLED
from opferry.ort.missing_kernels import nodes_without_kernel

#: Held while anything of PyTorch's, onnxscript's or the model's is patched.
LOCK = threading.RLock()
#: The ways of capturing, in order. Sizes can always be taken as the example has them, and that be
#: enforced. So the second way is tried if a side of a branch on sizes cannot be exported.
_WAYS: tuple[Callable[[], Plan], ...] = (Plan, functools.partial(Plan, branches_on_sizes=False))
MORE_MAY_FOLLOW = "Operators are translated once capture succeeds, so more findings may follow."


@dataclass
class Outcome:
    """What one export came to."""

    report: Report = field(default_factory=Report)
    program: Program | None = None  # With findings, it serves only to find more of them.
    fell_back: list[Origin] = field(default_factory=list)


def run_pipeline(
    request: Request, tolerance: Tolerance | None, notes_unreached: bool = False
) -> Outcome:
    """Export, and check too unless there is no ``tolerance``."""
    outcomes: list[Outcome] = []
    with (
        LOCK,
        in_mode(request.model, request.options["training"]),
        _rare_garbage_collection(),
        quick_floor_division(),
        holding(CALLED, set()),
        caches_as_tensors(request) as request,
        progress(request.options["verbose"]) as begin,
    ):
        load_rules()
        if isinstance(request.model, torch.nn.Module):
            initialise_lazy_layers(request.model, request.inputs)
        for plan in (way() for way in _WAYS):
            if outcomes:
                why = outcomes[0].report.findings[0].message
                plan.setbacks[None] = f"The export with branches on sizes failed: {why}"
                begin("A branch on sizes failed. Starting again, with the example's sides.")
            outcomes.append(_export(request, tolerance, plan, begin, notes_unreached))
            stages = {finding.stage for finding in outcomes[-1].report.findings}
            if not stages or "mismatch" in stages or plan.has_state or not plan.size_branches:
                break
        outcome = outcomes[-1] if outcomes[-1].report.ok else outcomes[0]
        report = outcome.report
        report.findings = list(dict.fromkeys(report.findings))
        report.notes = list(dict.fromkeys(report.notes))
        begin(f"Done. Findings: {len(report.findings)}.")
    return outcome


@contextlib.contextmanager
def _rare_garbage_collection() -> Iterator[None]:
    """Tracing makes millions of objects that last. Searching them takes a fifth of the time."""
    young, *older = gc.get_threshold()
    gc.set_threshold(young * 30, *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


def _export(
    request: Request, tolerance: Tolerance | None, plan: Plan, begin: Begin, notes_unreached: bool
) -> Outcome:
    outcome = Outcome()
    report = outcome.report
    with dynamic_sizes.watch_freezing() as places:
        begin("Capturing the model with torch.export.")
        try:
            captured, request, memory, has_size_cache = capture_with_state(
                request, plan, lambda wanted: _capture(wanted, plan, report), report
            )
            if captured is None:
                return outcome
            report.notes += map(Caution, assumptions_of(captured).cautions)
            begin("Converting PyTorch operators to ONNX nodes.")
            program = outcome.program = _convert(captured, request, outcome, places)
            if program is not None:
                begin("Running the graph passes.")
                _finish(program, request, report)
                name_state(program.model, memory)
                enforce_assumptions(program.exported_program, program.model, report)
        except Exception as error:
            program = outcome.program = None
            report.findings.append(_unexpected(error))
    if program is not None and tolerance is not None:
        begin("Checking the result in ONNX Runtime against PyTorch.")
        checker = Checker(request.model, Subject(program), tolerance, capture_again)
        sizes = OtherSizes(request, program.exported_program)
        with contextlib.closing(checker.subject):
            checked = check_export(checker, request, sizes, has_size_cache)
            if checked.ok and memory:
                steps = [request.inputs] * len(memory.results)
                checked.findings += check_steps(checker, memory, steps).findings
        report.findings += checked.findings
        report.notes += checked.notes
        report.steps = checked.steps
        if notes_unreached and report.ok:
            report.notes += _unreached(request, program, sizes)
    if program is not None and memory:
        add_defaults(program.model, memory)
    if not report.ok:
        report.notes += (*plan.setbacks.values(), *plan.unrolled.values())
    return outcome


def capture_again(request: Request) -> ExportedProgram:
    """The model's graph for these very inputs, in which the check locates a mismatch."""
    return request.model if isinstance(request.model, ExportedProgram) else capture(request)


def _unreached(request: Request, program: Program, sizes: OtherSizes) -> list[str]:
    """Name the sides of branches that were captured like the rest, but never compared."""
    branches = assumptions_of(program.exported_program).branches
    calls = (*sizes.inputs(), *request.examples) if branches else ()
    taken = sides_taken(lambda: [run_eager(request.model, inputs) for inputs in calls])
    sides = (side for side in itertools.product(branches, (True, False)) if side not in taken)
    missed = [f"the {str(side).lower()} side of the branch at {site}" for site, side in sides]
    fix = "To check that too, pass inputs that reach it in examples=."
    return [f"No input reached {', '.join(missed)}. {fix}"] if missed else []


def _capture(request: Request, plan: Plan, report: Report) -> ExportedProgram | None:
    if isinstance(request.model, ExportedProgram):
        return adopted(request.model)
    try:
        return capture(request, plan)
    except NoDerivative as error:
        report.findings.append(error.finding)
        return None
    except Exception as error:
        eager = run_eager(request.model, request.inputs)
        if eager.error or eager.wrong_shapes:
            report.findings += eager.wrong_shapes or [eager.failure("capture")]
            return None
        findings = list(map(explain_capture, blockers(request, plan)))
        first = explain_capture(error)
        if all(first.source != each.source for each in findings):
            findings.insert(0, first)
        report.findings += findings
        report.notes.append(MORE_MAY_FOLLOW)
        return None


@as_onnx_export()
def _convert(
    captured: ExportedProgram, request: Request, outcome: Outcome, places: dict[int, Origin]
) -> Program | None:
    report = outcome.report
    decomposed, failures = decompose(captured, request)
    report.findings += dynamic_sizes.frozen_sizes(decomposed, request, places)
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
    dynamic_sizes.pin_frozen_sizes(model)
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
    give_names(program, request, names_with_caches(program))
    report.notes += unpassable_types(model)


def _unexpected(error: Exception) -> Finding:
    cause = root_cause(error)
    if isinstance(error, OpsetError):
        message, fix = one_line(error), advice.OTHER_OPSET
    elif isinstance(cause, KeyError) and cause.args and isinstance(cause.args[0], torch.dtype):
        message, fix = f"ONNX has no type for {cause.args[0]}.", "Compute in another type."
    elif is_from_a_rule(cause):
        message, fix = f"opferry's own graph pass raised {summary(cause)}", advice.OUR_BUG
    else:
        message, fix = summary(cause), advice.BAD_NODE
    return Finding("translate", "", "", message, fix, error)
