"""``export``, ``diagnose`` and ``verify``."""

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from opferry.comparing.report import Caution, ExportError, Report
from opferry.compat.operators import pytree
from opferry.exporter.checking.steps import has_state, verify_steps
from opferry.exporter.checking.subject import Subject
from opferry.exporter.checking.tolerance import Tolerance
from opferry.exporter.checking.verification import Checker
from opferry.exporter.pipeline import LOCK, capture_again, run_pipeline
from opferry.exporter.request.old_exporter import by_name
from opferry.exporter.request.options import Inputs, Model, as_inputs, as_model, read_request
from opferry.exporter.request.structures import register_dataclasses
from opferry.exporter.saving import save
from opferry.graph.writing import require_writable


def export(
    model: Model,
    args: Any = (),
    f: Any = None,
    *old_exporter_options: Any,
    fallback: bool = False,
    native: bool = False,
    check: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    examples: Sequence[Any] = (),
    exact: bool = True,
    stateful: bool = False,
    **torch_onnx_export_options: Any,
) -> torch.onnx.ONNXProgram:
    """Export to ONNX, and check in ONNX Runtime that the result gives PyTorch's numbers.

    Neither the model nor the inputs are changed.

    :param model: A ``torch.nn.Module`` or a ``torch.export.ExportedProgram``.
    :param args: The example inputs: a tensor, or a tuple of arguments.
    :param f: Where to save the model. It is written only on success.
    :param old_exporter_options: ``export_params``, ``verbose`` and so on, in the order in which the
        TorchScript exporter took them. They imply ``dynamo=False``.
    :param fallback: Let PyTorch run the operators that have no standard translation. The file then
        needs ``opferry.InferenceSession(f, allow_torch=True)``; a warning names the operators.
    :param native: Use the native kernels. The file then needs :func:`library_path` registered.
    :param check: Compare with PyTorch on the example, and on another size if sizes are dynamic.
    :param rtol: The check's relative tolerance. :doc:`/checking` gives the defaults.
    :param atol: The check's absolute tolerance.
    :param examples: More tuples of arguments for the check, such as one for each branch.
    :param exact: ``False`` drops the guards that keep NaN and the digits of very long sums.
    :param stateful: Export what the model remembers between calls as inputs ``state.<name>`` and
        outputs ``next_state.<name>``.
    :param torch_onnx_export_options: As for ``torch.onnx.export``: ``kwargs``, ``dynamic_shapes``,
        ``custom_translation_table``, ``opset_version``, ``input_names`` and so on.
    :return: A ``torch.onnx.ONNXProgram``. Call it with tensors to run the model in ONNX Runtime,
        or read the ONNX model from its ``model_proto``.
    :raises ExportError: If the model cannot be exported, or gives different numbers in ONNX
        Runtime. Its ``report`` lists each problem, with the line of code and a fix.
    :raises TypeError: If ``model`` is not a model, or an option is unknown.
    :raises ValueError: If an option has an invalid value.
    :raises OSError: If ``f`` cannot be written.
    """
    ours = {"fallback": fallback, "native": native, "exact": exact, "stateful": stateful}
    theirs = by_name(old_exporter_options, torch_onnx_export_options)
    request = read_request(model, args, examples=examples, **ours, **theirs)
    tolerance = Tolerance(rtol, atol)
    require_writable(f)
    outcome = run_pipeline(request, tolerance if check else None)
    report = outcome.report
    if outcome.program is None or not report.ok:
        raise ExportError(report) from report.findings[0].exception
    remarks: list[str] = [note for note in report.notes if isinstance(note, Caution)]
    if outcome.fell_back:
        places = (" at ".join(filter(None, called)) for called in dict.fromkeys(outcome.fell_back))
        remarks.append(
            f"These operators fall back to PyTorch: {', '.join(places)}. "
            "Run the model with opferry.InferenceSession(model, allow_torch=True)."
        )
    for remark in remarks:
        warnings.warn(str(remark), stacklevel=2)
    if f is not None:
        save(outcome.program, f, request.options)
    return outcome.program


def diagnose(model: Model, args: Any = (), **export_options: Any) -> Report:
    """List every problem that stops a model from exporting correctly, without writing a file.

    :param model: A ``torch.nn.Module`` or a ``torch.export.ExportedProgram``.
    :param args: The example inputs: a tensor, or a tuple of arguments.
    :param export_options: Any option of :func:`export`.
    :return: A :class:`Report` with one :class:`Finding` for each problem. Print it to read them. A
        problem in the model is always a finding, and never an exception.
    :raises TypeError: If ``model`` is not a model, or an option is unknown.
    :raises ValueError: If an option has an invalid value.
    """
    export_options.pop("f", None)
    check = export_options.pop("check", True)
    tolerance = Tolerance(export_options.pop("rtol", None), export_options.pop("atol", None))
    request = read_request(model, args, **export_options)
    return run_pipeline(request, tolerance if check else None, notes_unreached=True).report


def verify(model: Model, exported: Any, more_args: tuple[Any, ...], tolerance: Tolerance) -> Report:
    """:func:`opferry.verify` with a PyTorch model as the reference."""
    model, subject = as_model(model), Subject(exported)
    register_dataclasses(more_args)
    tensors = sum(map(torch.is_tensor, pytree.tree_leaves(more_args)))
    is_one_call = len(more_args) > 1 and tensors == len(subject.input_names)
    calls = [as_inputs(args) for args in ([more_args] if is_one_call else more_args)]
    if subject.program is not None and subject.program.example_inputs:
        calls.insert(0, Inputs(*subject.program.example_inputs))
    if not calls:
        raise ValueError("A file holds no example inputs: pass them, as in verify(model, f, (x,)).")
    checker, report = Checker(model, subject, tolerance, capture_again), Report()
    with LOCK, contextlib.closing(subject):
        if has_state(subject) and isinstance(model, torch.nn.Module):
            return verify_steps(checker, calls)
        for result in map(checker.check, calls):
            report.notes += [note for note in result.notes if note not in report.notes]
            report.findings, report.steps = result.findings, result.steps or report.steps
            if not report.ok:
                break
    return report
