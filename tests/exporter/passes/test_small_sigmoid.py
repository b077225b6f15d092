"""A sigmoid is exact where its small values matter, and one node elsewhere."""

import pytest
import torch
import torch.nn.functional as F
from exporting import assert_matches, export, plain_runner
from torch import nn

MAGNIFIED = {
    "log": lambda x: x.sigmoid().log(),
    "log2 of a clamp": lambda x: x.sigmoid().clamp(1e-30, 1).log2(),
    "views and casts": lambda x: x.sigmoid().T.flatten()[2:].double().log10().float(),
    "small addition": lambda x: (0.5 * x.sigmoid() + 1e-12).log(),
    "mixture": lambda x: (x.sigmoid() * x.abs() + (x - 1).sigmoid()).mean(1).log(),
    "weighted sum": lambda x: (x.sigmoid() @ torch.ones(4, 2)).log(),
    "power": lambda x: x.sigmoid() ** 0.3,
    "root": lambda x: x.sigmoid().rsqrt(),
    "reciprocal": lambda x: 1 / x.sigmoid(),
    "normalised": lambda x: F.normalize(x.sigmoid(), eps=1e-30),
    "shares": lambda x: x.sigmoid() / x.sigmoid().sum(1, keepdim=True),
    "numerator": lambda x: x.sigmoid() / x.exp(),
    "large factor": lambda x: x.sigmoid() * 1e9,
    "threshold": lambda x: x.sigmoid() > 1e-8,
    "argmax": lambda x: x.sigmoid().argmax(1),
    "argmin": lambda x: (-x.sigmoid()).argmin(0),
    "place of the largest score": lambda x: (x.sigmoid() * x.flip(0).cos().exp()).max(1).indices,
    "topk": lambda x: x.sigmoid().flatten().topk(20).indices,
    "sort": lambda x: x.sigmoid().argsort(1, descending=True),
    "two scores": lambda x: x.sigmoid() > x.flip(1).sigmoid(),
    "logit": lambda x: x.sigmoid().logit(),
    "cross entropy": lambda x: F.binary_cross_entropy(x.sigmoid(), torch.ones_like(x)),
    "log of silu": lambda x: (-F.silu(x)).log(),
    "into a branch": lambda x: torch.cond(x.sum() < 0, torch.log, torch.exp, (x.sigmoid(),)),
    "out of a branch": lambda x: torch.cond(x.sum() < 0, torch.sigmoid, torch.exp, (x,)).log(),
}


def op_types(program):
    return [node.op_type for node in program.model.graph.all_nodes()]


@pytest.mark.parametrize("name", MAGNIFIED)
def test_small_values_survive(name):
    function, x = MAGNIFIED[name], torch.linspace(-40, -12, 24).reshape(6, 4)
    assert_matches(plain_runner(export(function, [x]))(x), function(x), rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
@pytest.mark.parametrize("optimize", [True, False])
def test_other_types_and_extremes(dtype, optimize):
    x = torch.tensor([-torch.inf, -1000, -9, 0, 5, 1000, torch.inf, torch.nan], dtype=dtype)
    x[2] = -300 if dtype == torch.float64 else -9
    program = export(MAGNIFIED["log"], [x], optimize=optimize)
    atol = 1e-3 if dtype == torch.float16 else 1e-15
    assert_matches(plain_runner(program)(x), x.sigmoid().log(), rtol=atol, atol=atol)


def test_the_native_log_counts_too():
    assert "Sigmoid" not in op_types(export(MAGNIFIED["log of silu"], [torch.ones(3)], native=True))


def test_an_ordinary_network_keeps_its_sigmoids():
    layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(5)).requires_grad_(False)

    def network(x):
        x = x + F.silu(layers[0](x))
        x = x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()
        x = x * layers[1](x).sigmoid()
        x = (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt()
        x = F.normalize(F.silu(layers[2](x)))
        return layers[4](layers[3](x).sigmoid()).softmax(-1).log(), x.sigmoid() > 0.5

    assert op_types(export(network, [torch.ones(3, 4)])).count("Sigmoid") == 5
