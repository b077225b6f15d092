"""Compare an exported model with eager PyTorch on sets of inputs."""

import itertools

import torch
from torch.utils import _pytree as pytree

from opferry.exporter import advice
from opferry.exporter.checking.eager import EagerRun, run_eager
from opferry.exporter.checking.locate import Investigation, unlocated
from opferry.exporter.checking.resize import Resizer
from opferry.exporter.checking.subject import Subject, as_tensor
from opferry.exporter.checking.tolerance import Tolerance
from opferry.exporter.report import Caution, Report, one_line
from opferry.exporter.request import Inputs, Model, Request


def check_inputs(model: Model, subject: Subject, inputs: Inputs, tolerance: Tolerance) -> Report:
    eager = run_eager(model, inputs)
    if eager.error:
        return Report(eager.wrong_shapes or [eager.failure("run")])
    return _compare(model, subject, inputs, eager, tolerance)


def check_export(request: Request, program: torch.onnx.ONNXProgram, tolerance: Tolerance) -> Report:
    """On the example, and where sizes are dynamic, on other sizes that PyTorch accepts."""
    subject = Subject(program)
    report = check_inputs(request.model, subject, request.inputs, tolerance)
    resizer = Resizer(program.exported_program, request)  # type: ignore[arg-type]
    if not report.ok or not resizer.example:
        return report

    def try_size(inputs: Inputs, fix: str | None = None) -> bool:
        eager = run_eager(request.model, inputs)
        if eager.error:
            return False
        other = _compare(request.model, subject, inputs, eager, tolerance)
        shapes = [
            list(leaf.shape) for leaf in pytree.tree_leaves(tuple(inputs)) if torch.is_tensor(leaf)
        ]
        prefix = f"With input sizes {', '.join(map(str, shapes[:4]))}: "
        report.findings += [finding.prefixed(prefix, fix) for finding in other.findings]
        report.steps = other.steps if other.findings else report.steps
        return True

    if not any(map(try_size, resizer.others())):
        report.notes.append(
            Caution("No other size was checked, as PyTorch refused each. Give opferry.verify one.")
        )
    for inputs in itertools.chain(resizer.beyond_traced_ranges(), resizer.against_assumptions()):
        if report.ok:
            try_size(inputs, advice.SIZE_IN_PYTHON)
    return report


def _compare(
    model: Model, subject: Subject, inputs: Inputs, eager: EagerRun, tolerance: Tolerance
) -> Report:
    if eager.wrong_shapes:
        return Report(eager.wrong_shapes)
    feeds = subject.feeds(inputs)
    try:
        subject.load()
    except Exception as error:
        return Report(subject.explain("load", error))
    try:
        got = subject.run(feeds)
    except Exception as error:
        return Report(subject.explain("run", error))
    expected = [as_tensor(leaf) for leaf in subject.outputs_among(eager.leaves)]
    if tolerance.accepts_all(got, expected):
        return Report()
    try:
        with torch.random.fork_rng(devices=[]):
            return Investigation(model, subject, inputs, tolerance).conclude(got, expected)
    except Exception as error:
        finding = unlocated(got, expected, tolerance, advice.NOT_LOCATED)
        return Report([finding], [f"The search for the operator failed: {one_line(error)}"])
