"""Inputs for the operators of domain opferry, and their results worked out the slow way.

This also runs on old versions of NumPy and ONNX Runtime, where opferry is not installed.
"""

import ctypes
import math
import os
from fractions import Fraction
from functools import partial
from unittest import mock

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hypothesis import strategies as st


def _library():
    if path := os.environ.get("OPFERRY_TEST_LIBRARY"):  # CI's build with sanitizers.
        return path
    import opferry

    return opferry.library_path()


LIBRARY = _library()
_paths = ctypes.CDLL(LIBRARY).OpferrySimdPaths
_paths.restype = ctypes.c_char_p
SIMD_PATHS = _paths().decode().split()
FLOATS = [np.float32, np.float64]
_INTEGER_OUTPUTS = {
    name: {place: dtype}
    for place, dtype, names in (
        (0, np.int64, "NonZero1D FarthestPoints NearestNeighbors RadiusNeighbors"),
        (1, np.int64, "ScatterWithArg Select CumMax CumMin LeastSquares"),
        (1, np.int32, "Inverse Cholesky"),
    )
    for name in names.split()
}


def one_node(op_type, inputs, outputs=1, **attributes):
    """Return a model and its feeds. ``inputs`` holds arrays, and None for one left out."""
    names = ["" if array is None else f"input{i}" for i, array in enumerate(inputs)]
    feeds = {name: array for name, array in zip(names, inputs, strict=True) if name}
    integers = _INTEGER_OUTPUTS.get(op_type, {})
    results = {f"output{i}": integers.get(i, inputs[0].dtype) for i in range(outputs)}

    def info(name, dtype):
        element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return onnx.helper.make_tensor_value_info(name, element, None)

    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op_type, names, results, domain="opferry", **attributes)],
        op_type,
        [info(name, array.dtype) for name, array in feeds.items()],
        [info(name, dtype) for name, dtype in results.items()],
    )
    opsets = [onnx.helper.make_opsetid("", 18), onnx.helper.make_opsetid("opferry", 1)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9), feeds


def session(model, simd="", threads=1, library=LIBRARY):
    options = ort.SessionOptions()
    options.register_custom_ops_library(library)
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    # One allocation for each tensor lets a sanitizer see where it ends.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    with mock.patch.dict(os.environ, OPFERRY_SIMD=simd):
        return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def run(op_type, inputs, outputs=1, *, simd="", threads=1, **attributes):
    model, feeds = one_node(op_type, inputs, outputs, **attributes)
    return session(model, simd, threads).run(None, feeds)


def evaluate(op_type, inputs, outputs=1, **attributes):
    opferry = pytest.importorskip("opferry", reason="an old ONNX Runtime gets only the library")
    model, feeds = one_node(op_type, inputs, outputs, **attributes)
    return opferry.Evaluator(model).run(None, feeds)


def on_every_runner(test):
    """Call a test with ``run`` as each SIMD path of the library, and as the NumPy twin."""
    paths = [path for path in SIMD_PATHS if path != "avx512"]  # It shares these loops with avx2.
    runners = [*(partial(run, simd=path) for path in paths), evaluate]
    return pytest.mark.parametrize("run", runners, ids=[*paths, "twin"])(test)


def assert_identical(actual, expected):
    """The same shape, type and values, with the same signs on zeros."""
    np.testing.assert_array_equal(actual, expected, strict=True)
    zeros = expected == 0
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))


def awkward_values(rng, shape, dtype):
    """Many ties, and a few values of every special kind."""
    if np.issubdtype(dtype, np.integer):
        special = [np.iinfo(dtype).min, np.iinfo(dtype).max]
    else:
        special = [np.nan, np.inf, -np.inf, -0.0, np.finfo(dtype).min, 0.1, 1 / 3]
    plain = rng.integers(-3, 4, shape).astype(dtype)
    return np.where(rng.random(shape) < 0.15, rng.choice(np.array(special, dtype), shape), plain)


@st.composite
def scatters(draw):
    """Draw ``(op_type, inputs, attributes)``, in every layout that the format allows."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))

    def chance(probability):
        return rng.random() < probability

    def thinned(shape):
        return [1 if chance(0.6) and (i != axis or chance(0.1)) else n for i, n in enumerate(shape)]

    dtype = draw(st.sampled_from([*FLOATS, *FLOATS, np.int32, np.int64]))
    rank = draw(st.sampled_from([2, 1, 2, 3, 4]))
    axis = int(rng.integers(max(rank - chance(0.7), 1)))
    shape = [int(n) for n in rng.integers(1, 4, rank)]
    shape[-1] = int(rng.choice([1, 2, 3, 4, 7, 8, 17, 33, 64, 70]))
    shape[axis] = int(rng.integers(1, 9))
    if chance(0.1):
        shape[rng.integers(rank)] = 0
    data_shape = [n + chance(0.1) for n in shape]
    nodes = data_shape[axis] = int(rng.integers(1, 5))

    rows = weights = start = expand_to = None
    updates_shape = list(shape)
    if chance(0.5):
        weights_shape = thinned(shape)
        updates_shape = [
            1 if w == n and chance(0.15) else n for w, n in zip(weights_shape, shape, strict=True)
        ]
        weights = awkward_values(rng, weights_shape, dtype)
        weights = weights[0, ...] if len(weights) == 1 else weights
    if chance(0.5):
        rows = rng.integers(-3, 3, updates_shape[axis])
        updates_shape[axis] = 3
    if chance(0.5):
        start = awkward_values(rng, (), dtype)
    form = draw(st.sampled_from(["vector", "expanded", "expanded", "full"]))
    crop = int(chance(0.2))
    if crop:
        shape = [max(n - chance(0.5), 0) for n in shape]
    indices_shape = {"vector": shape[axis], "expanded": thinned(shape), "full": shape}[form]
    if form == "expanded":
        expand_to = np.array(
            [1 if i == n and chance(0.5) else n for i, n in zip(indices_shape, shape, strict=True)]
        )
    data, updates = (awkward_values(rng, size, dtype) for size in (data_shape, updates_shape))
    indices = rng.integers(-nodes, nodes, indices_shape)

    op_type, attributes = draw(st.sampled_from(REDUCTIONS))
    attributes = {**attributes, "crop": crop, "axis": axis - rank * chance(0.5)}
    return op_type, [data, indices, updates, expand_to, rows, weights, start], attributes


REDUCTIONS = [
    *[("Scatter", {"reduction": name}) for name in ("sum", "mean", "min", "max")],
    *[("Scatter", {"reduction": name, "propagate_nan": 0}) for name in ("min", "max")],
    *[("ScatterWithArg", {"reduction": name}) for name in ("min", "max")],
]


@np.errstate(all="ignore")
def scatter_by_loop(op_type, inputs, axis, crop, reduction, propagate_nan=1):
    data, indices, messages, expand_to, rows, weights, start = inputs
    axis %= data.ndim
    messages = messages if rows is None else messages.take(rows, axis)
    messages = messages if weights is None else messages * weights
    if expand_to is not None:
        indices = indices * np.ones(expand_to, np.int64)
    if indices.ndim == 1:
        messages = messages.take(range(len(indices)), axis) if crop else messages
        indices = indices.reshape(indices.shape + (1,) * (data.ndim - 1 - axis))
    elif crop:
        messages = messages[tuple(slice(n) for n in indices.shape)]
    indices = np.broadcast_to(indices, messages.shape)

    received = {}
    for place in np.ndindex(messages.shape):
        cell = (*place[:axis], indices[place] % data.shape[axis], *place[axis + 1 :])
        received.setdefault(cell, []).append((place[axis], messages[place]))

    def beats(first, second):
        return first > second if reduction == "max" else first < second

    output, arg = data.copy(), np.full(data.shape, messages.shape[axis])
    for cell, arrivals in received.items():
        kept = data[cell] if start is None else start[()]
        for position, value in arrivals:
            if op_type == "ScatterWithArg":
                if beats(value, kept):
                    kept = output[cell] = value
                    arg[cell] = position
            elif reduction in ("sum", "mean"):
                kept = kept + value
            elif not (beats(kept, value) or (propagate_nan and np.isnan(kept))):
                kept = value
        if reduction == "mean":
            count = data.dtype.type(len(arrivals) + (start is None))
            kept = kept / count if data.dtype.kind == "f" else kept // count
        if op_type == "Scatter":
            output[cell] = kept
    return [output, arg] if op_type == "ScatterWithArg" else [output]


def _bad(match, **changes):
    inputs = {
        "data": np.zeros((3, 8), np.float32),
        "indices": np.array([0, 1]),
        "updates": np.ones((2, 8), np.float32),
        **dict.fromkeys(["shape", "rows", "weights", "start"]),
    }
    for name in inputs:
        if name in changes:
            dtype = np.int64 if name in ("indices", "shape", "rows") else np.float32
            inputs[name] = np.asarray(changes.pop(name), dtype)
    return list(inputs.values()), {"reduction": "max", **changes}, match


#: Inputs, attributes, and what the error must say.
BAD_SCATTERS = [
    *[_bad(f"indices holds {i}, .* length 3", indices=[0, i]) for i in (3, -4, 2**32, -(2**63))],
    *[_bad(f"rows holds {i}, .* length 2", rows=[0, i]) for i in (2, -3, 2**63 - 1)],
    _bad("indices holds 3", indices=np.full((2, 8), 3)),
    _bad("rows holds 2", indices=np.zeros((2, 8)), rows=[0, 2]),
    _bad("indices holds 0, .* length 0", data=np.zeros((0, 8))),
    _bad("rows holds 0, .* length 0", updates=np.zeros((0, 8)), rows=[0, 0]),
    _bad("do not match", indices=[0, 1, 2]),
    _bad("do not match", indices=[0]),
    _bad("do not match", indices=[0, 1, 2], crop=1),
    _bad("do not match", indices=0),
    _bad("do not match", indices=[[0], [1]]),
    _bad("do not match", indices=[[0], [1]], shape=[2, 4]),
    _bad("do not match", indices=[[0], [1]], shape=[1, 2, 8]),
    _bad("do not match", rows=[0, 1, 0]),
    _bad("do not match|do not fit", weights=np.ones((1, 2, 8))),
    _bad("broadcast|negative", indices=[[0], [1]], shape=[-2, 8]),
    _bad("broadcast", weights=[1, 2]),
    _bad("do not fit", updates=np.ones((2, 9))),
    _bad("differ in rank", updates=[1, 2]),
    _bad("rank 1", rows=[[0, 1]]),
    _bad("one value", start=[]),
    _bad("axis 2 is out of", axis=2),
    _bad("axis -3 is out of", axis=-3),
    _bad("axis 0 is out of", data=0, indices=0, updates=0),
    _bad("'axis' must be", axis=1.0),
    _bad("'reduction' must be", reduction="mul"),
    _bad("'reduction' must be", reduction=1),
]


@st.composite
def variances(draw):
    """Draw ``(x, attributes)``. The offset can be a million times the spread."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = [int(n) for n in rng.integers(1, 4, draw(st.sampled_from([2, 0, 1, 3, 4, 5])))]
    if shape:
        shape[rng.integers(len(shape))] = int(rng.choice([2, 5, 16, 37, 150]))
    offset = draw(st.sampled_from([0, 1e4, -1e6]))
    x = np.asarray(rng.normal(offset, 1, shape), draw(st.sampled_from(FLOATS)))
    attributes = {
        "correction": draw(st.sampled_from([0.0, 1.0, 0.5, -1.0])),
        "keepdims": draw(st.integers(0, 1)),
        "root": draw(st.integers(0, 1)),
    }
    axes = [int(axis) for axis in rng.permutation(len(shape)) if rng.random() < 0.5]
    if axes:
        attributes["axes"] = [axis - len(shape) * int(rng.integers(2)) for axis in axes]
    return x, attributes


def variance_by_fractions(x, correction, keepdims, root, axes=None):
    """The variance and the mean, exact until the final rounding."""
    axes = sorted(axis % x.ndim for axis in axes) if axes else list(range(x.ndim))
    count = math.prod(x.shape[axis] for axis in axes)
    results = []
    for series in np.moveaxis(x, axes, range(-len(axes), 0)).reshape(-1, count).tolist():
        values = [Fraction(value) for value in series]
        mean = sum(values) / count
        squares = sum((value - mean) ** 2 for value in values)
        spread = squares / Fraction(count - correction) if count > correction else math.nan
        results.append((math.sqrt(spread) if root else spread, mean))
    shape = x.sum(tuple(axes), keepdims=bool(keepdims)).shape
    return [np.array(column, x.dtype).reshape(shape) for column in zip(*results, strict=True)]
