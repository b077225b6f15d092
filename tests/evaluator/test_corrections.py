"""Operators that ``onnx.reference`` gets wrong, held against ONNX Runtime's float32 kernels."""

import numpy as np
import onnxruntime
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_models import parse

import opferry


def assert_agrees_with_ort(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    expected = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    for got, want in zip(opferry.Evaluator(model).run(None, feeds), expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)


POOLS = ["AveragePool<", "AveragePool<count_include_pad = 1, ", "LpPool<p = 3, "]
POOLS += ["MaxPool<", "MaxPool<storage_order = 1, "]


@settings(max_examples=150)
@given(st.sampled_from(POOLS), st.data())
def test_pooling_windows_lie_where_orts_do(operator, data):
    def pair(low, high):
        return data.draw(st.lists(st.integers(low, high), min_size=2, max_size=2))

    kernel, dilations = pair(1, 4), pair(1, 2)
    pads = [data.draw(st.integers(0, taps - 1)) for taps in kernel * 2]
    sizes = [d * (k - 1) + more for k, d, more in zip(kernel, dilations, pair(1, 4), strict=True)]
    declared, names = ("float[] y, int64[] i", "y, i") if "Max" in operator else ("float[] y", "y")
    model = parse(f"""g (float[2, 2, H, W] x) => ({declared}) {{ {names} = {operator}
      kernel_shape = {kernel}, dilations = {dilations}, pads = {pads}, strides = {pair(1, 4)},
      ceil_mode = {data.draw(st.integers(0, 1))}>(x) }}""")
    x = np.random.default_rng(0).integers(-4, 4, (2, 2, *sizes))  # With ties.
    assert_agrees_with_ort(model, {"x": x.astype(np.float32)})


OPERATORS = {
    "RNN<": (1, 1),
    "GRU<": (3, 2),
    "GRU<linear_before_reset = 1, ": (3, 2),
    "LSTM<": (4, 3),
    "LSTM<input_forget = 1, ": (4, 3),
}


@settings(max_examples=150)
@given(
    st.sampled_from(list(OPERATORS)),
    st.sampled_from(["forward", "reverse", "bidirectional"]),
    st.sampled_from(["", ", clip = 0.4"]),
    st.sampled_from(["", "Relu", "Softsign", "LeakyRelu", "Elu", "HardSigmoid", "ScaledTanh"]),
    st.lists(st.integers(1, 4), min_size=2, max_size=2),
    st.integers(3, 8),
)
def test_recurrent_layers_obey_every_attribute(operator, direction, more, last, lengths, count):
    (gates, functions), d = OPERATORS[operator], 1 + (direction == "bidirectional")
    if last:
        names = ", ".join(f'"{name}"' for name in ["Sigmoid", "Tanh", last][-functions:] * d)
        more += f", activations = [{names}]"
        more += f", activation_alpha = {[0.3] * d}, activation_beta = {[0.6] * d}"
    shapes = {"x": [4, 2, 5], "w": [d, 3 * gates, 5], "r": [d, 3 * gates, 3], "b": [d, 6 * gates]}
    shapes |= {"n": [2], "h": [d, 2, 3]} | ({"c": [d, 2, 3], "p": [d, 9]} if gates == 4 else {})
    random = np.random.default_rng(0)
    feeds = {k: random.uniform(-1, 1, shapes[k]).astype("f") for k in list(shapes)[:count]}
    feeds |= {"n": np.int32(lengths)} if "n" in feeds else {}
    inputs = ", ".join(f"{'int32' if k == 'n' else 'float'}{shapes[k]} {k}" for k in feeds)
    outputs = ["y", "yh", "yc"][: 2 + (gates == 4)]
    model = parse(f"""g ({inputs}) => ({", ".join(f"float[] {name}" for name in outputs)}) {{
      {", ".join(outputs)} = {operator} hidden_size = 3, direction = "{direction}" {more}>
        ({", ".join(feeds)}) }}""")
    assert_agrees_with_ort(model, feeds)


@settings(max_examples=60)
@given(st.booleans(), st.integers(1, 3), st.integers(1, 3), st.data())
def test_convolutions_of_any_rank(transposed, rank, groups, data):
    def each_axis(low, high):
        return data.draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    (inner, outer), strides = (data.draw(st.integers(1, 2)) for _ in "io"), each_axis(1, 3)
    attributes = f"group = {groups}, strides = {strides}, dilations = {each_axis(1, 2)}"
    attributes += f", pads = {each_axis(0, 1) + each_axis(0, 2)}"
    if transposed:
        attributes += f", output_padding = {[data.draw(st.integers(0, s - 1)) for s in strides]}"
    channels = [groups * inner, outer] if transposed else [groups * outer, inner]
    shapes = {"x": [2, groups * inner, *each_axis(5, 6)], "w": channels + each_axis(1, 3)}
    shapes["b"] = [groups * outer]
    inputs = ", ".join(f"float{shape} {name}" for name, shape in shapes.items())
    operator = "ConvTranspose" if transposed else "Conv"
    model = parse(f"g ({inputs}) => (float[] y) {{ y = {operator}<{attributes}>(x, w, b) }}")
    random = np.random.default_rng(0)
    assert_agrees_with_ort(model, {k: random.random(v, np.float32) for k, v in shapes.items()})
