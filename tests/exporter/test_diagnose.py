import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import torch
from exporting import Function
from findings import line_of, only
from onnxscript import opset18 as op
from torch.export import Dim

import opferry
from opferry.exporter.diagnostics import advice

X = torch.rand(5, 3, generator=torch.Generator().manual_seed(0))
ROWS = {"dynamic_shapes": (({0: "rows"},),)}


def diagnose(function, *inputs, **options):
    return opferry.diagnose(Function(function), inputs or (X,), **options)


def four_blockers(x):
    a = torch.special.bessel_j0(x)
    b = torch.special.airy_ai(a)
    c = torch.linalg.eigvals(b[:3]).abs()
    return torch.special.legendre_polynomial_p(c, 3)


def test_every_blocker_is_listed_with_its_own_line():
    report = diagnose(four_blockers)
    names = ["bessel_j0", "airy_ai", "eigvals", "legendre_polynomial_p"]
    assert not report.ok
    assert [f.operator.rpartition(".")[2] for f in report.findings] == names
    assert [f.source for f in report.findings] == [line_of(four_blockers, n) for n in names]
    assert {f.stage for f in report.findings} == {"translate"}
    assert len(str(report).splitlines()) <= 1 + 4 * 5


def test_the_advice_for_a_missing_translation_works():
    assert "fallback=True" in only(diagnose(torch.special.bessel_j0)).advice
    assert diagnose(four_blockers, fallback=True).ok


def test_the_table_key_in_the_advice_is_the_one_to_use():
    def function(x):
        return torch.special.chebyshev_polynomial_t(x, 1)

    key = re.search(r"\{torch\.ops\.aten\.(\w+)\.(\w+):", only(diagnose(function)).advice)
    overload = getattr(getattr(torch.ops.aten, key[1]), key[2])
    assert diagnose(function, custom_translation_table={overload: lambda x, n: x}).ok


def test_blockers_of_different_stages_come_in_one_run():
    def function(x):
        y = torch.special.airy_ai(x) * int(x.shape[0] * 1.0)
        return y.flatten()[:15].reshape(15), x.reshape(15)

    assert {f.stage for f in diagnose(function, **ROWS).findings} == {"capture", "translate"}


def test_a_missing_kernel_is_listed_beside_a_missing_translation():
    def function(x):
        y = torch.special.airy_ai(x)
        return torch.nn.functional.conv1d(y.double()[None], y.double()[None])

    report = diagnose(function)
    assert [f.stage for f in report.findings] == ["translate", "load"]
    assert report.findings[1].source == line_of(function, "conv1d")


def test_a_sound_model_has_no_findings():
    report = diagnose(torch.sin, **ROWS)
    assert report.ok and report.findings == [] and str(report) == "No findings."


def assignment(cost):
    _, columns = scipy.optimize.linear_sum_assignment(cost.detach().numpy())
    return torch.from_numpy(columns)


def branch(x):
    return x.softmax(int(x.max()))


_library = torch.library.Library("test_diagnose", "DEF")
_library.define("opaque(Tensor x) -> Tensor")
_library.impl("opaque", lambda x: x + 1, "CPU")


def extension(x):
    return torch.ops.test_diagnose.opaque(x)


@pytest.mark.parametrize(
    ("function", "line", "said", "fix"),
    [
        (assignment, "linear_sum", "SciPy", "custom_op"),
        (branch, "softmax", "plain Python number", "custom_op"),
        (extension, "opaque", "fake kernel", "shape="),
    ],
)
def test_capture_failures_are_explained(function, line, said, fix, capfd):
    report = diagnose(function, verbose=False)
    finding = only(report)
    assert (finding.stage, finding.source) == ("capture", line_of(function, line))
    assert said in finding.message and fix in finding.advice
    assert isinstance(finding.exception, Exception)
    assert "more findings may follow" in str(report)
    assert capfd.readouterr() == ("", "")


def three_blockers(x):
    columns, names = assignment(x), []
    if x.sum() > 0:
        names.append("positive")
        x = extension(x)
    return x[columns] * len(names)


def test_every_blocker_of_capture_is_listed():
    sources = [finding.source for finding in diagnose(three_blockers).findings]
    lines = [(assignment, "linear_sum"), (extension, "opaque"), (three_blockers, "if x.sum()")]
    assert sources == [line_of(*each) for each in lines]


def test_a_blocker_in_a_package_has_both_lines_and_advice_that_edits_no_package():
    def function(x):
        return torch.from_numpy(scipy.linalg.expm(x[:3]))

    finding = only(diagnose(function))
    assert finding.source == line_of(function, "expm")
    assert re.search(r"It happens in scipy/\S+\.py:\d+", finding.message)
    assert finding.advice == advice.IN_A_PACKAGE
    wrapped = opferry.custom_op("test_diagnose_advice::expm", shape=lambda x: x.new_empty(3, 3))(
        _expm
    )
    assert diagnose(wrapped, fallback=True).ok


def _expm(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(scipy.linalg.expm(x[:3]))


def test_the_advice_for_an_extension_works():
    @opferry.custom_op("test_diagnose_advice::wrapped", onnx=lambda x: op.Add(x, 1.0))
    def wrapped(x: torch.Tensor) -> torch.Tensor:
        return extension(x)

    assert diagnose(wrapped).ok


def through_numpy(x):
    return x + torch.from_numpy(np.linspace(0, 1, x.shape[0], dtype="float32"))[:, None]


def fixed_shape(x):
    y = x + 1
    return y.reshape(15)


@pytest.mark.parametrize("dim", ["rows", Dim("rows"), Dim.DYNAMIC])
@pytest.mark.parametrize(
    ("function", "line"), [(through_numpy, "linspace"), (fixed_shape, "reshape")]
)
def test_a_frozen_size_is_traced_to_its_line(function, line, dim):
    finding = only(diagnose(function, dynamic_shapes=(({0: dim},),)))
    assert (finding.stage, finding.source) == ("capture", line_of(function, line))
    assert "frozen" in finding.message and "axis 0" in finding.message


def test_a_range_may_step_by_the_inverse_of_a_size():
    assert diagnose(lambda x: torch.arange(0, 1, 1 / x.shape[0]), **ROWS).ok


def test_an_automatic_size_may_freeze():
    program = opferry.export(Function(fixed_shape), (X,), dynamic_shapes=(({0: Dim.AUTO},),))
    assert program.model.graph.inputs[0].shape == [5, 3]


@pytest.mark.parametrize(
    ("stage", "translation"),
    [
        ("translate", lambda x: 1 / 0),
        ("translate", lambda x: None),
        ("load", lambda x: op.Add(x, op.Cast(x, to=7))),
        (
            "run",
            lambda x: op.Gather(x, op.Cast(op.Mul(op.ReduceSum(x, [1], keepdims=0), 99.0), to=7)),
        ),
    ],
)
def test_a_broken_translation_is_traced_to_its_line(stage, translation):
    def function(x):
        y = x + 1
        return torch.sin(y) * 2

    table = {torch.ops.aten.sin.default: translation}
    finding = only(diagnose(function, custom_translation_table=table))
    assert (finding.stage, finding.operator) == (stage, "torch.sin")
    assert finding.source == line_of(function, "sin") and finding.exception is not None


def test_a_model_that_fails_in_pytorch_gives_a_finding():
    def function(x):
        return x @ x

    finding = only(diagnose(function))
    assert "fails in PyTorch" in finding.message and finding.source == line_of(function, "@")


def test_a_report_keeps_user_text_as_text_and_survives_pickling():
    finding = opferry.Finding("run", "<b>", "a&b.py:1", "<script>alert(1)</script>", "<i>")
    report = opferry.Report([finding], ["<img>"])
    page = report._repr_html_()
    assert "<script>" not in page and "<img>" not in page and "&lt;script&gt;" in page
    assert pickle.loads(pickle.dumps(opferry.ExportError(report))).report == report


def test_every_tutorial_named_in_advice_exists():
    texts = [text for text in vars(advice).values() if isinstance(text, str)]
    texts += [advice.no_translation("x", can) for can in (True, False)]
    named = set(re.findall(r"examples_\w+/\w+\.py", " ".join(texts)))
    assert len(named) > 5
    assert [name for name in named if not (Path(__file__).parents[2] / name).exists()] == []


def test_numpy_that_strict_capture_reads_is_exported():
    assert diagnose(lambda x: torch.from_numpy(np.sin(x.numpy()))).ok
