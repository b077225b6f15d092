"""Inputs that PyTorch accepts and ONNX Runtime's kernels get wrong: right, or an error."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from exporting import assert_matches, export, mostly_slow, plain_runner
from torch import nn

import opferry


def randn(*shape, **options):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), **options)


def spoiled(*shape):
    x = randn(*shape)
    return x.masked_fill(x < 0.3, -math.inf).masked_fill(x > 1.9, math.inf).where(x < 1.3, math.nan)


POOLS = {
    "2-D": lambda x: F.max_pool2d(x, 3, 2, 1),
    "1-D and 3-D": lambda x: (F.max_pool1d(x[0], 2), F.max_pool3d(x, 2, ceil_mode=True)),
    "adaptive": lambda x: F.adaptive_max_pool2d(x, 2),
    "other types": lambda x: (F.max_pool2d(x.half(), 2), F.max_pool2d(x.double(), 2)),
    "in a branch": lambda x: F.max_pool2d(x, 2) if x.isnan().any() else x[..., ::2, ::2],
}


@pytest.mark.parametrize("name", mostly_slow(POOLS, "2-D"))
def test_max_pooling_keeps_nan_and_minus_infinity(name):
    run = plain_runner(export(POOLS[name], [randn(2, 4, 12, 12)]))
    for x in (spoiled(2, 4, 12, 12), randn(2, 4, 12, 12)):
        assert_matches(run(x), POOLS[name](x), rtol=0, atol=0)


def test_max_pooling_with_indices_keeps_minus_infinity_and_fails_on_a_nan():
    def function(x):
        return F.max_pool2d(x, 2, return_indices=True)

    x = spoiled(2, 4, 12, 12)
    run, masked = plain_runner(export(function, [x])), x.nan_to_num(0, 9, -math.inf)
    assert_matches(run(masked), function(masked), rtol=0, atol=0)
    wide = masked.double()
    assert_matches(plain_runner(export(function, [wide]))(wide), function(wide), rtol=0, atol=0)
    with pytest.raises(Exception, match="a max pooling got a NaN"):
        run(x)


@pytest.mark.parametrize("exact", mostly_slow([True, False], True))
def test_a_convolutional_network_fails_on_a_nan_in_its_pooling_and_needs_no_if(exact):
    layers = nn.Conv2d(3, 8, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1), nn.MaxPool2d(2)
    network, x = nn.Sequential(*layers).eval(), randn(2, 3, 8, 8)
    program = export(network, [x], [[0, 2, 3]], exact=exact)
    kinds = [node.op_type for node in program.model.graph]
    assert "If" not in kinds and kinds.count("MaxPool") == 2 and ("IsNaN" in kinds) == exact
    run = plain_runner(program)
    assert_matches(run(x), network(x))
    assert_matches(run(x[:0]), network(x[:0]))
    x[1, 0, 2, 2] = math.nan
    if exact:
        with pytest.raises(Exception, match="a max pooling got a NaN"):
            run(x)


def wrapped(number):
    return (number + 2**63) % 2**64 - 2**63


@pytest.mark.parametrize("dynamic", mostly_slow(["static", "dynamic"], "static"))
def test_integer_products_and_powers_are_exact(dynamic):
    def function(x):
        products = x.prod(1), x.prod(), x.prod(0, keepdim=True), x.int().prod(-1, dtype=torch.int32)
        return *products, x**5, x**0, x.int() ** 4

    rows = [[3**20 + 2, 7**7, -11], [2**62 + 1, 5, 3]]
    x = torch.tensor(rows)
    run = plain_runner(export(function, [x], [[0, 1]] if dynamic == "dynamic" else None))
    assert run(x)[0].tolist() == [wrapped(math.prod(row)) for row in rows]
    for each in (x, x[:, :0], x.repeat(2, 3))[: 3 if dynamic == "dynamic" else 1]:
        assert_matches(run(each), function(each), rtol=0, atol=0)


def test_a_power_with_a_tensor_of_exponents_is_exact_or_fails():
    def function(base, exponent):
        return base**exponent, 3 ** exponent.clamp(0, 63)

    base = torch.tensor([3, -7, 2, 0, 0, 1, -1, -1, -1, 5, 1, 11])
    exponent = torch.tensor([39, 21, 62, 0, 99, 1000, 1001, -3, -4, -1, -7, 63])
    run = plain_runner(export(function, [base, exponent]))
    assert run(base, exponent)[0][:3].tolist() == [3**39, (-7) ** 21, 2**62]
    assert_matches(run(base, exponent), function(base, exponent), rtol=0, atol=0)
    with pytest.raises(Exception, match="an integer power overflows"):
        run(base, exponent + 30)


@pytest.mark.parametrize("dynamic", mostly_slow(["static", "dynamic"], "dynamic"))
def test_the_spread_of_huge_and_tiny_values(dynamic):
    def function(x):
        return *torch.std_mean(x, 1), x[:2].var(1, keepdim=True)

    scales = torch.tensor([5e18, 1e-10, 0, 1e25, 3e37, 1e-25, 1e-36])[:, None]
    x = (randn(7, 40) + 2) * scales
    program = export(function, [x], [[1]] if dynamic == "dynamic" else None)
    native = opferry.InferenceSession(opferry.use_native_kernels(program))
    wide = x.numpy().astype(np.float64)
    expected = wide.std(1, ddof=1), wide.mean(1), wide[:2].var(1, ddof=1, keepdims=True)
    for results in (plain_runner(program)(x), native.run(None, {"inputs_0": x.numpy()})):
        for got, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=2e-6)


def test_a_negative_zero_keeps_its_sign_where_that_is_read():
    def function(x):
        chosen, left = torch.where(x < 1, x, 1.0), -torch.ones_like(x)
        signs = left.copysign(x.trunc()), x.masked_fill(x > 1, -0.0).signbit()
        return torch.atan2(chosen, left), 1 / chosen, left / torch.where(x < 2, x * 2, x), *signs

    x = torch.tensor([-0.0, 0.0, -0.3, 0.3, 2.0] * 4)
    assert_matches(plain_runner(export(function, [x]))(x), function(x))


@pytest.mark.parametrize("dynamic", mostly_slow(["static", "dynamic"], "static"))
def test_inverse_fourier_transforms_keep_float64s_digits(dynamic):
    def function(x):
        z = torch.complex(x, x.flip(1))
        return torch.fft.ifft(z), torch.fft.irfft(z, 13, norm="ortho"), torch.fft.ifft2(z)

    x = randn(3, 12, dtype=torch.float64)
    z = x.numpy() + 1j * x.numpy()[:, ::-1]
    expected = np.fft.ifft(z), np.fft.irfft(z, 13, norm="ortho"), np.fft.ifft2(z)
    run = plain_runner(export(function, [x], [[0, 1]] if dynamic == "dynamic" else None))
    assert_matches(run(x), [torch.from_numpy(each) for each in expected], rtol=0, atol=1e-13)


@pytest.mark.parametrize("dtype", mostly_slow([torch.float32, torch.int64], torch.int64), ids=str)
def test_as_strided_fails_where_it_reads_outside_its_view(dtype):
    x = torch.arange(12).to(dtype)

    def inside(x):
        return (x + 1)[::2].as_strided((2, 2), (4, 2))

    assert_matches(plain_runner(export(inside, [x]))(x), inside(x))
    with pytest.raises(opferry.ExportError, match="as_strided"):
        export(lambda x: (x + 1)[::2].as_strided((3,), (1,)), [x], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("driver", ["gelsd", "gels"])
def test_the_residuals_of_lstsq_have_pytorchs_shape_or_fail(driver):
    def residuals(a, b):
        return torch.linalg.lstsq(a, b, driver=driver).residuals

    def solution(a, b):
        return torch.linalg.lstsq(a, b, driver=driver).solution

    tall, wide = (randn(6, 3), randn(6, 2).cos()), (randn(2, 3), randn(2, 2).cos())
    for example, other in ((tall, wide), (wide, tall)):
        run = plain_runner(export(residuals, example, [[0], [0]]))
        assert_matches(run(*example), residuals(*example))
        with pytest.raises(Exception, match="lstsq's residuals"):
            run(*other)
        run = plain_runner(export(solution, example, [[0], [0]]))
        assert_matches(run(*other), solution(*other))
    if driver == "gelsd":
        with pytest.raises(Exception, match="full rank"):
            plain_runner(export(residuals, tall))(tall[0][:, [0, 0, 1]], tall[1])


@pytest.mark.parametrize("opset", mostly_slow([11, 13], 13))
def test_an_empty_tensor_keeps_its_shape_at_an_old_opset(opset):
    def function(x):
        return x.reshape(x.shape[1], x.shape[0], 2) + 1, x.flatten(0, 1)

    run = plain_runner(export(function, [randn(3, 4, 2)], [[0, 1]], opset_version=opset))
    for x in (randn(5, 0, 2), randn(0, 5, 2), randn(2, 7, 2)):
        assert_matches(run(x), function(x))
