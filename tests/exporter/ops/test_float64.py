"""A float64 model keeps float64 accuracy, where a float32 constant would cost eight digits."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from exporting import assert_matches, export, plain_runner
from opinfo import assert_opinfo

FUNCTIONS = {
    **{name: getattr(torch, name) for name in ("log2", "log10", "sinc", "tan", "exp2", "deg2rad")},
    **{name: getattr(torch, name) for name in ("sinh", "cosh", "asinh", "acosh", "atanh")},
    **{name: getattr(F, name) for name in ("selu", "hardsigmoid", "hardswish", "mish", "silu")},
    "elu": functools.partial(F.elu, alpha=0.3),
    "celu": functools.partial(F.celu, alpha=0.7),
    "leaky_relu": F.leaky_relu,
    "hardtanh": functools.partial(F.hardtanh, min_val=-0.1, max_val=0.3),
    "softshrink": functools.partial(F.softshrink, lambd=0.1),
    "prelu": lambda x: F.prelu(x, x.new_full((1,), 0.1)),
    "fill": lambda x: x.clone().fill_(0.1),
    "addcmul": lambda x: x.addcmul(x, x.new_ones(()), value=0.1),
    "addcdiv": lambda x: x.addcdiv(x, x.new_ones(()), value=0.1),
    "addmv": lambda x: x.addmv(x[:, None], x.new_ones(1), beta=0.3, alpha=0.1),
    "addmm": lambda x: x.addmm(x.new_ones(1, 1), x[None], beta=0.3, alpha=0.1),
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


def runner(function):
    return plain_runner(export(function, [torch.ones(5, dtype=torch.float64)], [[0]]))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_all_digits(name):
    generator = torch.Generator().manual_seed(0)
    ordinary = torch.randn(300, generator=generator, dtype=torch.float64) * 3
    extreme = [0, 1e-200, 1e-9, 1, 1 + 1e-12, 1 - 1e-12, 40, 700, 1e9, 1e200, math.nan]
    extreme = torch.tensor(extreme, dtype=torch.float64)
    x = torch.cat([ordinary, extreme, -extreme])
    if name in ("sinc", "tan"):
        x = x[~(x.abs() > 30)]
    # Eager itself cancels in the tails of these, so only the absolute error means anything.
    atol = 1e-14 if name in ("sinc", "gelu", "gelu_tanh", "silu") else 1e-300
    function = FUNCTIONS[name]
    assert_matches(runner(function)(x), function(x), rtol=1e-12, atol=atol)


@pytest.mark.parametrize(
    ("function", "base", "count"), [(torch.log2, 2, 200), (torch.log10, 10, 23)]
)
def test_logarithms_are_whole_at_powers(function, base, count):
    powers = torch.tensor([float(base**n) for n in range(count)], dtype=torch.float64)
    assert runner(function)(powers)[0].tolist() == list(range(count))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("log2", "log10", "sinc", "tan", "sinh", "cosh", "asinh", "acosh", "atanh"),
        *(f"nn.functional.{name}" for name in ("elu", "selu", "celu", "leaky_relu", "mish")),
        *(f"nn.functional.{name}" for name in ("hardsigmoid", "hardswish", "hardtanh", "gelu")),
        *(
            "nn.functional.prelu",
            "fill",
            "addcmul",
            "addcdiv",
            "addmm",
            "addmv",
            "addbmm",
            "arange",
        ),
    ],
)
def test_opinfo(name):
    assert_opinfo(name, torch.float64, rtol=1e-11, atol=1e-13)
