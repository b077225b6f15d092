"""A NaN that the example does not hold must come out as in PyTorch."""

import math

import pytest
import torch
from exporting import assert_matches, export, plain_runner
from opinfo import assert_opinfo

FLOATS = [torch.float32, torch.float64, torch.float16]


def with_special_values(rows, dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 40, generator=generator).round(decimals=1)
    for value in (math.inf, -math.inf, 0.0, math.nan):
        x[torch.rand(x.shape, generator=generator) < 0.02] = value
    return x.to(dtype)


def assert_holds_on_special_values(function, dtype, **tolerance):
    run = plain_runner(export(function, [torch.ones(3, 40, dtype=dtype)], [[0]]))
    for seed, rows in enumerate((1, 1, 2, 9, 70)):
        x = with_special_values(rows, dtype, seed)
        assert_matches(run(x), function(x), **tolerance)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_extremes_and_their_places(dtype):
    def function(x):
        values = x.amax(-1), x.amin(0, keepdim=True), x.amax(), x.min(), x.aminmax(dim=1)
        places = x.argmax(1), x.argmin(0), x.argmin(), x.argmax(keepdim=True)
        return values, places, x.max(1), x.min(-2, keepdim=True), x[0, 0].max(0)

    assert_holds_on_special_values(function, dtype, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_elementwise(dtype):
    def function(x):
        zeros = torch.zeros_like(x)
        logs = torch.xlogy(zeros, x), torch.xlogy(x, x.flip(1)), torch.xlogy(0, x), x.xlogy(2)
        return logs, x.sign(), x.sgn(), x.heaviside(zeros + 0.5), x.logit(1e-3)

    assert_holds_on_special_values(function, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64], ids=str)
@pytest.mark.parametrize(
    "name",
    [
        *("amax", "amin", "argmax", "argmin", "max.reduction_no_dim", "min.reduction_with_dim"),
        *("sign", "heaviside", "xlogy", "logit"),
    ],
)
def test_opinfo(name, dtype):
    assert_opinfo(name, dtype)
