"""Everyday elementwise operators and reductions, where the stock exporter goes wrong."""

import itertools
import math

import pytest
import torch
from exporting import assert_exports, assert_matches, export, plain_runner
from opinfo import assert_opinfo

INF = math.inf


def every_pair(values, dtype):
    return [x.clone() for x in torch.tensor([*itertools.product(values, values)], dtype=dtype).T]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_remainder_and_floor_division_are_exact(dtype):
    def function(a, b):
        floored = torch.div(a, 0.1, rounding_mode="floor")
        return a % b, a // b, a % math.tau, 7 % b, a // 0.1, floored, (a > 1).long() % 0.3

    sizes = [0.0, 0.1, 1, 3, 0.7, 12345.6, INF]
    inputs = every_pair([*sizes, *(-size for size in sizes), math.nan], dtype)
    run = plain_runner(export(function, inputs))
    assert_matches(run(*inputs), function(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_logsumexp_beside_masked_entries(dtype):
    def function(x):
        return x.logsumexp(-1), x.T.logsumexp(0, keepdim=True), x[:, :1].logsumexp((0, 1))

    x = torch.stack(every_pair([-INF, -1e10, -800, -100, 0, 800, INF, math.nan], dtype), 1)
    run = plain_runner(export(function, [x], [[0]]))
    for rows in (x, x[:3], x[:0]):
        assert_matches(run(rows), function(rows))


def test_any_of_nothing_is_false():
    def function(x):
        flags = x > 0
        return flags.any(), flags.any(-2), x.any((0, 1), True), flags.byte().any(1), flags.all()

    assert_exports(function, lambda n, g: (torch.randn(n, 3, generator=g),), sizes=(0, 1, 9))


def test_clamp_between_a_whole_and_a_fractional_bound():
    def function(x):
        return x.clamp(1e-6, 1), x.clip(-1, 0.5), x.long().clamp(0, 1.5), x.clamp(0.5, x.shape[0])

    assert_exports(function, lambda n, g: (4 * torch.randn(n, generator=g),))


def test_a_half_result_that_is_computed_wider_keeps_its_type():
    x = torch.tensor([-1.5, 2], dtype=torch.float16)
    assert_matches(plain_runner(export(lambda x: x.copysign(2), [x]))(x), x.abs())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
@pytest.mark.parametrize("name", ["remainder", "floor_divide", "div.floor_rounding", "logsumexp"])
def test_opinfo(name, dtype):
    assert_opinfo(name, dtype)


@pytest.mark.slow
def test_opinfo_of_any():
    assert_opinfo("any")
