"""capture -> lower -> translate -> rewrite -> check, with a finding for whatever is in the way."""

import warnings
from dataclasses import dataclass, field

import torch
from torch.onnx._internal.exporter import _dynamic_shapes, _flags, _ir_passes

from opferry.exporter import advice, sizes
from opferry.exporter.capture import capture
from opferry.exporter.checking.check import check_export
from opferry.exporter.checking.eager import run_eager
from opferry.exporter.checking.subject import no_kernel
from opferry.exporter.checking.tolerance import Tolerance
from opferry.exporter.explain import explain_capture, explain_gap, watch_symbolic_methods
from opferry.exporter.lower import lower
from opferry.exporter.lowerings._registry import load_families
from opferry.exporter.origin import Origin, origin_of
from opferry.exporter.program import FALLBACK_KEY, Program
from opferry.exporter.report import Finding, Report, Stage, one_line, root_cause
from opferry.exporter.request import Request
from opferry.exporter.rewrite import OpsetError, rewrite
from opferry.exporter.translate import translate
from opferry.ort.missing_kernels import nodes_without_kernel

MORE_MAY_FOLLOW = "Capture stops at the first fault, so more may follow once it is fixed."


@dataclass
class Outcome:
    report: Report = field(default_factory=Report)
    program: Program | None = None  # With findings, it serves only to find more of them.
    fell_back: list[Origin] = field(default_factory=list)
    ignored_symbolics: list[Finding] = field(default_factory=list)


def run_pipeline(request: Request, tolerance: Tolerance | None) -> Outcome:
    """Export, and check too unless there is no ``tolerance``."""
    outcome = Outcome()
    load_families()
    with torch.random.fork_rng(devices=[]):
        _build(request, outcome)
    if outcome.program is not None and tolerance is not None:
        checked = check_export(request, outcome.program, tolerance)
        outcome.report.findings += checked.findings
        outcome.report.notes += checked.notes
        outcome.report.steps = checked.steps
    outcome.report.findings = list(dict.fromkeys(outcome.report.findings))
    return outcome


def _build(request: Request, outcome: Outcome) -> None:
    report, captured = outcome.report, request.model
    with sizes.watch_freezing() as places:
        if isinstance(captured, torch.nn.Module):
            try:
                with watch_symbolic_methods() as outcome.ignored_symbolics:
                    captured = _capture(captured, request)
            except Exception as error:
                eager = run_eager(request.model, request.inputs)
                cause = eager.failure("capture") if eager.error else explain_capture(error)
                report.findings += eager.wrong_shapes or [cause]
                report.notes.append(MORE_MAY_FOLLOW)
                return
        try:
            _convert(captured, request, outcome, places)
        except OpsetError as error:
            message = one_line(error)
            report.findings.append(Finding("translate", "", "", message, advice.OTHER_OPSET, error))
        except Exception as error:
            report.findings.append(_unexpected("translate", error))


def _capture(model: torch.nn.Module, request: Request) -> torch.export.ExportedProgram:
    shapes = request.dynamic_shapes
    try:
        return capture(model, request.inputs, shapes, request.translations)
    except ValueError as error:
        if "inferred a static shape" not in str(error):
            raise
    return capture(model, request.inputs, sizes.relaxed(shapes), request.translations)


@_flags.set_onnx_exporting_flag
def _convert(
    captured: torch.export.ExportedProgram,
    request: Request,
    outcome: Outcome,
    places: dict[int, Origin],
) -> None:
    findings = outcome.report.findings
    lowered, failures = lower(captured, request)
    findings += sizes.frozen_sizes(lowered, request, places)
    model, gaps = translate(lowered, request)
    for gap in gaps:
        if gap.refusal or not request.fallback:
            findings.append(explain_gap(gap, failures.get(gap.node.target)))
        else:
            outcome.fell_back.append(origin_of(gap.node))
    if not model.graph.outputs:
        findings.append(
            Finding("capture", "", "", "The model returns no tensor.", advice.NO_OUTPUT)
        )
    if any(gap.refusal for gap in gaps) or not model.graph.outputs:
        return
    sizes.pin_frozen_sizes(model)
    rewrite(model, request)
    if request.fallback:
        model.metadata_props[FALLBACK_KEY] = "1"
    elif gaps:
        # The check runs fallback nodes in our session, which would hide these.
        findings += map(no_kernel, nodes_without_kernel(model))
    program = Program(model, lowered)
    _ir_passes.rename_inputs(model, request.options["input_names"] or ())
    _ir_passes.rename_outputs(model, request.options["output_names"] or ())
    if _dynamic_shapes.convert_str_to_export_dim(request.dynamic_shapes)[1]:
        with warnings.catch_warnings():
            # PyTorch warns of two names for one size even when they are the same name.
            warnings.filterwarnings("ignore", r".*axis name: (.+) will not .* axis: \1\.$")
            program._rename_dynamic_axes(request.dynamic_shapes)
    outcome.program = program


def _unexpected(stage: Stage, error: Exception) -> Finding:
    cause = root_cause(error)
    if isinstance(cause, KeyError) and cause.args and isinstance(cause.args[0], torch.dtype):
        message = f"ONNX has no type for {cause.args[0]}."
        return Finding(stage, "", "", message, "Compute in another type.", error)
    message = f"{type(cause).__name__}: {one_line(cause)}"
    return Finding(stage, "", "", message, advice.BAD_NODE, error)
