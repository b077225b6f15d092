"""Sums in blocks against NumPy in float64, on graphs that are built without PyTorch."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx_ir.passes import common

from opferry.graph.builder import FLOAT, OPSET, Traced, op, recording
from opferry.graph.sums import Reduction, running_sum

REFERENCES = {
    "ReduceSum": np.sum,
    "ReduceMean": np.mean,
    "ReduceL1": lambda x, **options: np.abs(x).sum(**options),
    "ReduceL2": lambda x, **options: np.sqrt((x * x).sum(**options)),
    "ReduceSumSquare": lambda x, **options: (x * x).sum(**options),
}
LENGTHS = st.sampled_from([0, 1, 64, 512, 513, 1009, 2 * 2053, 4096, 4097, 4099, 20_000, 262_147])


@st.composite
def tensors(draw):
    """Values far from zero with one long axis, and its declared shape with some axes dynamic."""
    shape = draw(st.lists(st.integers(1, 2), max_size=3))
    shape.insert(draw(st.integers(0, len(shape))), draw(LENGTHS))
    declared = [f"n{axis}" if draw(st.booleans()) else size for axis, size in enumerate(shape)]
    return np.random.default_rng(0).normal(1e4, 1, shape).astype(np.float32), declared


def run(build, array, declared):
    x = Traced(name="x", type=ir.TensorType(FLOAT), shape=ir.Shape(declared))
    with recording() as nodes:
        y = op.Identity(build(x))
    graph = ir.Graph([x], [y], nodes=nodes, opset_imports={"": OPSET}, name="sum")
    model = ir.Model(graph, ir_version=10)
    for number, node in enumerate(graph.all_nodes()):
        node.outputs[0].name = f"value_{number}"
    common.NameFixPass()(model)
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    return session.run(None, {"x": array})[0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(max_examples=80, deadline=None, derandomize=True)
@given(tensors(), st.sampled_from(list(REFERENCES)), st.booleans(), st.data())
def test_reductions(tensor, op_type, keepdims, data):
    x, declared = tensor
    axes = sorted(data.draw(st.sets(st.integers(0, x.ndim - 1), min_size=1)))
    got = run(
        Reduction(op_type, axes, int(keepdims), data.draw(st.booleans())).accurate, x, declared
    )
    expected = REFERENCES[op_type](x.astype(np.float64), axis=tuple(axes), keepdims=keepdims)
    assert got.shape == expected.shape
    is_image = axes == [2, 3] and all(isinstance(side, str) for side in declared[2:])
    assume(not is_image or max(x.shape) <= 4096)  # The limit that the manual states.
    np.testing.assert_allclose(got, expected, rtol=1e-6 if x.size > 100_000 else 5e-6)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(tensors())
def test_running_sums(tensor):
    x, declared = tensor
    axis = 0 if not x.size else int(np.argmax(x.shape))
    got = run(lambda value: running_sum(value, axis), x, declared)
    np.testing.assert_allclose(got, x.astype(np.float64).cumsum(axis), rtol=1e-6)


@pytest.mark.parametrize("length", [1024, 1009])
def test_special_values_stay_in_their_own_sums(length):
    x = np.ones((length, 4), np.float32)
    x[700, 0], x[700, 1], x[3, 2], x[-1, 2] = np.inf, np.nan, np.inf, -np.inf
    got = run(Reduction("ReduceMean", [0], 0, branches=True).accurate, x, ["n", 4])
    np.testing.assert_allclose(got, [np.inf, np.nan, np.nan, 1], rtol=1e-6)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(run(lambda v: running_sum(v, 0), x, ["n", 4]), x.cumsum(0))
