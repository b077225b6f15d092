import io
import os

import onnx
import onnxruntime
import pytest
import torch
from exporting import Function, assert_exports, export, mostly_slow
from findings import only, scaled
from onnxscript import opset18 as op

import opferry

aten = torch.ops.aten
X = torch.rand(5, 3, generator=torch.Generator().manual_seed(0))
WRONG_SIN = {aten.sin.default: scaled("Sin", 2.0)}


def test_a_wrong_model_is_refused_and_the_old_file_stays(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(b"old")
    with pytest.raises(opferry.ExportError) as caught:
        opferry.export(Function(torch.sin), (X,), path, custom_translation_table=WRONG_SIN)
    assert only(caught.value.report).stage == "mismatch" and "torch.sin" in str(caught.value)
    assert os.listdir(tmp_path) == ["model.onnx"] and path.read_bytes() == b"old"


def test_a_failed_save_leaves_the_old_files(tmp_path, monkeypatch):
    path, model = tmp_path / "model.onnx", torch.nn.Linear(300, 3).eval()
    opferry.export(model, (torch.ones(1, 300),), path)
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}

    def disk_full(*args, **kwargs):
        raise OSError("No space left on device")

    monkeypatch.setattr(onnx, "save", disk_full)
    with pytest.raises(OSError, match="No space"):
        opferry.export(torch.nn.Linear(300, 4).eval(), (torch.ones(1, 300),), path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize("external_data", [True, False])
def test_a_saved_file_runs_in_plain_onnx_runtime(tmp_path, external_data):
    path, model, x = (
        tmp_path / "mon modèle.onnx",
        torch.nn.Linear(300, 3).eval(),
        torch.rand(2, 300),
    )
    options = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "batch"}}}
    opferry.export(model, x, path, external_data=external_data, **options)
    assert len(os.listdir(tmp_path)) == 1 + external_data
    x = torch.rand(7, 300)
    (y,) = onnxruntime.InferenceSession(path).run(["y"], {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), model(x))


def test_a_buffer_receives_the_model():
    buffer = io.BytesIO()
    opferry.export(Function(torch.sin), (X,), buffer)
    assert [node.op_type for node in onnx.load_from_string(buffer.getvalue()).graph.node] == ["Sin"]


def test_a_translation_that_holds_only_at_the_example_size_is_caught():
    table = {
        aten.mean.dim: lambda x, dim, keepdim=False: op.Div(op.ReduceSum(x, dim, keepdims=0), 5.0)
    }
    model = Function(lambda x: x.mean(0))
    opferry.export(model, (X,), custom_translation_table=table)
    with pytest.raises(opferry.ExportError, match=r"input sizes \[8, 3\]"):
        opferry.export(model, (X,), custom_translation_table=table, dynamic_shapes=(({0: "n"},),))


def test_the_other_size_respects_relations_between_sizes():
    n = torch.export.Dim("n", max=6)
    model = Function(lambda a, b: torch.cat([a, a]) + b)
    report = opferry.diagnose(model, (X, X.repeat(2, 1)), dynamic_shapes=(({0: n}, {0: 2 * n}),))
    assert report.ok and not report.notes


class Stateful(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.calls, self.seen = torch.nn.BatchNorm1d(3), 0, []
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.calls += 1
        self.seen.append(1)
        self.total.add_(x.sum(0))
        return self.norm(x.mul_(2)) + self.total + torch.rand(3)


@pytest.mark.filterwarnings("ignore:The model is in training mode")
@pytest.mark.parametrize("training", [False, True])
def test_the_model_the_inputs_and_the_random_state_are_left_alone(training):
    model, x = Stateful().train(training), X.clone()
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    random_state = torch.get_rng_state()
    opferry.diagnose(model, (x,), dynamic_shapes=({0: "n"},))
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)
    assert torch.equal(x, X) and torch.equal(torch.get_rng_state(), random_state)
    assert (model.calls, model.seen, model.training) == (0, [], training)


def test_a_model_that_plain_onnx_runtime_cannot_load_needs_the_fallback():
    model, x = torch.nn.Conv2d(2, 3, 3).double().eval(), torch.rand(1, 2, 6, 6).double()
    with pytest.raises(opferry.ExportError, match="Conv on float64"):
        opferry.export(model, (x,))
    with pytest.warns(RuntimeWarning, match="Conv"):
        torch.testing.assert_close(opferry.export(model, (x,), fallback=True)(x)[0], model(x))


def test_the_reader_is_told_what_fell_back():
    with pytest.warns(UserWarning, match="fall back to PyTorch: torch.special.airy_ai at"):
        opferry.export(Function(torch.special.airy_ai), (X,), fallback=True)


def test_the_readers_translation_wins_over_our_rule():
    table = {
        aten.var.correction: lambda x, dim=None, correction=None, keepdim=False: op.ReduceMax(
            x, keepdims=0
        )
    }
    program = export(torch.var, [X], custom_translation_table=table)
    assert [node.op_type for node in program.model.graph] == ["ReduceMax"]


@pytest.mark.parametrize(
    "options", [{"opset_version": v} for v in (17, 18, 21, 23)] + [{"optimize": False}]
)
def test_options_of_the_stock_exporter(options):
    program = opferry.export(Function(lambda x: x.sin().softmax(0) @ x.T), (X,), **options)
    assert program.model.opset_imports[""] == options.get("opset_version", 20)


def test_an_exported_program_is_exported_and_checked():
    shapes = (({0: torch.export.Dim.DYNAMIC},),)
    captured = torch.export.export(Function(lambda x: x.sin().var(0)), (X,), dynamic_shapes=shapes)
    torch.testing.assert_close(opferry.export(captured, (X,))(X[:3])[0], X[:3].sin().var(0))
    assert not opferry.diagnose(captured, (), custom_translation_table=WRONG_SIN).ok


def test_rules_reach_into_branches():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.var(0), lambda x: x.sum(0), (x,))

    assert_exports(function, lambda n, g: (torch.randn(n, 3, generator=g),), sizes=(2, 3, 4, 9))


def test_tiny_constants_survive_the_optimiser():
    def function(x):
        return (x.relu() + 1e-9).log(), (x * 1.000005 - x) * 1e6

    assert_exports(function, lambda n, g: (torch.randn(n, generator=g),), rtol=1e-5, atol=0)


def test_a_factor_of_one_leaves_no_node():
    x = torch.tensor([-0.0, 3.0, torch.nan])
    program = export(lambda x: (1.0 * (x * 1.0) / 1.0).sin(), (x,))
    assert [node.op_type for node in program.model.graph] == ["Sin"]


def test_float64_constants_keep_their_digits():
    def function(x):
        return x * 0.1 + 0.3, torch.add(x, x, alpha=0.1), x.clamp(0.1), torch.full_like(x, 0.1)

    assert_exports(
        function, lambda n, g: (torch.rand(n, generator=g).double(),), rtol=1e-15, atol=0
    )


@pytest.mark.parametrize(
    ("arguments", "options", "error", "said"),
    [
        ((torch.sin, (X,)), {}, TypeError, "torch.nn.Module"),
        ((Function(torch.sin), (X,)), {"opset": 18}, TypeError, "opset"),
        ((Function(torch.sin), (X,)), {"training": True}, TypeError, "TrainingMode"),
        ((Function(torch.sin), (X,), "no/such/folder.onnx"), {}, FileNotFoundError, "folder"),
        ((Function(torch.sin), (X,), "."), {}, IsADirectoryError, "folder"),
        ((torch.nn.ReLU(), (X, X)), {}, opferry.ExportError, "positional argument"),
        (
            (torch.nn.ReLU(), (X,)),
            {"dynamic_shapes": {"y": {0: "n"}}},
            opferry.ExportError,
            "dynamic_shapes",
        ),
    ],
)
def test_bad_arguments_get_a_clear_error(arguments, options, error, said):
    with pytest.raises(error, match=said):
        opferry.export(*arguments, **options)


def test_a_translation_gets_the_defaults_that_the_call_leaves_out():
    x = torch.arange(6.0).reshape(2, 3)
    assert opferry.export(Function(lambda x: x.amax() - x.amin()), (x,))(x)[0] == 5

    table = {torch.ops.aten.leaky_relu.default: lambda x, slope: op.LeakyRelu(x, alpha=slope)}
    model = Function(torch.ops.aten.leaky_relu)
    (got,) = opferry.export(model, (x,), custom_translation_table=table)(-x)
    torch.testing.assert_close(got, -0.01 * x)


@pytest.mark.filterwarnings("error::UserWarning")
def test_two_axes_may_share_a_name():
    x = torch.ones(3)
    program = opferry.export(Function(torch.add), (x, x + 1), dynamic_shapes=(({0: "n"},) * 2,))
    assert [str(value.shape) for value in program.model.graph.inputs] == ["[n]", "[n]"]


def test_one_tensor_may_be_the_example_for_two_inputs():
    program = opferry.export(Function(lambda a, b: a - 2 * b), (X, X))
    torch.testing.assert_close(program(X, X + 1)[0], -X - 2)


def test_an_opset_is_met_or_refused():
    model = Function(lambda x, index: opferry.scatter_max(x, index, 0, dim_size=3))
    with pytest.raises(opferry.ExportError, match="opset 17.*ScatterElements"):
        opferry.export(model, (X, torch.tensor([0, 1, 1, 2, 0])), opset_version=17)


def test_a_model_without_results_is_told_so():
    assert "no tensor" in only(opferry.diagnose(Function(lambda x: None), (X,))).message


@pytest.mark.parametrize("kind", mostly_slow([torch.nn.LSTM, torch.nn.GRU], torch.nn.LSTM))
def test_a_recurrent_layer_keeps_its_length_dynamic(kind):
    model = kind(3, 4, batch_first=True).eval()
    opferry.export(model, (torch.randn(2, 2, 3),), check=False)  # PyTorch remembers fixed sizes.
    program = opferry.export(model, (torch.randn(2, 5, 3),), dynamic_shapes=({0: "b", 1: "t"},))
    assert kind.__name__ in [node.op_type for node in program.model.graph]
    x = torch.randn(1, 40, 3)
    torch.testing.assert_close(program(x)[0], model(x)[0])
