import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from native_cases import FLOATS, SIMD_PATHS, assert_identical, run

ANY_FLOATS = arrays.arrays(
    st.sampled_from(FLOATS), arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=9)
)
every_path = pytest.mark.parametrize("simd", SIMD_PATHS)


def assert_is_log(y, x):
    with np.errstate(all="ignore"):
        exact = np.log(x.astype(np.longdouble))
    assert (y.shape, y.dtype) == (x.shape, x.dtype)
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(y[~finite], exact[~finite])
    error = abs(y[finite] - exact[finite]) / np.spacing(abs(exact[finite]).astype(x.dtype))
    assert error.max(initial=0) < 1


@every_path
@settings(derandomize=True, deadline=None, max_examples=60)
@given(x=ANY_FLOATS)
def test_log_of_any_tensor(simd, x):
    assert_is_log(run("Log", [x], simd=simd)[0], x)


@every_path
def test_log_across_all_bit_patterns(simd):
    x = np.arange(0, 2**32, 20011, dtype=np.uint64).astype(np.uint32).view(np.float32)
    assert_is_log(run("Log", [x], simd=simd)[0], x)


@every_path
@pytest.mark.parametrize("special", [0.0, -0.0, -1, 1e-45, 1.1e-38, np.inf, -np.inf, np.nan, 1])
def test_log_of_one_special_value_in_any_lane(simd, special):
    x = np.where(np.eye(67, dtype=bool), special, 2.5).astype(np.float32)
    assert_is_log(run("Log", [x], simd=simd)[0], x)


@every_path
@settings(derandomize=True, deadline=None, max_examples=60)
@given(x=ANY_FLOATS, alpha=st.floats(-2, 2, width=32))
def test_leaky_relu_of_any_tensor(simd, x, alpha):
    with np.errstate(all="ignore"):
        expected = np.where(x < 0, x * x.dtype.type(alpha), x)
    assert_identical(run("LeakyRelu", [x], simd=simd, alpha=alpha)[0], expected)


def test_leaky_relu_has_the_default_slope_of_onnx():
    assert run("LeakyRelu", [np.float32([-1, 2])])[0].tolist() == [np.float32(-0.01), 2]


@pytest.mark.parametrize("alpha", [1, "0.5", [0.5]])
def test_attribute_of_the_wrong_type_is_not_taken_for_absent(alpha):
    with pytest.raises(Exception, match="'alpha' must be a float"):
        run("LeakyRelu", [np.float32([-1])], alpha=alpha)


@pytest.mark.parametrize("op_type", ["Log", "LeakyRelu"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_threads_change_nothing(op_type, dtype):
    x = np.random.default_rng(0).normal(size=300_007).astype(dtype)
    assert_identical(run(op_type, [x], threads=3)[0], run(op_type, [x])[0])


def test_unknown_simd_path_is_refused():
    with pytest.raises(Exception, match="no SIMD path 'mmx'.*portable"):
        run("Log", [np.float32([1])], simd="mmx")
