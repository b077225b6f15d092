"""Export one model one way, and hold the file against eager PyTorch in plain ONNX Runtime.

Nothing here uses opferry's own check to decide that a result is right.
"""

import operator
import re
import tempfile
import traceback
from pathlib import Path

import onnxruntime
import torch
from exporting import as_real, flat_tensors
from opinfo_verdicts import Verdict

import opferry

TOLERANCE = 1e-3


def with_opferry(case, path, names):
    options = {"stateful": True} if case.stateful else {}
    shapes = (case.dynamic_axes(),)
    opferry.export(
        case.module(), case.example, path, input_names=names, dynamic_shapes=shapes, **options
    )


def with_stock(case, path, names):
    shapes = (case.dynamic_axes(),)
    torch.onnx.export(
        case.module(), case.example, path, input_names=names, dynamic_shapes=shapes, verbose=False
    )


def with_torchscript(case, path, names):
    axes = dict(zip(names, case.dynamic_axes(), strict=True))
    torch.onnx.export(
        case.module(), case.example, path, input_names=names, dynamic_axes=axes, dynamo=False
    )


EXPORTERS = {"opferry": with_opferry, "stock": with_stock, "torchscript": with_torchscript}


def judge(entry, mode, verbose=False):
    # A model of its own gives the reference, since a call or an export may change a model's state.
    reference, case = entry.build(), entry.build()
    calls = {"example": reference.example, "second size": reference.second}
    with torch.no_grad():
        expected = {name: flat_tensors(reference.module()(*calls[name])) for name in calls}
    names = [f"input{number}" for number in range(len(case.example))]
    result, stage = "refused", ""
    try:
        with tempfile.TemporaryDirectory() as folder:
            path = str(Path(folder, "model.onnx"))
            EXPORTERS[mode](case, path, names)
            result, stage = "fails", "load"
            run = runner(path, entry.build().module())
        for stage, inputs in {"example": case.example, "second size": case.second}.items():
            got = run(dict(zip(names, inputs, strict=True)))
            if detail := difference(got, expected[stage]):
                return Verdict("wrong", stage, detail)
    except Exception as error:
        if verbose:
            traceback.print_exc()
        return Verdict(result, stage, reason(error))
    return Verdict("right")


def session_of(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options)


def runner(path, module):
    """Runs the file with no plugin. What a call gives as ``next_state`` goes into the next one."""
    session = session_of(path)
    wanted = [
        each.name for each in (*session.get_inputs(), *session.get_overridable_initializers())
    ]
    outputs = [each.name for each in session.get_outputs()]
    state = {
        name: operator.attrgetter(name.removeprefix("state."))(module)
        for name in wanted
        if name.startswith("state.")
    }

    def run(inputs):
        feeds = {name: as_real((inputs | state)[name]).contiguous().numpy() for name in wanted}
        results = dict(zip(outputs, map(torch.as_tensor, session.run(None, feeds)), strict=True))
        for name in [name for name in outputs if name.startswith("next_state.")]:
            state[name.removeprefix("next_")] = results.pop(name)
        return list(results.values())

    return run


def difference(got, expected):
    if len(got) != len(expected):
        return f"The file has {len(got)} outputs, not {len(expected)}."
    for number, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            ours, theirs = (f"{each.dtype} {list(each.shape)}" for each in (ours, theirs))
            return f"Output {number} is {ours}, not {theirs}."
        close = ours == theirs
        if theirs.is_floating_point():
            scale = theirs[theirs.isfinite()].abs().mean().nan_to_num().item()
            close = torch.isclose(ours, theirs, TOLERANCE, TOLERANCE * scale, equal_nan=True)
        if not close.all():
            return f"In output {number}, {(~close).sum()} of {close.numel()} values differ."
    return ""


def reason(error):
    """The first line of the error's cause, without the folders of this machine."""
    if isinstance(error, opferry.ExportError):
        text = error.report.findings[0].message
    else:
        while error.__cause__:
            error = error.__cause__
        text = str(error).strip() or type(error).__name__
    text = re.sub(r"(?<![\w):/])(/[\w.+-]+){2,}/| at 0x[0-9a-f]+", "", text.splitlines()[0])
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : | Please feel free.*", "", text)
    return text if len(text) <= 200 else text[:197] + "..."
