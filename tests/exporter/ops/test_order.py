"""Sorting, searching, scans, selections and histograms, against eager PyTorch."""

import functools
import math
import random

import numpy as np
import pytest
import torch
from exporting import assert_exports, assert_matches, export, native_runner, plain_runner
from hypothesis import given
from hypothesis import strategies as st
from opinfo import TOLERANCE, assert_opinfo, assert_samples_export, samples, table

import opferry

INF, NAN = math.inf, math.nan
EXACT = {"rtol": 0, "atol": 0}


def value_at_index(results, sample):
    """PyTorch's choice among ties is an accident of its algorithm: any equal element will do."""
    x, (values, indices) = sample.inputs[0], results
    (_, *args), kwargs = sample.arguments(*sample.inputs)
    args = args[1:] if sample.op.name == "kthvalue" else args
    dim = args[0] if args else kwargs.get("dim", -1)
    if x.dim() != indices.dim():
        indices = indices.unsqueeze(dim)
    return [values, x.gather(dim, indices)]


def sorted_values(results, sample):
    """A sort that is not asked to be stable may order ties in any way."""
    (x, *args), kwargs = sample.arguments(*sample.inputs)
    if kwargs.get("stable"):
        return results
    return [*results[:-1], x.gather(args[0] if args else kwargs.get("dim", -1), results[-1])]


OPINFO = {
    "sort": sorted_values,
    "argsort": sorted_values,
    "kthvalue": value_at_index,
    "mode": value_at_index,
    **dict.fromkeys(("median", "nanmedian", "masked.median", "quantile", "nanquantile")),
    **dict.fromkeys(("searchsorted", "bucketize", "masked_select", "nonzero_static")),
    **dict.fromkeys(("cummax", "cummin", "cumprod", "masked.cumprod", "logcumsumexp")),
    **dict.fromkeys(("linalg.vander", "unique_consecutive", "histc", "histogram", "histogramdd")),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        (name, dtype)
        for name in OPINFO
        for dtype in (torch.float32, torch.float64, torch.int64)
        if table()[name].supports_dtype(dtype, "cpu")
    ],
)
def test_opinfo(name, dtype):
    if dtype == torch.float32:
        assert_opinfo(name, dtype, OPINFO[name])
    else:
        every = samples(name, dtype)
        chosen = random.Random(0).sample(every, min(len(every), 6))
        assert_samples_export(chosen, OPINFO[name], **TOLERANCE.get(dtype, {}))


def awkward(dtype):
    """Few distinct values, so many ties, among them those that a careless kernel confuses."""
    if dtype.is_floating_point:
        return [0.0, -0.0, 1.0, -2.5, torch.finfo(dtype).max, INF, -INF, NAN]
    if dtype == torch.int64:
        return [0, -1, 2**53, 2**53 + 1, 2**63 - 1, 2**63 - 2, -(2**63), 2**31]
    return [0, 1] if dtype == torch.bool else [0, 1, 7, 127]


def matrices(dtype):
    def of_width(width):
        row = st.lists(st.sampled_from(awkward(dtype)), min_size=width, max_size=width)
        return st.lists(row, min_size=1, max_size=4).map(lambda x: torch.tensor(x, dtype=dtype))

    return st.integers(1, 40).flatmap(of_width)


@functools.cache
def exported(function, dtype, rank=2, native=False):
    case = function, [torch.ones((5, 6)[:rank], dtype=dtype)], [range(rank)]
    return native_runner(*case) if native else plain_runner(export(*case))


def sorts_and_scans(x):
    ordered = x.sort(stable=True).values
    results = [
        x.sort(stable=True),
        x.sort(dim=0, stable=True, descending=True),
        x.argsort(dim=-1, stable=True, descending=True),
        x.sort().values,
        x.cummax(1),
        x.cummin(-2),
        x.masked_select(x[:1] != 0),
        x.nonzero_static(size=7, fill_value=-3),
        x.unique_consecutive(return_inverse=True, return_counts=True),
        x.unique_consecutive(return_inverse=True, return_counts=True, dim=1),
    ]
    if x.dtype != torch.bool:
        results += [
            torch.searchsorted(ordered, x),
            torch.searchsorted(x, x, side="right", sorter=x.argsort(stable=True), out_int32=True),
            torch.bucketize(x, ordered.flatten()[: x.shape[1]], right=True),
        ]
    return results


def statistics(x):
    skipping = x.nanmedian(-1)
    return (
        x.median(1),
        x.median(0, keepdim=True),
        x.median(),
        x.nanmedian(),
        skipping.values,
        skipping.indices * (skipping.values == skipping.values),  # Any index of only NaN will do.
        x.kthvalue(1, 0).values,
        x.kthvalue(x.shape[1]).values,
        x.topk(1).values,
        x.topk(x.shape[1] // 2 + 1, largest=False).values,
    )


TYPES = [torch.float32, torch.float64, torch.int64]
SMALL_TYPES = [pytest.param(each, marks=pytest.mark.slow) for each in (torch.float16, torch.uint8)]


@pytest.mark.parametrize("dtype", [*TYPES, torch.bool, *SMALL_TYPES])
@given(data=st.data())
def test_sorts_searches_and_scans_give_eagers_indices(dtype, data):
    x = data.draw(matrices(dtype))
    assert_matches(exported(sorts_and_scans, dtype)(x), sorts_and_scans(x), **EXACT)


@pytest.mark.slow
@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("dtype", [*TYPES, *SMALL_TYPES])
@given(data=st.data())
def test_order_statistics(dtype, native, data):
    x = data.draw(matrices(dtype))
    assert_matches(exported(statistics, dtype, native=native)(x), statistics(x), **EXACT)


@given(matrices(torch.int64))
def test_mode_is_the_smallest_commonest_value_at_its_last_index(x):
    values, indices = exported(torch.mode, torch.int64)(x)
    assert torch.equal(values, x.mode().values)
    last = [np.flatnonzero(row == value)[-1] for row, value in zip(x, values, strict=True)]
    assert indices.tolist() == last


def test_empty_axes():
    def function(x):
        return (
            *(x.sort(dim=dim, stable=True) for dim in (0, 1)),
            *(x.cummax(0), x.cumprod(0), x.logcumsumexp(0), x.median(), x.median(1), x.mode(1)),
            *(x.masked_select(x > 0), x.nonzero_static(size=2), x.histc(3), x.histogram(3)),
            x.unique_consecutive(return_inverse=True, return_counts=True),
            torch.searchsorted(x.flatten(), torch.ones(2)),
            torch.bucketize(x, torch.arange(3)),
        )

    assert_exports(function, lambda n, g: (torch.randn(n, 3, generator=g).round(),), sizes=(0, 1))


def test_functions_that_are_built_on_these():
    def function(x):
        return (
            x.quantile(0.3, 0),
            x.nanquantile(torch.tensor([0.1, 0.5]), interpolation="nearest"),
            torch.linalg.vander(x, N=4),
            torch.linalg.vander(x.T / 3),
            torch.searchsorted(x[:, 0].sort().values, 0.1),
            x.unfold(1, 3, 1).median(-1).values,
        )

    assert_exports(function, lambda n, g: (torch.randn(n, 6, generator=g),), sizes=(2, 20))


def test_bfloat16():
    def function(x):
        x = x.bfloat16()
        values = x.sort().values, x.median(0).values, x.cummax(0).values, x.masked_select(x > 0)
        return [each.float() for each in (*values, x.cumprod(1), x.unique_consecutive())]

    assert_exports(function, lambda n, g: (torch.randint(-3, 4, (n, 3), generator=g).float(),))


def running_product(x):
    return x.cumprod(0)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "factors",
    [
        [2, -3, 0, -1, 5],
        [1, INF, -2, 0, 3],
        [3, NAN, 0],
        [0] + [1e30] * 40,
        [1e-30] * 10 + [1e30] * 20 + [1e-30] * 10,
        [0.5] * 3000,
        [1.001, 0.999] * 5000,
    ],
)
def test_cumprod_overflows_only_where_its_result_does(factors, dtype):
    x = torch.tensor(factors, dtype=dtype)
    expected = torch.from_numpy(np.cumprod(x.numpy().astype(np.longdouble)).astype(float)).to(dtype)
    rtol = 1e-7 if dtype == torch.float32 else 1e-11
    assert_matches(exported(running_product, dtype, 1)(x), expected, rtol=rtol, atol=0)


def test_integer_cumprod_is_exact_and_wraps():
    def function(x):
        return x.cumprod(0), (x > -9).cumprod(0), x.cumprod(0, dtype=torch.int32)

    def make_inputs(n, generator):
        return (2 * torch.randint(-6, 6, (n, 2), generator=generator, dtype=torch.int32) + 1,)

    assert_exports(function, make_inputs)


def test_logcumsumexp_keeps_early_small_terms():
    x = torch.tensor([-INF, -INF, -1000, -999, 0, 1000, INF, INF, NAN, 1])
    assert_matches(plain_runner(export(lambda x: x.logcumsumexp(0), [x]))(x), x.logcumsumexp(0))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_histograms_put_values_on_an_edge_in_eagers_bin(dtype):
    def function(x):
        weight = x[:, 1].abs() + 1
        return (
            x.histc(30, -1.3, 1.7),
            x.histc(20),
            torch.histogram(x, 30, range=(-1.3, 1.7)),
            x.histogram(bins=20),
            torch.histogram(x[:, 0], x.new_tensor([-9, 0, 0.1, 9]), weight=weight, density=True),
            torch.histogramdd(x, [4, 10], weight=weight, density=True),
            torch.histogramdd(x, 3, range=[-1, 2, 0, 0.3]),
        )

    def make_inputs(n, generator):
        return (torch.randint(-20, 21, (n, 2), generator=generator).to(dtype) / 10,)

    assert_exports(function, make_inputs, sizes=(1, 2, 7, 11, 3000))


def test_histogram_of_data_without_a_finite_range_is_nan():
    def function(x):
        return x.histc(2), x.histogram(2).hist, x.histc(2, 0, 4)

    run = exported(function, torch.float32, 1)
    for stray in (NAN, INF):
        assert_matches(
            run(torch.tensor([1, 3, stray])),
            torch.tensor([[NAN, NAN], [NAN, NAN], [1, 1]]).unbind(),
        )


def test_histogram_in_a_program_that_was_captured_before():
    class Counts(torch.nn.Module):
        def forward(self, x):
            return torch.histogram(x, 4), torch.histogramdd(x, [2, 3]), x.histogram(x[0].sort()[0])

    x = torch.randn(9, 2, generator=torch.Generator().manual_seed(0))
    program = opferry.export(torch.export.export(Counts(), (x,)), (x,), check=False)
    assert_matches(plain_runner(program)(x), Counts()(x))


def test_long_inputs_need_no_quadratic_table():
    # A table of every pair would take 90 GB.
    def function(x):
        whole = (x * 300).round()
        return (
            torch.searchsorted(x.sort(stable=True).values, x),
            *(x.median(0), x.kthvalue(4, 0).values, whole.mode(0).values, x.cummax(0), x.cummin(0)),
            *((1 + x / 1000).cumprod(0), x.logcumsumexp(0), x.masked_select(x > 0)),
            whole.unique_consecutive(return_counts=True),
            *(x.histc(300_000), x.histogram(x.sort().values).hist),
        )

    assert_exports(function, lambda n, g: (torch.randn(n, generator=g),), (300_000,), threads=2)
