import math

import pytest
import torch
from exporting import assert_exports, assert_matches, export, plain_runner


def test_arithmetic_on_a_size_is_pythons():
    def function(x):
        n = x.shape[0]
        sizes = math.floor(n * 0.7), math.ceil(n * 0.1 * 3), round(n / 2.6), math.floor(n**0.5)
        return *(x.new_ones(size) for size in sizes), x * (n / 7), x.float() / math.sqrt(4) * n**0.5

    run = plain_runner(export(function, [torch.ones(50, dtype=torch.float64)], [[0]]))
    for size in range(4, 200):
        x = torch.ones(size, dtype=torch.float64)
        assert_matches(run(x), function(x), rtol=0, atol=0)


def test_an_item_keeps_its_digits():
    def function(x):
        return x * (x.max().item() / 3), torch.full_like(x, x.min().item())

    x = torch.tensor([0.1, 1 / 3], dtype=torch.float64)
    assert_matches(plain_runner(export(function, [x]))(x), function(x), rtol=0, atol=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1e-300,
        lambda x: x - 1e-300,
        lambda x: x * (1 + 1e-9),
        lambda x: x / (1 - 1e-9),
        lambda x: x.relu().clamp(0.1, 0.7),
    ],
)
def test_onnx_runtime_drops_no_float64_constant(function):
    x = torch.tensor([0, 1e-300, -1, 0.3, math.nan], dtype=torch.float64)
    run = plain_runner(export(lambda x: -function(x.neg()), [x]))
    assert_matches(run(-x), -function(x), rtol=0, atol=0)


def test_floor_division_of_a_negative_size_rounds_down():
    def function(x):
        n = x.shape[0]
        return x + (n - 4) // 3, x.new_ones(-(-n // 4)), x + 7 // (n - 50)

    assert_exports(function, lambda n, g: (torch.rand(n, generator=g),), sizes=(1, 2, 8, 9))
