"""capture -> lower -> translate -> rewrite, with a finding for whatever stands in the way."""

from dataclasses import dataclass, field

import torch
from torch.onnx._internal.exporter import _dynamic_shapes, _flags, _ir_passes

from opferry.exporter.capture import capture
from opferry.exporter.lower import lower
from opferry.exporter.lowerings._registry import load_families
from opferry.exporter.origin import origin_of
from opferry.exporter.program import FALLBACK_KEY, Program
from opferry.exporter.report import Finding, Report
from opferry.exporter.request import Request
from opferry.exporter.rewrite import rewrite
from opferry.exporter.translate import translate


@dataclass
class Outcome:
    program: Program | None = None  # None if no model can run.
    report: Report = field(default_factory=Report)


@_flags.set_onnx_exporting_flag
def build(request: Request) -> Outcome:
    load_families()
    outcome = Outcome()
    model = request.model
    if isinstance(model, torch.nn.Module):
        model = capture(model, request.inputs, request.dynamic_shapes, request.translations)
    lowered, failures = lower(model, request)
    onnx_model, gaps = translate(lowered, request)
    for gap in gaps:
        if gap.refusal or not request.fallback:
            error = gap.error or failures.get(gap.node.target)
            text = f"{gap.node.target}: {error!r} {gap.refusal!r}"
            outcome.report.findings.append(
                Finding("translate", *origin_of(gap.node), text, "", error)
            )
    if outcome.report.findings:
        return outcome
    rewrite(onnx_model, request)
    if request.fallback:
        onnx_model.metadata_props[FALLBACK_KEY] = "1"
    outcome.program = _named(Program(onnx_model, lowered), request)
    return outcome


def _named(program: Program, request: Request) -> Program:
    _ir_passes.rename_inputs(program.model, request.options["input_names"] or ())
    _ir_passes.rename_outputs(program.model, request.options["output_names"] or ())
    if _dynamic_shapes.convert_str_to_export_dim(request.dynamic_shapes)[1]:
        program._rename_dynamic_axes(request.dynamic_shapes)
    return program
