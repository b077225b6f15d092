import numpy as np
import pytest
from hypothesis import given, settings
from native_cases import FLOATS, SIMD_PATHS, assert_identical, run, variance_by_fractions, variances

RTOL = {np.dtype(np.float32): 2e-7, np.dtype(np.float64): 1e-13}


@settings(derandomize=True, deadline=None, max_examples=150)
@given(case=variances())
def test_every_simd_path_matches_exact_arithmetic(case):
    x, attributes = case
    variance, mean = variance_by_fractions(x, **attributes)
    for simd in SIMD_PATHS:
        results = run("Variance", [x], 2, simd=simd, **attributes)
        assert [(r.shape, r.dtype) for r in results] == [(mean.shape, x.dtype)] * 2
        np.testing.assert_allclose(results[0], variance, RTOL[x.dtype])
        np.testing.assert_allclose(results[1], mean, RTOL[x.dtype], 1e-15)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((200_003,), (0,)),
        ((70_001, 3), (0,)),
        ((3, 70_001), (1,)),
        ((301, 1030), (0,)),
        ((9001, 23), (1,)),
        ((2, 9001, 13), (1,)),
        ((2, 3, 66_000), (0, 2)),
        ((2, 3, 300, 260), (0, 2)),
    ],
)
def test_large_offset_data_after_an_outlier(shape, axes, dtype):
    x = np.random.default_rng(0).normal(1e4, 1, shape).astype(dtype)
    x.flat[0] = 0
    exact = x.astype(np.longdouble)
    variance, mean = exact.var(axes), exact.mean(axes)
    for simd in SIMD_PATHS:
        results = run("Variance", [x], 2, simd=simd, axes=axes, keepdims=0)
        np.testing.assert_allclose(results[0], variance, 10 * RTOL[x.dtype])
        np.testing.assert_allclose(results[1], mean, RTOL[x.dtype])
        (threaded,) = run("Variance", [x], simd=simd, threads=3, axes=axes, keepdims=0)
        assert_identical(threaded, results[0])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("length", [3, 70_000])
@pytest.mark.parametrize("axis", [0, 1])
def test_values_that_are_not_finite(dtype, length, axis):
    x = np.full((5, length), 0.1, dtype)
    x[1, 0], x[2, -1], x[3, 1], x[4, 0], x[4, -1] = np.inf, -np.inf, np.nan, np.inf, -np.inf
    variance, mean = run("Variance", [x if axis else x.T], 2, axes=[axis], keepdims=0)
    np.testing.assert_array_equal(variance, [0, np.nan, np.nan, np.nan, np.nan])
    np.testing.assert_array_equal(mean, np.array([0.1, np.inf, -np.inf, np.nan, np.nan], dtype))


def test_standard_deviation_whose_square_is_out_of_range():
    x = np.float32([[1e30, -1e30], [1e-30, -1e-30]])
    assert_identical(run("Variance", [x], axes=[1], root=1)[0], x[:, :1])
    assert run("Variance", [np.array([1e300, -1e300])])[0] == np.inf


def test_no_degrees_of_freedom_is_as_in_pytorch():
    (variance,) = run("Variance", [np.float32([[1, 1], [1, 2]])], axes=[1], correction=3.0)
    np.testing.assert_array_equal(variance, [[np.nan], [np.inf]])


def test_empty_tensors():
    x = np.empty((0, 2), np.float32)
    np.testing.assert_array_equal(run("Variance", [x], 2, axes=[0]), np.full((2, 1, 2), np.nan))
    assert run("Variance", [x], axes=[1])[0].shape == (0, 1)
    assert run("Variance", [x], axes=[0], empty=3.0)[0].tolist() == [[3, 3]]


@pytest.mark.parametrize(
    ("attributes", "match"),
    [
        ({"axes": [2]}, "axis 2 is out of range for rank 2"),
        ({"axes": [-(2**63)]}, "out of range"),
        ({"axes": [1, -1]}, "repeat an axis"),
        ({"axes": 1}, "'axes' must be a list"),
        ({"keepdims": 2}, "'keepdims' must be 0 or 1"),
        ({"correction": 1}, "'correction' must be a float"),
        ({"correction": float("nan")}, "'correction' must be finite"),
    ],
)
def test_bad_attribute_is_an_error(attributes, match):
    with pytest.raises(Exception, match=match):
        run("Variance", [np.ones((2, 2), np.float32)], **attributes)


def test_output_too_large_to_address_is_an_error():
    with pytest.raises(Exception, match="overflows"):
        run("Variance", [np.empty((0, 2**30, 2**30), np.float32)], axes=[0])
