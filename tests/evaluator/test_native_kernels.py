import numpy as np
import pytest
from hypothesis import given, settings
from native_cases import (
    BAD_SCATTERS,
    FLOATS,
    evaluate,
    scatter_by_loop,
    scatters,
    variance_by_fractions,
    variances,
)


@pytest.mark.parametrize("dtype", FLOATS)
def test_log_and_leaky_relu(dtype):
    x = np.array([-4, 0, 1, np.inf], dtype)
    expected = np.array([np.nan, -np.inf, 0, np.inf], dtype)
    np.testing.assert_array_equal(evaluate("Log", [x])[0], expected, strict=True)
    expected = np.array([-0.5, 0, 1, np.inf], dtype)
    np.testing.assert_array_equal(evaluate("LeakyRelu", [x], alpha=0.125)[0], expected, strict=True)
    assert evaluate("Log", [np.array(np.e, dtype)])[0] == pytest.approx(1)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(case=scatters())
def test_scatter_matches_a_plain_loop(case):
    op_type, inputs, attributes = case
    expected = scatter_by_loop(op_type, inputs, **attributes)
    results = evaluate(op_type, inputs, len(expected), **attributes)
    for result, reference in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, reference, strict=True)


@pytest.mark.parametrize(("inputs", "attributes", "match"), BAD_SCATTERS)
def test_scatter_refuses_what_the_native_kernel_refuses(inputs, attributes, match):
    with pytest.raises(Exception, match=match):
        evaluate("Scatter", inputs, **attributes)


@settings(derandomize=True, deadline=None, max_examples=80)
@given(case=variances())
def test_variance_matches_exact_arithmetic(case):
    x, attributes = case
    results = evaluate("Variance", [x], 2, **attributes)
    for result, expected in zip(results, variance_by_fractions(x, **attributes), strict=True):
        rtol = 2e-7 if x.dtype == np.float32 else 1e-13
        np.testing.assert_allclose(result, expected, rtol, 1e-15, strict=True)


def test_variance_of_nothing_is_nan():
    (variance,) = evaluate("Variance", [np.empty((0, 2))], axes=[0], correction=-1.0)
    np.testing.assert_array_equal(variance, [[np.nan, np.nan]])


def test_misspelt_attribute_is_an_error():
    with pytest.raises(Exception, match="no attribute 'alfa'"):
        evaluate("LeakyRelu", [np.ones(1)], alfa=0.5)


def test_take_and_nonzero():
    (taken,) = evaluate("Take", [np.array([[1, 2], [3, 4]]), np.array([-1, 0, 1])], axis=1)
    assert taken.tolist() == [[2, 1, 2], [4, 3, 4]]
    assert evaluate("NonZero1D", [np.array([False, True, True])])[0].tolist() == [[1, 2]]
