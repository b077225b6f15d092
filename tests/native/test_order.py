"""Selection and scans against plain Python, one series at a time."""

import itertools
import math
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from native_cases import FLOATS, assert_identical, awkward_values, evaluate, run

library_and_twin = pytest.mark.parametrize("run", [run, evaluate], ids=["library", "twin"])
quickly = settings(derandomize=True, deadline=None, max_examples=60)


@st.composite
def tensors(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = rng.integers(1, 7, draw(st.integers(1, 3)))
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    shape[axis] = draw(st.sampled_from([9, 1, 2, 40, 150]))
    dtype = draw(st.sampled_from([*FLOATS, np.int64]))
    plain = (rng.normal(size=shape) * 9).astype(dtype)
    return awkward_values(rng, shape, dtype) if draw(st.booleans()) else plain, axis, rng


def series(axis, *arrays):
    return zip(
        *(np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis]).tolist() for x in arrays), strict=True
    )


@library_and_twin
@quickly
@given(case=tensors(), count=st.sampled_from([1, 2, 20]), shared=st.booleans(), keep=st.booleans())
def test_select(run, case, count, shared, keep):
    x, axis, rng = case
    shape = list(x.shape)
    shape[axis] = count
    ranks = rng.integers(x.shape[axis], size=count if shared else shape)
    values, indices = run("Select", [x, ranks], 2, axis=axis, propagate_nan=int(keep))
    assert_identical(values, np.take_along_axis(x, indices, axis))
    for row, found, own in series(axis, x, indices, indices if shared else ranks):
        missing = [i for i, value in enumerate(row) if value != value]
        order = sorted(set(range(len(row))) - set(missing), key=lambda i: (row[i], i)) + missing
        expected = [order[rank] for rank in (ranks if shared else own)]
        assert found == (missing[:1] * count if keep and missing else expected)


@library_and_twin
@quickly
@given(case=tensors())
@np.errstate(all="ignore")
def test_scans(run, case):
    x, axis, _ = case
    for op_type, beats in (("CumMax", operator.ge), ("CumMin", operator.le)):
        values, indices = run(op_type, [x], 2, axis=axis)
        assert_identical(values, np.take_along_axis(x, indices, axis))
        for row, found in series(axis, x, indices):
            best = 0
            for i, value in enumerate(row):
                best = i if value != value or beats(value, row[best]) else best
                assert found[i] == best
    for row, found in series(axis, x, *run("CumProd", [x], axis=axis)):
        products = list(itertools.accumulate(row, operator.mul))
        if x.dtype == np.int64:
            products = [(product + 2**63) % 2**64 - 2**63 for product in products]
        np.testing.assert_array_equal(found, np.array(products).astype(x.dtype))
    if x.dtype != np.int64:
        for row, found in series(axis, x, *run("LogCumSumExp", [x], axis=axis)):
            expected = [log_sum(row[: i + 1]) for i in range(min(len(row), 12))] + [log_sum(row)]
            rtol = 2e-7 if x.dtype == np.float32 else 1e-13
            np.testing.assert_allclose(found[:12] + found[-1:], expected, rtol, 1e-15)


def log_sum(values):
    peak = np.max(values)
    if not math.isfinite(peak):
        return peak
    return peak + math.log(math.fsum(math.exp(value - peak) for value in values))


@pytest.mark.parametrize("axis", [0, 1])
def test_large_input_on_threads(axis):
    x = np.random.default_rng(0).normal(1, 0.01, (601, 301))
    assert_identical(run("CumProd", [x], axis=axis, threads=3)[0], x.cumprod(axis))
    assert_identical(run("CumMax", [x], 2, axis=axis, threads=3)[0], np.maximum.accumulate(x, axis))
    middle = np.array([x.shape[axis] // 2])
    medians = run("Select", [x, middle], 2, axis=axis, threads=3)[0]
    assert_identical(medians, np.median(x, axis, keepdims=True))


@library_and_twin
@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty_input(run, shape):
    x = np.zeros(shape)
    for op_type, outputs in (("CumProd", 1), ("CumMin", 2), ("LogCumSumExp", 1)):
        assert run(op_type, [x], outputs)[-1].shape == shape
    assert run("Select", [x, np.array([2])], 2, axis=shape.index(3))[0].size == 0


@library_and_twin
@pytest.mark.parametrize(
    ("shape", "ranks", "axis", "match"),
    [
        ((2, 3), [3], 1, "ranks holds 3"),
        ((2, 3), [-1], 1, "ranks holds -1"),
        ((2, 0), [0], 1, "ranks holds 0"),
        ((2, 3), [[0]], 1, "do not match"),
        ((2, 3), 0, 1, "do not match"),
        ((2, 3), [0], 2, "axis 2 is out of"),
        ((), [0], 0, "axis 0 is out of"),
    ],
)
def test_bad_input_is_an_error(run, shape, ranks, axis, match):
    with pytest.raises(Exception, match=match):
        run("Select", [np.ones(shape), np.array(ranks)], 2, axis=axis)
