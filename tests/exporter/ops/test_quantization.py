import onnxruntime
import pytest
import torch
from exporting import assert_matches, plain_runner
from findings import only
from onnxruntime.quantization import quantize_dynamic
from torch import nn
from torch.ao import quantization

import opferry

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|reduce_range)")
X = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))


def network():
    torch.manual_seed(0)
    return quantization.QuantWrapper(nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 2)))


def prepared_for_training(backend="x86"):
    model = network()
    model.qconfig = quantization.get_default_qat_qconfig(backend)
    model = quantization.prepare_qat(model)
    model(X)
    return model.eval()


def assert_right(model, **tolerance):
    program = opferry.export(model, X, dynamic_shapes=({0: "rows"},))
    wider = X[:25] * 3
    assert_matches(plain_runner(program)(wider), model(wider), **tolerance)
    return {node.op_type for node in program.model.graph}


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(0, 255, torch.quint8), (-8, 7, torch.qint8), (-999, 999, torch.qint32)],
)
def test_fake_quantize_saturates_at_its_own_range(low, high, dtype):
    fake = quantization.FakeQuantize(quant_min=low, quant_max=high, dtype=dtype)
    fake(X)
    fake.disable_observer()
    assert ("QuantizeLinear" in assert_right(fake)) == (high < 256)


def test_a_disabled_fake_quantize_changes_nothing():
    fake = quantization.FakeQuantize()
    fake.disable_fake_quant()
    assert assert_right(fake) == {"Identity"}


@pytest.mark.parametrize("backend", ["x86", "qnnpack"])
def test_the_advice_for_a_live_observer(backend):
    model = prepared_for_training(backend)
    assert "disable_observer" in only(opferry.diagnose(model, X)).advice
    model.apply(quantization.disable_observer)
    # ONNX Runtime may compute such a layer in integers, which moves a result by one step.
    step = float(model.module[-1].activation_post_process.scale)
    assert {"QuantizeLinear", "DequantizeLinear"} <= assert_right(model, rtol=0, atol=step * 1.01)


@pytest.mark.parametrize(
    "quantised",
    [
        lambda: quantization.convert(prepared_for_training()),
        lambda: quantization.quantize_dynamic(network()),
    ],
    ids=["static", "dynamic"],
)
def test_the_advice_for_a_quantised_module(quantised, tmp_path):
    finding = only(opferry.diagnose(quantised(), X))
    assert "is a quantised" in finding.message and "quantize_dynamic" in finding.advice

    opferry.export(network(), X, tmp_path / "float.onnx", input_names=["x"])
    quantize_dynamic(tmp_path / "float.onnx", tmp_path / "int8.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "int8.onnx")
    (result,) = session.run(None, {"x": X.numpy()})
    assert b"MatMulInteger" in (tmp_path / "int8.onnx").read_bytes()
    assert_matches([torch.from_numpy(result)], network()(X), rtol=0, atol=0.05)
