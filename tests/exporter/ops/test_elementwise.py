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


def test_other_names_of_an_operator_promote_types():
    def model(x, whole):
        names = "divide true_divide multiply subtract greater less_equal not_equal"
        return [getattr(torch, name)(whole, other) for name in names.split() for other in (x, 1.5)]

    def make_inputs(n, generator):
        return torch.randn(n, generator=generator), torch.randint(3, (n,), generator=generator)

    assert_exports(model, make_inputs)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_division_and_shifts_are_exact_on_large_integers(dtype):
    def function(a, b):
        quotients = (torch.div(a, divisor, rounding_mode="trunc") for divisor in (b, -b, 7))
        return *quotients, a >> b, a << b, a >> 3, a << 2

    def make_inputs(n, generator):
        largest = torch.iinfo(dtype).max // 2
        a = torch.randint(-largest, largest, (n,), generator=generator, dtype=dtype)
        return a, torch.randint(1, 20, (n,), generator=generator, dtype=dtype)

    assert_exports(function, make_inputs)


def test_a_float_minus_an_integer_mask():
    def model(mask):
        return 1.0 - mask, torch.rsub(mask, 1.5, alpha=2), mask.shape[0] * 0.5 - mask

    assert_exports(model, lambda n, generator: (torch.randint(2, (n, 3), generator=generator),))
