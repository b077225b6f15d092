"""Distances, sampling and neighbours, against their definitions in float64.

Which of several neighbours is kept is tested against torch-cluster, in tests/exporter.
"""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from native_cases import FLOATS, assert_identical, evaluate, on_every_runner, run

quickly = settings(derandomize=True, deadline=None, max_examples=30)
CASES = {
    "seed": st.integers(0, 2**32),
    "width": st.sampled_from([3, 1, 2, 6, 9, 33]),
    "dtype": st.sampled_from(FLOATS),
}


def lattice(rng, width, dtype):
    """Three clouds whose distances are exact, with many ties."""
    pointers = np.cumsum([0, *rng.choice([0, 1, 7, 11, 45, 130], 3)])
    return rng.integers(-4, 5, (pointers[-1], width)).astype(dtype), pointers


def squares(points, query):
    return np.square(points.astype(float) - query).sum(-1)


@on_every_runner
@quickly
@given(**CASES, p=st.sampled_from([2.0, 2.0, 1.0, np.inf]), offset=st.sampled_from([0, 1e4]))
def test_distances(run, seed, width, dtype, p, offset):
    rng = np.random.default_rng(seed)
    rows, columns = rng.choice([0, 1, 5, 17, 40], 2)
    x = rng.normal(offset, 1, (2, 1, rows, width)).astype(dtype)
    y = rng.normal(offset, 1, (rng.integers(1, 4), columns, width)).astype(dtype)
    near = min(rows, columns)  # A matrix product would lose these pairs.
    y[0, :near] = x[0, 0, :near] + 1e-3 * rng.integers(2, size=(near, 1))
    expected = np.linalg.norm(x[..., None, :].astype(float) - y[:, None], p, -1)
    (result,) = run("Distances", [x, y], p=p)
    assert (result.shape, result.dtype) == (expected.shape, dtype)
    np.testing.assert_allclose(result, expected, 5e-6 if dtype == np.float32 else 1e-14)


@on_every_runner
def test_a_point_that_is_not_finite_spoils_no_other_distance(run):
    x = np.random.default_rng(0).normal(size=(20, 12)).astype(np.float32)
    y = x + 1
    y[3, 0], y[5, 1] = np.nan, np.inf
    np.testing.assert_allclose(run("Distances", [x, y])[0], squares(x[:, None], y) ** 0.5, 5e-6)


@on_every_runner
@quickly
@given(**CASES)
def test_each_sample_is_the_first_of_the_farthest(run, seed, width, dtype):
    rng = np.random.default_rng(seed)
    x, pointers = lattice(rng, width, dtype)
    sizes = np.diff(pointers)
    counts, starts = rng.integers(sizes + 1), rng.integers(np.maximum(sizes, 1))
    expected = []
    for (first, last), count, start in zip(
        itertools.pairwise(pointers), counts, starts, strict=True
    ):
        taken = [first + start][:count]
        while len(taken) < count:
            taken.append(first + squares(x[first:last, None], x[taken]).min(1).argmax())
        expected += taken
    assert run("FarthestPoints", [x, pointers, counts, starts])[0].tolist() == expected


@on_every_runner
@quickly
@given(**CASES, count=st.sampled_from([5, 0, 1, 20, 2**62]), skip=st.integers(0, 1))
def test_neighbors(run, seed, width, dtype, count, skip):
    rng = np.random.default_rng(seed)
    (x, ptr_x), (y, ptr_y) = lattice(rng, width, dtype), lattice(rng, width, dtype)
    for points in (x, y):
        points[rng.random(points.shape) < 0.002] = rng.choice([np.nan, np.inf])
    inputs, limit = [x, y, ptr_x, ptr_y, np.array(count)], np.array(9 * width, dtype)
    (nearest,) = run("NearestNeighbors", inputs)
    (within,) = run("RadiusNeighbors", [*inputs, limit], skip_same=skip)
    for cloud in range(3):
        rows = np.arange(ptr_x[cloud], ptr_x[cloud + 1])
        for query in range(ptr_y[cloud], ptr_y[cloud + 1]):
            with np.errstate(invalid="ignore"):
                lengths = squares(x, y[query])
            found = nearest[1, nearest[0] == query]
            assert len(set(found) & set(rows)) == len(found)
            assert list(lengths[found]) == sorted(filter(np.isfinite, lengths[rows]))[:count]
            found = within[1, within[0] == query]
            allowed = set(rows[lengths[rows] < limit]) - ({query} if skip else set())
            assert len(set(found) & allowed) == len(found) == min(count, len(allowed))
    if run is not evaluate:  # The order is part of the format.
        assert_identical(nearest, evaluate("NearestNeighbors", inputs)[0])
        assert_identical(within, evaluate("RadiusNeighbors", [*inputs, limit], skip_same=skip)[0])


@pytest.mark.parametrize(
    ("op_type", "more"),
    [("Distances", None), ("NearestNeighbors", []), ("RadiusNeighbors", [np.array(9, np.float32)])],
)
def test_threads_change_no_bit(op_type, more):
    x, pointers = np.random.default_rng(0).normal(size=(1100, 12)), np.array([0, 700, 1100])
    inputs = [x.astype(np.float32)] * 2
    inputs += [] if more is None else [pointers, pointers, np.array(8), *more]
    assert_identical(run(op_type, inputs, threads=3)[0], run(op_type, inputs)[0])


@on_every_runner
@pytest.mark.parametrize(
    ("op_type", "inputs", "match"),
    [
        ("Distances", [(3,), (2, 3)], "rank 2 or more"),
        ("Distances", [(2, 3), (2, 4)], "number of coordinates"),
        ("Distances", [(2, 2, 3), (3, 2, 3)], "broadcast"),
        ("FarthestPoints", [(4,), [0, 4], [1], [0]], "must have rank 2"),
        ("FarthestPoints", [(4, 0), [0, 4], [1], [0]], "at least one coordinate"),
        ("FarthestPoints", [(4, 3), [], [], []], "at least one pointer"),
        ("FarthestPoints", [(4, 3), [0, 5], [1], [0]], "pointers that ascend"),
        ("FarthestPoints", [(4, 3), [-1, 4], [1], [0]], "pointers that ascend"),
        ("FarthestPoints", [(4, 3), [0, 4], [1, 1], [0, 0]], "one entry for each cloud"),
        ("FarthestPoints", [(4, 3), [0, 4], [-1], [0]], "counts holds -1"),
        ("FarthestPoints", [(4, 3), [0, 4], [2**62], [0]], "counts holds"),
        ("FarthestPoints", [(4, 3), [0, 4], [1], [4]], "starts holds 4"),
        ("FarthestPoints", [(4, 3), [0, 0], [1], [0]], "starts holds 0"),
        ("NearestNeighbors", [(4, 3), (4, 2), [0, 4], [0, 4], 1], "number of coordinates"),
        ("NearestNeighbors", [(4, 3), (4, 3), [0, 4], [0, 3, 2], 1], "pointers that ascend"),
        ("NearestNeighbors", [(4, 3), (4, 3), [0, 4], [0, 4], -1], "must not be negative"),
        ("RadiusNeighbors", [(4, 3), (4, 3), [0, 4], [0, 4], [1, 2], ()], "count must hold one"),
        ("RadiusNeighbors", [(4, 3), (4, 3), [0, 4], [0, 4], 1, (0,)], "radius must hold one"),
    ],
)
def test_bad_input_is_an_error(run, op_type, inputs, match):
    """A tuple stands for real numbers of that shape."""
    arrays = [np.ones(x) if isinstance(x, tuple) else np.array(x, np.int64) for x in inputs]
    with pytest.raises(Exception, match=match):
        run(op_type, arrays)


@on_every_runner
def test_another_norm_is_an_error(run):
    with pytest.raises(Exception, match="'p' must be 1, 2 or infinity"):
        run("Distances", [np.ones((2, 3))] * 2, p=3.0)
