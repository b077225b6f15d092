"""What a model may take and return, and what else ``export`` accepts."""

import dataclasses
import enum

import pytest
import torch
from exporting import Function
from findings import only
from onnxscript import opset18 as op

import opferry

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = torch.randn(5, 3, generator=torch.Generator().manual_seed(0))
N = {0: "n"}


def interface(program):
    return {value.name: str(value.shape) for value in program.model.graph.inputs}


class Pooling(enum.Enum):
    SUM = 1


@dataclasses.dataclass(frozen=True, slots=True)
class Extra:
    shift: torch.Tensor


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    mask: torch.Tensor | None
    extras: list[Extra]
    pooling: Pooling = Pooling.SUM

    def __post_init__(self):
        self.x = self.x * 2


class Pool(torch.nn.Module):
    def forward(self, batch, bias=None):
        @dataclasses.dataclass
        class Inner:
            total: torch.Tensor

        assert batch.pooling is Pooling.SUM and batch.mask is None and bias is None
        y = batch.x + batch.extras[0].shift
        return Result(y, None, Inner(y.sum(0)))


@dataclasses.dataclass
class Result:
    rows: torch.Tensor
    attention: torch.Tensor | None
    inner: object


@pytest.mark.parametrize(
    "options",
    [
        {"dynamic_shapes": ([N, [[None]]], None)},
        {"dynamic_shapes": {"batch": {"x": N}, "bias": None}},
        {"dynamic_shapes": ([N, None, [Extra(None)], None], None)},
        {"input_names": ["batch_x"], "dynamic_axes": {"batch_x": N}},
    ],
)
def test_dataclasses_and_none_among_arguments_and_results(options):
    program = opferry.export(Pool(), (Batch(X, None, [Extra(X[0])]), None), **options)
    assert interface(program) == {"batch_x": "[n,3]", "batch_extras_0_shift": "[3]"}
    other = Batch(X[:2], None, [Extra(X[4])])
    expected = 2 * X[:2] + X[4]
    torch.testing.assert_close(program(other, None), (expected, expected.sum(0)))
    assert opferry.verify(Pool(), program.model_proto, (other,)).ok


class Merge(torch.nn.Module):
    def forward(self, x, bias=None, extra=None, power=1, gain=None):
        return (x if bias is None else x + bias) ** power * extra["scale"] - gain


def test_dynamic_axes_find_their_inputs_among_optional_and_dict_arguments():
    axes = {"y": N, "g": [0], "x": N}
    kwargs = {"gain": X[:, :1], "power": 2, "extra": {"scale": X[0]}}
    names = {"input_names": ["x", "s", "g"], "output_names": ["y"]}
    program = opferry.export(Merge(), (X,), kwargs=kwargs, dynamic_axes=axes, **names)
    assert interface(program) == {"x": "[n,3]", "s": "[3]", "g": "[n,1]"}
    (got,) = program(X[:2], gain=X[:2, 1:2], power=2, extra={"scale": X[1]})
    torch.testing.assert_close(got, X[:2] ** 2 * X[1] - X[:2, 1:2])


def test_dynamic_axes_that_fit_nothing():
    with pytest.warns(UserWarning, match=r"name no input or output.*'inptu'"):
        opferry.export(torch.nn.ReLU(), X, dynamic_axes={"inptu": N})
    with pytest.raises(ValueError, match=r"axes \[2\], but its shape is \[5, 3\]"):
        opferry.export(torch.nn.ReLU(), X, dynamic_axes={"input": [2]})


def test_an_exportable_module_brings_its_own_example():
    class Twice(torch.onnx.ExportableModule):
        def forward(self, x):
            return x * 2

        def example_arguments(self):
            return (), {"x": X}

        def input_names(self):
            return ["rows"]

        def dynamic_shapes(self):
            return {"x": N}

    program = opferry.export(Twice())
    assert interface(program) == {"rows": "[n,3]"}
    torch.testing.assert_close(program(X[:2])[0], X[:2] * 2)


class Scaled(torch.nn.Module):
    def forward(self, x, *, scale):
        return x.floor() * scale


def test_examples_are_checked():
    table = {torch.ops.aten.floor.default: lambda x: op.Min(op.Floor(x), 1000.0)}
    options = {"kwargs": {"scale": 2}, "custom_translation_table": table}

    def diagnose(*examples):
        return opferry.diagnose(Scaled(), X.abs(), examples=examples, **options)

    assert diagnose(X.abs() + 1, (X.abs(), {"scale": 2})).ok
    finding = only(diagnose((X.abs(),), (X * 1e4,)))
    assert finding.operator == "torch.Tensor.floor" and "examples[1]" in finding.message
    assert "constant 2" in only(diagnose((X.abs(), {"scale": 3}))).message
    assert "takes 1 inputs" in only(diagnose((X, X, {"scale": 2}))).message
    assert only(diagnose(X[:2])).stage == "run"
    with pytest.raises(TypeError, match="list of argument tuples"):
        opferry.export(Scaled(), X, examples=X)


class Noisy(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.dropout(x, 0.5, self.training)


def test_training_mode_is_pointed_out_only_where_it_matters():
    for model in (Noisy(), torch.nn.BatchNorm1d(3), torch.nn.Sequential(torch.nn.Dropout())):
        with pytest.warns(UserWarning, match="training mode"):
            opferry.diagnose(model, X, check=False)
    opferry.export(torch.nn.Sequential(torch.nn.Linear(3, 3), Noisy().eval()), X)


def test_optimizing_again_does_not_spoil_a_checked_export():
    program = opferry.export(Function(lambda x: (x + 1e-9).log()), X.abs())
    program.optimize()
    torch.testing.assert_close(program(X * 0)[0], torch.full((5, 3), 1e-9).log())
