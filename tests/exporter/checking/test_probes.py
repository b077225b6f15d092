"""The check tries values that the example does not have."""

import numpy as np
import pytest
import torch
from exporting import Function
from onnxscript import opset18 as op
from torch import nn

import opferry
from opferry.exporter.checking import verification

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
aten = torch.ops.aten
X = torch.rand(2, 6, generator=torch.Generator().manual_seed(0)) * 4 + 0.5


@pytest.mark.parametrize(
    ("function", "overload", "translation", "said"),
    [
        (
            torch.sinc,
            aten.sinc.default,
            lambda x: op.Div(op.Sin(op.Mul(x, np.pi)), op.Mul(x, np.pi)),
            "zeros",
        ),
        (
            nn.Softplus(),
            aten.softplus.default,
            lambda x, beta, threshold: op.Log(op.Add(op.Exp(x), 1.0)),
            "times 30",
        ),
        (torch.relu, aten.relu.default, lambda x: op.Identity(x), "times -30"),
    ],
)
def test_a_translation_that_fails_on_other_values_is_refused(function, overload, translation, said):
    with pytest.raises(opferry.ExportError, match=f"(?s){overload.__name__.split('.')[0]}.*{said}"):
        opferry.export(Function(function), (X,), custom_translation_table={overload: translation})


class Masked(nn.Module):
    def forward(self, x, attention_mask):
        return x * attention_mask.float().cumprod(1)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_a_mask_of_ones_is_tried_with_padding(dtype):
    inputs, table = (
        (X, torch.ones(2, 6, dtype=dtype)),
        {aten.cumprod.default: lambda x, dim: op.Identity(x)},
    )
    with pytest.raises(opferry.ExportError, match="(?s)cumprod.*padding"):
        opferry.export(Masked(), inputs, custom_translation_table=table)


def test_values_outside_the_models_domain_raise_no_alarm():
    def function(x):
        return x.log().cumsum(1), x.sqrt() / x, (x / 4.5).acos(), torch.arange(9.0)[x.long()]

    opferry.export(Function(function), (X,))


def test_a_loop_that_never_ends_on_a_probe_is_stopped(monkeypatch):
    @opferry.custom_op("test_probes::mantissa", onnx=lambda x: op.Abs(x))
    def magnitude(x: np.ndarray) -> np.ndarray:
        doubled = np.abs(x)
        while doubled.max() < 100:
            doubled = doubled * 2
        return np.abs(x)

    def halve_until_small(x):
        return torch.while_loop(lambda x: x.max() < 100, lambda x: (x.exp2() * x,), (x,))

    monkeypatch.setattr(verification, "_LEAST_SECONDS", 0.2)
    opferry.export(Function(magnitude), (X,))
    opferry.export(Function(halve_until_small), (X,))


def test_an_ordinary_network_runs_once(capsys):
    layers = nn.Conv1d(2, 2, 3), nn.BatchNorm1d(2), nn.ReLU(), nn.Linear(4, 3), nn.Softmax(-1)
    model = nn.Sequential(*layers).eval()
    model.register_forward_hook(lambda *_: print(torch.compiler.is_exporting()))
    opferry.export(model, (X[None],))
    assert capsys.readouterr().out.count("False") == 1


def test_the_normalisation_of_a_flat_image_raises_no_alarm():
    """Its result is the rounding of the mean, divided by the root of epsilon."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 32, 1), nn.InstanceNorm2d(32), Function(torch.atan)
    opferry.export(nn.Sequential(*layers).eval(), (torch.rand(1, 3, 32, 40),))
