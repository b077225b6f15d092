import itertools

import pytest
import torch
import torch.nn.functional as F
from exporting import assert_exports, export
from opinfo import TOLERANCE, assert_opinfo, assert_samples_export, samples

slow = pytest.mark.slow
DTYPES = [torch.float32, torch.float64]


@slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("name", ["avg_pool", "adaptive_avg_pool", "adaptive_max_pool"])
def test_opinfo(name, axes, dtype):
    assert_opinfo(f"nn.functional.{name}{axes}d", dtype)


@slow
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_opinfo_of_integer_averages(axes):
    assert_opinfo(f"nn.functional.avg_pool{axes}d", torch.int64)


@slow
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_opinfo_of_max_pool(axes):
    """Its samples are a grid of over a thousand settings."""
    every = samples(f"nn.functional.max_pool{axes}d")
    chosen = torch.randperm(len(every), generator=torch.Generator().manual_seed(0))[:80]
    assert_samples_export([every[i] for i in chosen], **TOLERANCE[torch.float32])


def volumes(n, generator):
    return (torch.randn(2, n, n + 1, n // 2 + 1, generator=generator),)


def test_adaptive_averages_over_dynamic_lengths():
    def model(x):
        return (
            F.adaptive_avg_pool1d(x[:, :, 0], 7),
            F.adaptive_avg_pool2d(x, (3, None)),
            F.adaptive_avg_pool2d(x, (1, 2)),
            F.adaptive_avg_pool3d(x, (5, 3, 1)),
            F.adaptive_avg_pool3d(x.half(), 2).float().isfinite(),
            F.interpolate(x, scale_factor=1.5, mode="area"),
        )

    assert_exports(model, volumes, sizes=(1, 2, 6, 14, 33))


def test_a_long_window_keeps_its_mean():
    x = torch.rand(1, 2, 2_000_003, generator=torch.Generator().manual_seed(0)) + 1e4
    (got,) = export(lambda x: F.adaptive_avg_pool1d(x, 2), [x])(x)
    torch.testing.assert_close(got, F.adaptive_avg_pool1d(x.double(), 2).float(), rtol=2e-7, atol=0)


def test_adaptive_maxima_with_ties_nan_and_infinities():
    def model(x):
        return (
            F.adaptive_max_pool1d(x[:, :, 0], 7, return_indices=True),
            F.adaptive_max_pool2d(x, (3, 2), return_indices=True),
            F.adaptive_max_pool2d(x, 1, return_indices=True),
            F.adaptive_max_pool3d(x, (5, 3, 1), return_indices=True),
        )

    def make_inputs(n, generator):
        (x,) = volumes(n, generator)
        x = x.round().masked_fill(x < -0.5, -torch.inf).masked_fill(x > 1.8, torch.inf)
        x[0] = x[0].masked_fill(x[1] == 1, torch.nan)
        return (x,)

    assert_exports(model, make_inputs, sizes=(1, 2, 6, 14, 33))


@slow
@pytest.mark.parametrize("ceil_mode", [False, True])
def test_windows_at_the_edges_over_dynamic_lengths(ceil_mode):
    def model(x):
        windows = [(2, 2, 1), (3, 2, 1), (3, 3, 0), (1, 3, 0)]
        results = [F.avg_pool3d(x, 2, ceil_mode=ceil_mode, divisor_override=3)]
        for window, padded in itertools.product(windows, (False, True)):
            results.append(F.avg_pool2d(x, *window, ceil_mode, padded))
            results.append(F.max_pool3d(x, *window, 1, ceil_mode, return_indices=padded))
        return results, F.max_pool2d(x, [2], [4], 1, 2, ceil_mode, return_indices=True)

    assert_exports(model, volumes, sizes=range(4, 11))


@pytest.mark.filterwarnings("error::UserWarning")
def test_ceil_mode_takes_every_length():
    def model(x):
        pooled = F.max_pool2d(x, 2, 2, 1, ceil_mode=True)
        return pooled * pooled.shape[-1], F.max_pool2d(x, 3, 2, ceil_mode=True)

    assert_exports(model, volumes, sizes=(4, 5, 6))


def test_what_stock_does_well_is_left_alone():
    def model(x):
        return F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2), F.adaptive_avg_pool2d(x, 1)

    graph = export(model, [torch.randn(1, 3, 8, 8)], [[0]], exact=False).model.graph
    assert {node.op_type for node in graph} == {"MaxPool", "AveragePool", "ReduceMean"}
