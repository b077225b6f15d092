"""Models that torchao has quantised, in a session with default options."""

import subprocess
import sys

import pytest
import torch
from exporting import assert_matches, mostly_slow, plain_runner
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from torchao.quantization.pt2e import allow_exported_model_train_eval, quantize_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

import opferry

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def test_int8_weights():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)), torch.randn(5, 64)
    quantize_(model.eval(), Int8WeightOnlyConfig())
    assert_matches(plain_runner(opferry.export(model, x))(x), model(x))


def quantised(model, x, **options):
    quantiser = x86.X86InductorQuantizer()
    quantiser.set_global(x86.get_default_x86_inductor_quantization_config(**options))
    observed = quantize_pt2e.prepare_pt2e(torch.export.export(model, (x,)).module(), quantiser)
    observed(x)
    return allow_exported_model_train_eval(quantize_pt2e.convert_pt2e(observed))


@pytest.mark.parametrize("case", mostly_slow(["plain", "seven bits", "deep"], "plain"))
def test_pt2e_differs_by_less_than_its_own_quantisation_error(case):
    torch.manual_seed(0)
    middle = [nn.Conv2d(4, 4, 3, padding=1) for _ in range(8 if case == "deep" else 0)]
    middle += [nn.MaxPool2d(1)] * (case == "deep")
    layers = nn.Conv2d(2, 4, 3), nn.ReLU(), *middle, nn.Flatten(), nn.Linear(64, 3)
    x = torch.randn(32, 2, 6, 6)
    network = nn.Sequential(*layers).eval()
    model = quantised(network, x, reduce_range=case == "seven bits")
    run, noise = plain_runner(opferry.export(model, x)), (model(x) - network(x)).abs().max().item()
    for each in (x, x * 3):  # The second saturates.
        assert_matches(run(each), model(each), rtol=0, atol=noise)


@pytest.mark.slow
def test_quantised_operators_are_known_if_torchao_comes_after_an_export():
    script = """
import torch, opferry
opferry.export(torch.nn.ReLU(), torch.ones(2))
import torchao.quantization.pt2e
class Model(torch.nn.Module):
    def forward(self, x):
        return torch.ops.quantized_decomposed.quantize_per_tensor(x, 0.1, 3, 0, 255, torch.uint8)
opferry.export(Model(), torch.ones(2))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
