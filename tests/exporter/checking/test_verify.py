import onnxruntime
import pytest
import torch
from exporting import Function, export
from findings import line_of, only, scaled, stock_export
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxscript import opset18 as op

import opferry
from opferry.ort import weights

aten = torch.ops.aten


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


class Chain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = torch.nn.Linear(6, 8), torch.nn.Linear(8, 4)

    def forward(self, x):
        y = self.first(x).relu_()
        y = torch.tanh(y)
        y = self.second(y).exp()
        return y.softmax(-1)


@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.parametrize("factor", [1.01, -1.0, float("nan")])
def test_the_first_wrong_operator_is_named(ours, factor):
    model, x = Chain().eval(), randn(5, 6)
    table = {aten.tanh.default: scaled("Tanh", factor), aten.exp.default: scaled("Exp", 1.5)}
    options = {"custom_translation_table": table, "dynamic_shapes": ({0: "n"},)}
    if ours:
        program = opferry.export(model, (x,), check=False, **options)
    else:
        program = stock_export(model, (x,), **options)
    report = opferry.verify(model, program)
    finding = only(report)
    assert (finding.stage, finding.operator) == ("mismatch", "torch.tanh")
    assert finding.source == line_of(Chain, "tanh")
    assert ("NaN positions" if factor != factor else "by up to") in finding.message
    before = report.steps[: [step.operator for step in report.steps].index("torch.tanh")]
    assert before and all(step.error < 1e-5 for step in before)


def test_a_wrong_value_that_reaches_no_output_is_not_blamed():
    def function(x):
        masked = torch.where(x > 100, x.cos(), x)
        return masked.sin()

    table = {aten.cos.default: scaled("Cos", 2.0), aten.sin.default: scaled("Sin", 2.0)}
    program = export(function, [randn(9)], custom_translation_table=table)
    assert only(opferry.verify(Function(function), program)).operator == "torch.Tensor.sin"


def log_of_sigmoid(x):
    small = torch.sigmoid(x - 18)
    return small.log()


def offset_variance(x):
    readings = x.repeat(20000, 1) + 1e4
    return readings.var(0) * 2


def lost_epsilon(x):
    positive = x.relu() + 1e-9
    return positive.log()


def own_divisor(x):
    pooled = torch.nn.functional.avg_pool2d(x[None], 2, divisor_override=1)
    return pooled + 1


@pytest.mark.parametrize(
    ("function", "name", "line"),
    [
        (log_of_sigmoid, "torch.sigmoid", "torch.sigmoid"),
        (offset_variance, "var", ".var"),
        (lost_epsilon, "add", "1e-9"),
        (own_divisor, "avg_pool2d", "avg_pool2d"),
    ],
)
def test_real_faults_of_the_stock_exporter_are_located(function, name, line):
    model, x = Function(function), randn(10, 4)
    finding = only(opferry.verify(model, stock_export(model, (x,))))
    assert name in finding.operator and finding.source == line_of(function, line)
    assert opferry.diagnose(model, (x,)).ok


@pytest.mark.parametrize(
    ("translation", "said"),
    [(lambda x: op.Cast(op.Sin(x), to=11), "type"), (lambda x: op.Sin(op.Transpose(x)), "shape")],
)
def test_a_wrong_type_or_shape_is_a_finding(translation, said):
    table = {aten.sin.default: translation}
    report = opferry.diagnose(Function(torch.sin), (randn(2, 3),), custom_translation_table=table)
    assert said in only(report).message.lower()


class Nested(torch.nn.Module):
    def forward(self, x, scale, *, shift, mask=None, name="a"):
        return {"sum": (x * scale + shift, None), "rest": [x.sin() * mask, 3, x.shape[0]]}


def test_keywords_constants_and_nested_outputs(tmp_path):
    x, shift, mask = randn(4), randn(4) * 2, torch.ones(4)
    model, kwargs = Nested(), {"mask": mask, "shift": shift, "name": "b"}
    path = tmp_path / "modèle un.onnx"
    program = opferry.export(model, (x, 2.5), path, kwargs=kwargs)
    other = (x + 1, 2.5, {"name": "b", "shift": mask, "mask": shift})
    assert opferry.verify(model, program, other).ok
    assert opferry.verify(model, path, (x + 1, 2.5, {"shift": mask, "mask": shift})).ok
    assert not opferry.verify(model, program, (x, 3.0, kwargs)).ok


def test_further_inputs_are_tuples_or_the_bare_tensors_of_one_call():
    model, x = Function(torch.maximum), torch.ones(3)
    table = {aten.maximum.default: lambda a, b: op.Identity(a)}
    program = export(torch.maximum, [x, x * 0], custom_translation_table=table)
    assert opferry.verify(model, program).ok
    assert opferry.verify(model, program, (x * 2, x), (x * 3, x)).ok
    assert not opferry.verify(model, program, (x * 2, x), (x, x * 2)).ok
    assert not opferry.verify(model, program, x, x * 2).ok
    with pytest.raises(ValueError, match="takes 2 inputs"):
        opferry.verify(Function(torch.sin), program.model_proto, x)


def test_a_file_or_a_session_has_its_outputs_compared(tmp_path):
    model, x, path = Chain().eval(), randn(5, 6), tmp_path / "chain.onnx"
    opferry.export(model, (x,), path)
    assert opferry.verify(model, path, (x,)).ok
    assert opferry.verify(model, onnxruntime.InferenceSession(path), x).ok
    with pytest.raises(ValueError, match="no example inputs"):
        opferry.verify(model, path)
    model.second.bias.data[0] += 0.01
    finding = only(opferry.verify(model, str(path), (x,)))
    assert finding.stage == "mismatch" and "Output 0" in finding.message


def test_a_wrong_operator_is_located_among_fallback_and_native_nodes():
    def function(x):
        y = torch.special.bessel_j0(x).abs().log()
        return torch.special.airy_ai(y.tanh()).var(0)

    options = {"fallback": True, "native": True}
    assert opferry.diagnose(Function(function), (randn(8, 3),), **options).ok
    options["custom_translation_table"] = {aten.tanh.default: scaled("Tanh", 1.1)}
    report = opferry.diagnose(Function(function), (randn(8, 3),), **options)
    assert only(report).operator == "torch.Tensor.tanh"


def test_tolerances_are_the_readers_to_set():
    model, x = Function(torch.sin), randn(7)
    for factor, strict, loose in [(1.00002, 1e-6, None), (1.01, None, 0.02)]:
        program = export(
            torch.sin, [x], custom_translation_table={aten.sin.default: scaled("Sin", factor)}
        )
        assert only(opferry.verify(model, program, rtol=strict)).operator == "torch.sin"
        assert opferry.verify(model, program, rtol=loose).ok
    with pytest.raises(ValueError, match="rtol"):
        opferry.verify(model, program, rtol=-1)


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_an_error_shows_at_any_scale_and_beside_a_huge_mask(size):
    def function(x):
        return torch.cat([x.sin() * size, x.new_full((2,), -1e30)])

    table = {aten.sin.default: scaled("Sin", 1.01)}
    assert not opferry.diagnose(Function(function), (randn(9),), custom_translation_table=table).ok


def deep(dtype, depth):
    torch.manual_seed(0)
    layers = [
        m
        for _ in range(depth)
        for m in (torch.nn.Linear(32, 32), torch.nn.LayerNorm(32), torch.nn.GELU())
    ]
    return torch.nn.Sequential(*layers).to(dtype).eval()


def ill_conditioned():
    q = torch.linalg.qr(randn(6, 6)).Q
    return q * torch.logspace(0, -6, 6) @ q.T


TIES = torch.tensor([[1.0, 3, 3, 0, 3, 1] * 8] * 2)
NO_ALARM = {
    "random": (
        lambda x: (x + torch.randn_like(x)).tanh() * torch.bernoulli(x.sigmoid()),
        randn(40, 3),
    ),
    "dropout": (lambda x: torch.nn.functional.dropout(x, 0.5, True).sum(0), randn(40, 3)),
    "svd": (torch.linalg.svd, randn(3, 6, 4)),
    "svd of low rank": (lambda x: torch.linalg.svd(x @ x.T), randn(6, 2)),
    "principal axes": (lambda x: x @ torch.linalg.svd(x, False).Vh[:2].T, randn(20, 5)),
    "transposed factor": (lambda x: x @ torch.linalg.svd(x, False).Vh.T, randn(20, 5)),
    "eigh": (lambda x: torch.linalg.eigh(x + x.T), randn(7, 7)),
    "repeated eigenvalues": (lambda x: torch.linalg.eigh(x @ x.T + torch.eye(6)), randn(6, 2)),
    "qr of low rank": (lambda x: torch.linalg.qr(x @ x.T), randn(6, 2)),
    "topk ties": (lambda x: (x.cumsum(1).gather(1, x.topk(5).indices), x.topk(5)), TIES),
    "topk twice": (
        lambda x: (x.relu().topk(30)[0], x.gather(1, x.relu().topk(30)[1])),
        randn(4, 40),
    ),
    "float16 threshold": (
        lambda x: (x * 1.7 + 1 > 1.5, x * 1.7 > x * 1.3 + 0.1),
        randn(50, 400).half(),
    ),
    "lstsq of low rank": (
        lambda x: torch.linalg.lstsq(x[:, [0, 0, 1, 1, 2]], x[:, 3:]).solution,
        randn(9, 4),
    ),
    "sort ties": (lambda x: x.sort(descending=True), TIES),
    "cancellation": (lambda x: (x - x.mean(0)).sum(0), randn(300, 5)),
    "ill conditioned": (torch.linalg.inv, ill_conditioned()),
    "saturated": (lambda x: torch.nn.functional.gelu(x - 8) + (x - 20).sigmoid(), randn(50)),
    "complex": (lambda x: torch.fft.fft(x), randn(4, 16)),
    "deep": (deep(torch.float32, 40), randn(16, 32)),
    "float16": (deep(torch.float16, 12), randn(16, 32).half()),
    "bfloat16": (lambda x: (x @ x.T).softmax(-1) @ x, randn(16, 32).bfloat16()),
}


@pytest.mark.parametrize("name", NO_ALARM)
def test_no_false_alarm(name, tmp_path):
    function, x = NO_ALARM[name]
    report = opferry.diagnose(Function(function).eval(), (x,))
    assert report.ok, report


@pytest.mark.slow
@pytest.mark.parametrize("name", ["random", "svd", "eigh", "sort ties", "float16"])
def test_no_false_alarm_on_a_file(name, tmp_path):
    function, x = NO_ALARM[name]
    report = opferry.verify(Function(function).eval(), export(function, [x]).model_proto, x)
    assert report.ok, report


@pytest.mark.parametrize("name", ["random", "svd", "topk ties", "float16", "deep"])
def test_a_fault_still_shows_after_a_harmless_difference(name):
    function, x = NO_ALARM[name]

    def followed(x):
        result = function(x)
        return (result if torch.is_tensor(result) else result[0]).float().cos()

    model = Function(followed)
    model.held = function  # Registers its parameters.
    table = {aten.cos.default: scaled("Cos", 1.1)}
    report = opferry.diagnose(model.eval(), (x,), custom_translation_table=table)
    assert only(report).operator == "torch.Tensor.cos"


def test_a_wrong_pick_is_no_tie_and_a_stable_sort_must_be_stable():
    def smallest(x, k, dim=-1, largest=True, sorted=True):
        return op.TopK(x, [k], axis=dim, largest=0)

    def last_of_a_tie(x, dim, keepdim=False):
        return op.ArgMax(x, axis=dim, keepdims=0, select_last_index=1)

    for function, table in [
        (lambda x: x.topk(2).indices, {aten.topk.default: smallest}),
        (lambda x: x.argmax(1), {aten.argmax.default: last_of_a_tie}),
        (lambda x: (x / 2).round(), {aten.round.default: lambda x: op.Floor(op.Add(x, 0.5))}),
    ]:
        report = opferry.diagnose(Function(function), (TIES,), custom_translation_table=table)
        assert only(report).stage == "mismatch"


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x + 1).T.as_strided((2, 2), (1, 2)),
        lambda x: (x + 1)[1:].as_strided((2, 2), (1, 2), 5),
    ],
)
def test_a_fault_that_rests_on_strides_is_not_taken_for_rounding(function):
    x, model = torch.arange(12.0).reshape(3, 4), Function(function)
    assert "as_strided" in only(opferry.verify(model, stock_export(model, (x,)))).operator
    assert torch.equal(opferry.export(model, (x,))(x)[0], function(x))


def test_a_layer_under_autocast():
    layers = torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)
    for tensor in (layers[1].running_mean, layers[1].running_var, layers[1].weight.data):
        tensor.uniform_(0.5, 2)

    class Mixed(torch.nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu", dtype=torch.float16):
                return super().forward(x)

    model, x = Mixed(*layers).eval(), randn(9, 3)
    program = opferry.export(model, (x[:5],), dynamic_shapes=({0: "n"},))
    torch.testing.assert_close(program(x)[0], model(x), rtol=5e-3, atol=5e-3)


def test_a_large_weight_that_forward_changes_is_restored():
    class Table(torch.nn.Embedding):
        def forward(self, index):
            self.other.data[1:].clamp_(-1, 1)
            return super().forward(index)

    model = Table(200, 100, max_norm=1.0)
    model.other = torch.nn.Parameter(randn(200, 100))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    program = export(lambda index: index + 0.0, [torch.arange(3)])
    assert not opferry.verify(model, program.model_proto, torch.arange(3)).ok
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


def test_weights_that_are_fed_as_inputs_are_still_checked(monkeypatch):
    monkeypatch.setattr(weights, "_WORTH_SHARING", 0)
    layers = torch.nn.Linear(100, 90), torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(270, 50)
    model, x = torch.nn.Sequential(*layers).eval(), randn(2, 3, 100)
    program = opferry.export(model, (x,))
    torch.testing.assert_close(program(x)[0], model(x))
    model[0].weight.data = model[0].weight.data + 0.1
    assert not opferry.verify(model, program).ok


def test_a_step_names_its_module_and_its_node():
    model = Chain().eval()
    table = {aten.tanh.default: scaled("Tanh", 1.1)}
    program = opferry.export(model, (randn(5, 6),), check=False, custom_translation_table=table)
    steps = opferry.verify(model=model, exported=program).steps
    assert [step.module for step in steps if "linear" in step.operator] == ["first", "second"]
    assert {step.node for step in steps} <= {node.name for node in program.model.graph}


def test_a_halved_export_is_compared_with_pytorch_and_with_its_float_file():
    model, x = Chain().eval(), randn(2, 5, 6)
    program = opferry.export(model, (x,), check=False)
    half = convert_float_to_float16(program.model_proto, keep_io_types=True)
    assert opferry.verify(model, half, (x,), rtol=1e-2, atol=1e-2).ok
    steps = opferry.verify(program, half, x.requires_grad_(), rtol=0, atol=0).steps
    assert [step.module for step in steps if step.operator == "MatMul"] == ["first", "second"]
