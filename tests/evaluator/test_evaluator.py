"""What is particular to the evaluator. ONNX Runtime is the reference for control flow."""

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_models import abs_model, custom_model, function, parse

import opferry

X = np.array([-2, 3, -5], np.float32)
BUILT_IN, CUSTOM = "onnx.reference:cpu:ai.onnx:Abs", "python:cpu:ai.onnx:Abs"


def assert_agrees_with_ort(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    expected = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    for got, want in zip(opferry.Evaluator(model).run(None, feeds), expected, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("node", ["Softmax", "LogSoftmax<axis = -2>", "Hardmax<axis = 1>"])
def test_softmax_follows_its_opset(node, opset):
    model = parse(f"g (float[2, 3, 4] x) => (float[] y) {{ y = {node}(x) }}", opset)
    feeds = {"x": np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)}
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    np.testing.assert_allclose(opferry.Evaluator(model).run(None, feeds), expected, rtol=1e-5)


def test_a_kernel_comes_and_goes_between_runs():
    text = "g (float[3] x) => (float[3] y) { y = local.F(x) }"
    evaluator = opferry.Evaluator(parse(text + function("F (a) => (b) { b = Abs(a) }")))

    def state():
        return evaluator.kernel_name("", "Abs"), evaluator.run(None, {"x": X})[0].tolist()

    assert state() == (BUILT_IN, [2, 3, 5])
    evaluator.register_custom_kernel("ai.onnx", "Abs", lambda node, x: -x)
    assert state() == (CUSTOM, [2, -3, 5])
    evaluator.unregister_custom_kernel("", "Abs")
    assert state() == (BUILT_IN, [2, 3, 5])
    assert evaluator.kernel_calls == {BUILT_IN: 2, CUSTOM: 1, "model:cpu:local:F": 3}
    with pytest.raises(KeyError, match="No custom kernel"):
        evaluator.unregister_custom_kernel("", "Abs")


def test_a_custom_operator_may_get_its_kernel_late():
    evaluator = opferry.Evaluator(custom_model())
    with pytest.raises(KeyError, match="no kernel"):
        evaluator.kernel_name("my", "Op")
    evaluator.register_custom_kernel("my", "Op", lambda node, x: x + 1)
    assert evaluator.run(["y"], {"x": X})[0].tolist() == [-1, 4, -4]
    assert evaluator.kernel_name("opferry", "Log") == "opferry:cpu:opferry:Log"


def test_kernels_take_and_return_strings_and_sequences():
    text = "g (string[2] s) => (string[2] t) { parts = my.Split(s) t = my.Join(parts) }"
    kernels = {
        ("my", "Split"): lambda node, s: [s[:1], s[1:]],
        ("my", "Join"): lambda node, parts: np.concatenate(parts[::-1]),
    }
    (t,) = opferry.Evaluator(parse(text), kernels).run(None, {"s": np.array(["a", "é"])})
    assert t.tolist() == ["é", "a"]


def test_inner_values_can_be_read_and_weights_cannot_be_changed():
    text = "g (float[3] x) => (float[3] y) <float[3] w = {1, 2, 3}> { t = Add(x, w) y = Neg(t) }"
    evaluator = opferry.Evaluator(parse(text))
    evaluator.run(["w"], {"x": X})[0][:] = 0
    assert evaluator.run(["t"], {"x": X})[0].tolist() == [-1, 5, -2]


@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (None, {}, "'x' is missing"),
        (None, {"x": X, "z": X}, r"no input \['z'\]"),
        (None, {"x": X.astype(float)}, "is float64; the model expects float32"),
        (["q"], {"x": X}, r"no value \['q'\]"),
        ("y", {"x": X}, "list of names"),
    ],
)
def test_bad_arguments(names, feeds, message):
    with pytest.raises((TypeError, ValueError), match=message):
        opferry.Evaluator(abs_model()).run(names, feeds)


def test_a_failing_built_in_is_named():
    model = parse("g (float[N] x, float[M] z) => (float[N] y) { [sum] y = Add(x, z) }")
    with pytest.raises(RuntimeError, match="'onnx.reference:cpu:ai.onnx:Add' at node 'sum'"):
        opferry.Evaluator(model).run(None, {"x": X, "z": X[:2]})


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(0, 4), st.sampled_from(['n, ""', "n, go", '"", go']), st.booleans())
def test_loop(trips, limits, go):
    # The body's x shadows the graph's, and its scan outputs have ranks 0 and 2.
    model = parse(f"""g (int64 n, bool go, float[2, 3] x) => (float[] y, int64[] is, float[] xs) {{
      y, is, xs = Loop({limits}, x) <body = b (int64 i, bool c, float[2, 3] x)
          => (bool d, float[2, 3] next, int64 j, float[2, 3] seen) {{
        two = Constant<value = int64 {{2}}>()  d = Less(i, two)
        next = Add(x, x)  j = Mul(i, n)  seen = Neg(x) }}> }}""")
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert_agrees_with_ort(model, {"n": np.array(trips), "go": np.array(go), "x": x})


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(-2, 1), st.integers(0, 1), st.integers(-2, 1), st.integers(0, 1))
def test_scan(axis_in, direction_in, axis_out, direction_out):
    model = parse(f"""g (float[3] s, float[3, 3] x) => (float[] last, float[] all) {{
      last, all = Scan(s, x) <num_scan_inputs = 1,
        scan_input_axes = [{axis_in}], scan_input_directions = [{direction_in}],
        scan_output_axes = [{axis_out}], scan_output_directions = [{direction_out}],
        body = b (float[3] a, float[3] row) => (float[3] sum, float[3] out) {{
          sum = Add(a, row)  out = Mul(sum, s) }}> }}""")
    assert_agrees_with_ort(model, {"s": X, "x": np.arange(9, dtype=np.float32).reshape(3, 3)})


@pytest.mark.parametrize(
    "text",
    [
        """g (float[3] x) => (float[] y) { s = SequenceConstruct(x, x)
          t = SequenceMap(s, x) <body = b (float[3] a, float[3] c) => (float[3] r) {
            m = Mul(a, c) r = Add(m, x) }>
          y = ConcatFromSequence<axis = 0>(t) }""",
        """g (float[3] x) => (float[] y, bool has) { o = Optional(x) y = OptionalGetElement(o)
          e = Optional<type = float[3]>() has = OptionalHasElement(e) }""",
        # Called before it is defined, with an attribute passed on to a unary operator.
        "g (float[3] x) => (float[3] y) { a = local.F<k = 0.5>(x) y = local.F<k = 0.25>(a) }"
        + function("F <k> (a) => (b) { b = local.G<slope: float = @k>(a) }")
        + function("G <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"),
    ],
)
def test_sequences_optionals_and_functions(text):
    assert_agrees_with_ort(parse(text), {"x": X})
