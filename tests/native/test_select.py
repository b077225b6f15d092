import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from native_cases import FLOATS, assert_identical, run


@settings(derandomize=True, deadline=None, max_examples=80)
@given(
    x=arrays.arrays(
        st.sampled_from([*FLOATS, np.int32, np.int64]), arrays.array_shapes(min_side=0, max_side=4)
    ),
    data=st.data(),
)
def test_take_matches_numpy(x, data):
    axis = data.draw(st.integers(-x.ndim, x.ndim - 1))
    length = x.shape[axis]
    picks = data.draw(st.lists(st.integers(-length, length - 1))) if length else []
    indices = np.array(picks, np.int64)
    assert_identical(run("Take", [x, indices], axis=axis)[0], x.take(indices, axis))


@pytest.mark.parametrize("width", [1, 3])
def test_large_take_on_threads(width):
    rng = np.random.default_rng(0)
    x, indices = rng.normal(size=(3, 100, width)), rng.integers(100, size=50_001)
    assert_identical(run("Take", [x, indices], axis=1, threads=3)[0], x[:, indices])


@pytest.mark.parametrize(
    ("shape", "indices", "axis", "match"),
    [
        ((3,), [3], 0, "indices holds 3"),
        ((3, 2), [-4], 0, "indices holds -4"),
        ((3, 0), [3], 0, "indices holds 3"),
        ((0, 2), [0], 0, "length 0"),
        ((3,), [[0]], 0, "rank 1"),
        ((3,), [0], 1, "axis 1 is out of range"),
        ((0, 2**29, 2**29, 1), [0] * 4, 3, "overflows"),
    ],
)
def test_bad_take_is_an_error(shape, indices, axis, match):
    with pytest.raises(Exception, match=match):
        run("Take", [np.empty(shape, np.float32), np.array(indices)], axis=axis)


@pytest.mark.parametrize("size", [0, 1, 9, 100_003])
@pytest.mark.parametrize("density", [0, 1e-4, 0.5, 1])
def test_nonzero_matches_numpy(size, density):
    mask = np.random.default_rng(0).random(size) < density
    mask = (mask.view(np.uint8) * 2).view(bool)  # True need not be stored as 1.
    assert_identical(run("NonZero1D", [mask], threads=3)[0], np.flatnonzero(mask)[None])


def test_nonzero_needs_a_vector():
    with pytest.raises(Exception, match="rank 1"):
        run("NonZero1D", [np.ones((2, 2), bool)])
