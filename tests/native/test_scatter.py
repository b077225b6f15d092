from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from native_cases import (
    BAD_SCATTERS,
    REDUCTIONS,
    SIMD_PATHS,
    assert_identical,
    one_node,
    run,
    scatter_by_loop,
    scatters,
    session,
)


def output_count(op_type):
    return 2 if op_type == "ScatterWithArg" else 1


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=600)
@given(case=scatters())
def test_every_simd_path_matches_a_plain_loop(case):
    op_type, inputs, attributes = case
    expected = scatter_by_loop(op_type, inputs, **attributes)
    for simd in SIMD_PATHS:
        results = run(op_type, inputs, len(expected), simd=simd, **attributes)
        for result, reference in zip(results, expected, strict=True):
            assert_identical(result, reference)


@pytest.mark.parametrize(
    ("shape", "axis", "per_element"),
    [
        ((9000, 67), 0, False),
        ((3, 9000, 64), 1, False),
        ((400, 300, 8), 1, False),
        ((3000, 100), 0, True),
        ((300, 700), 1, True),
    ],
)
def test_large_sum_is_exact_for_any_thread_count(shape, axis, per_element):
    rng = np.random.default_rng(0)
    updates = rng.normal(size=shape).astype(np.float32)
    data = np.ones((*shape[:axis], 211, *shape[axis + 1 :]), np.float32)
    # Squaring crowds the messages onto a few nodes.
    indices = (211 * rng.random(shape if per_element else shape[axis]) ** 2).astype(np.int64)
    cells = list(np.indices(shape, sparse=True))
    cells[axis] = indices if per_element else indices.reshape(cells[axis].shape)
    expected = data.copy()
    np.add.at(expected, tuple(cells), updates)
    for threads in (1, 3):
        inputs = [data, indices, updates]
        (result,) = run("Scatter", inputs, axis=axis, reduction="sum", threads=threads)
        assert_identical(result, expected)


@pytest.mark.parametrize("nodes", [50, 70_000])
def test_messages_that_outgrow_the_cache(nodes):
    rng = np.random.default_rng(0)
    x, weights = rng.random((nodes, 4), np.float32), rng.random((300_001, 1), np.float32)
    rows, indices = rng.integers(-nodes, nodes, size=(2, len(weights)))
    expected = x.copy()
    np.add.at(expected, indices, x[rows] * weights)
    inputs = [x, indices, x, None, rows, weights]
    assert_identical(run("Scatter", inputs, reduction="sum", threads=3)[0], expected)


@pytest.mark.parametrize(("op_type", "attributes"), REDUCTIONS)
def test_sorted_rows_on_threads_match_the_walk_over_cells(op_type, attributes):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(500, 70)).astype(np.float32)
    rows, indices = rng.integers(500, size=(2, 6000))
    weights = rng.random((6000, 1), np.float32)
    count = output_count(op_type)
    fused = run(op_type, [x, indices, x, None, rows, weights], count, threads=3, **attributes)
    spelled_out = [x, np.repeat(indices[:, None], 70, 1), x[rows] * weights]
    for result, expected in zip(fused, run(op_type, spelled_out, count, **attributes), strict=True):
        assert_identical(result, expected)


@pytest.mark.parametrize("op_type", ["Scatter", "ScatterWithArg"])
@pytest.mark.parametrize(("inputs", "attributes", "match"), BAD_SCATTERS)
def test_bad_input_is_an_error(op_type, inputs, attributes, match):
    with pytest.raises(Exception, match=match):
        run(op_type, inputs, output_count(op_type), **attributes)


def test_error_on_a_worker_thread_names_the_first_bad_index_and_spares_the_session():
    indices = np.zeros((400, 500), np.int64)
    inputs = [np.zeros((400, 3), np.float32), indices, np.ones((400, 500), np.float32)]
    model, feeds = one_node("Scatter", inputs, axis=1, reduction="sum")
    runner = session(model, threads=3)
    indices[250, 0], indices[399, 0] = 7, 8
    with pytest.raises(Exception, match="indices holds 7"):
        runner.run(None, feeds)
    indices[:] = 1
    assert runner.run(None, feeds)[0].tolist() == [[0, 500, 0]] * 400


def test_size_that_overflows_is_an_error():
    wide = np.empty((0, 1, 2**31), np.float32)
    inputs = [wide, np.zeros((1, 1, 1), np.int64), wide, np.array([0, 2**29, 2**31])]
    inputs += [None, np.empty((0, 2**29, 1), np.float32)]
    with pytest.raises(Exception, match="overflows"):
        run("Scatter", inputs, axis=1, reduction="sum")


def test_one_session_serves_several_callers_at_once():
    indices = np.arange(4000) % 50
    ones = np.ones((4000, 64), np.float32)
    model, feeds = one_node("Scatter", [0 * ones[:50], indices, ones], reduction="sum")
    runner = session(model, threads=2)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda k: runner.run(None, {**feeds, "input2": k * ones}), range(16))
    assert [np.unique(result).tolist() for result in results] == [[80 * k] for k in range(16)]
