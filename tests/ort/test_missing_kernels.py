"""Standard nodes that ONNX Runtime has no kernel for run on onnx.reference, in full precision."""

import warnings

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import scipy.signal
import scipy.special
from kernel_models import function, parse

import opferry
from opferry.ort.missing_kernels import nodes_without_kernel

random = np.random.default_rng(0)


def test_float64_is_not_rounded_and_one_warning_names_the_nodes():
    model = parse(
        """g (double[1, 1, N] x, double[1, 1, 3] w) => (double[1, 1, M] y, double[1, 1, M] z) {
          [smooth] c = Conv(x, w)  n = Neg(c)  y = local.F(n)  [act] z = Gelu(c) }"""
        + function("F (a) => (b) { [inner] b = Erf(a) }")
    )
    with pytest.raises(Exception, match="Could not find an implementation"):
        onnxruntime.InferenceSession(model.SerializeToString())
    with pytest.warns(RuntimeWarning, match="'smooth'.*'inner'.*'act'") as caught:
        session = opferry.InferenceSession(model)
    assert len(caught) == 1 and caught[0].filename == __file__
    x, w = random.normal(size=(1, 1, 50)), random.normal(size=(1, 1, 3))
    y, z = session.run(None, {"x": x, "w": w})
    c = scipy.signal.correlate(x, w, "valid")
    np.testing.assert_allclose(y, scipy.special.erf(-c), rtol=0, atol=1e-14)
    np.testing.assert_allclose(z, c * scipy.special.ndtr(c), rtol=0, atol=1e-14)
    assert session.kernel_calls["onnx.reference:cpu:ai.onnx:Conv"] == 1
    assert session.kernel_calls.total() == 3
    assert {n.name for n in nodes_without_kernel(ir.from_proto(model))} == {
        "smooth",
        "inner",
        "act",
    }


@pytest.mark.parametrize(
    ("dtype", "node"),
    [("float16", "Erf(x)"), ("float", "HardSwish(x)"), ("double", "CastLike(x, x)")],
)
def test_what_ort_can_widen_or_expand_stays_in_ort(dtype, node):
    model = parse(f"g ({dtype}[2] x) => ({dtype}[2] y) {{ y = {node} }}")
    assert not nodes_without_kernel(ir.from_proto(model))
    with warnings.catch_warnings(action="error"):
        opferry.InferenceSession(model)


def test_found_in_a_subgraph_after_a_custom_node_unless_served():
    model = parse("""g (double[2] x) => (double[2] y) { t = my.Op(x)
      y = Scan(t) <num_scan_inputs = 1, body = b (double s) => (double e) { e = Erf(s) }> }""")
    x, kernels = np.array([0.1, 0.7]), {("my", "Op"): lambda node, x: -x}
    with pytest.warns(RuntimeWarning, match="Erf"):
        session = opferry.InferenceSession(model, kernels=kernels)
    np.testing.assert_allclose(session.run(None, {"x": x})[0], scipy.special.erf(-x), rtol=1e-14)
    with warnings.catch_warnings(action="error"):
        opferry.InferenceSession(model, kernels=kernels | {("", "Erf"): lambda node, x: x})


def test_an_operator_that_neither_has_fails_at_load():
    model = parse("""g (double[1, 1, 4, 4] x, double[1, 5] r) => (double[] y) {
      e = Erf(x)  y = MaxRoiPool<pooled_shape = [2, 2]>(e, r) }""")
    with pytest.raises(Exception, match="Could not find an implementation for MaxRoiPool"):
        opferry.InferenceSession(model)


IMAGE, SCALES = (2, 4, 7, 6), "s = Constant<value = float[4] {1, 1, 1.5, 0.8}>()"
UNARY = """Acos Asin Asinh Atan Atanh Cosh Sinh Tan Erf Elu Selu Gelu HardSigmoid HardSwish Mish
    LeakyRelu Softplus Softsign GlobalAveragePool GlobalMaxPool GlobalLpPool LRN<size=3>
    MeanVarianceNormalization ThresholdedRelu<alpha=0.1>"""
CASES = [
    *((f"y = {name}(x)", [IMAGE], 20) for name in UNARY.split()),
    *(
        (f"y = {pool}<kernel_shape = [3, 2], {attributes}>(x)", [IMAGE], 20)
        for pool in ("AveragePool", "LpPool")
        for attributes in (
            "pads = [1, 1, 0, 1]",
            "strides = [2, 2], ceil_mode = 1",
            "strides = [3, 3], pads = [1, 1, 1, 1], ceil_mode = 1",
            "dilations = [2, 1]",
            'auto_pad = "SAME_UPPER", strides = [2, 1]',
            'auto_pad = "SAME_LOWER"',
        )
    ),
    *(
        (f"y = AveragePool<kernel_shape = [3, 3], count_include_pad = 1, {a}>(x)", [IMAGE], 20)
        for a in ("pads = [1, 1, 1, 1]", "pads = [1, 1, 1, 1], strides = [2, 2], ceil_mode = 1")
    ),
    *(
        (f"y = {name}<{attributes}>(x, w, b)", [IMAGE, (4, 4 // group, 3, 2), (4,)], 20)
        for name in ("Conv", "ConvTranspose")
        for group, attributes in (
            (1, "strides = [2, 1], pads = [1, 0, 2, 1]"),
            (1, "dilations = [2, 2]"),
            (1, 'auto_pad = "SAME_UPPER", strides = [2, 2]'),
            (1, 'auto_pad = "SAME_LOWER", strides = [2, 2]'),
            (2, "group = 2"),
            (4, "group = 4, strides = [2, 2]"),
        )
    ),
    (
        "y = ConvTranspose<strides = [2, 2], output_padding = [1, 0]>(x, w)",
        [IMAGE, (4, 3, 2, 2)],
        20,
    ),
    ("y = ConvTranspose<group = 2>(x, w, b)", [IMAGE, (4, 3, 2, 2), (6,)], 20),
    *(
        (
            f'{SCALES} y = Resize<mode = "{mode}", coordinate_transformation_mode = "{corners}">'
            '(x, "", s)',
            [IMAGE],
            20,
        )
        for mode in ("nearest", "linear", "cubic")
        for corners in ("half_pixel", "asymmetric", "align_corners")
    ),
    *((f'{SCALES} y = Resize<mode = "{m}">(x, s)', [IMAGE], 10) for m in ("nearest", "linear")),
    ('s = Constant<value = int64[4] {2, 4, 9, 5}>() y = Resize(x, "", "", s)', [IMAGE], 20),
    ("y = LSTM<hidden_size = 3>(x, w, b)", [(5, 2, 4), (1, 12, 4), (1, 12, 3)], 20),
    ("y = GRU<hidden_size = 3>(x, w, b)", [(5, 2, 4), (1, 9, 4), (1, 9, 3)], 20),
    ("y = InstanceNormalization(x, w, b)", [IMAGE, (4,), (4,)], 20),
    ("y = PRelu(x, w)", [IMAGE, (4, 1, 1)], 20),
    ("y = Mean(x, w)", [IMAGE, (6,)], 20),
    ("y = Det(x)", [(3, 4, 4)], 20),
    ("y = RNN<hidden_size = 3>(x, w, b)", [(5, 2, 4), (1, 3, 4), (1, 3, 3)], 20),
]


@pytest.mark.filterwarnings("ignore:ONNX Runtime has no kernel")
@pytest.mark.parametrize(("body", "shapes", "opset"), CASES)
def test_float64_agrees_with_orts_float32_and_is_finer(body, shapes, opset):
    feeds = {n: random.uniform(-0.9, 0.9, shape) for n, shape in zip("xwb", shapes, strict=False)}

    def model(dtype):
        inputs = ", ".join(f"{dtype}{list(x.shape)} {name}" for name, x in feeds.items())
        return parse(f"g ({inputs}) => ({dtype}[] y) {{ {body} }}", opset)

    single = onnxruntime.InferenceSession(model("float").SerializeToString())
    (expected,) = single.run(None, {name: x.astype(np.float32) for name, x in feeds.items()})
    session = opferry.InferenceSession(model("double"))
    at, near, far = (
        session.run(None, feeds | {"x": feeds["x"] * (1 + step) + step})[0]
        for step in (0, 1e-10, 1e-7)
    )
    assert at.dtype == np.float64
    np.testing.assert_allclose(at, expected, rtol=1e-4, atol=1e-5)
    # A change far below float32's resolution must move the result in proportion.
    np.testing.assert_allclose((near - at) / 1e-10, (far - at) / 1e-7, rtol=1e-2, atol=1e-3)


def test_other_types_run_too():
    model = parse("g (int16[3] x) => (int16[3] y) { c = Greater(x, x) y = Where(c, x, x) }")
    with pytest.warns(RuntimeWarning, match="Where"):
        session = opferry.InferenceSession(model)
    assert session.run(None, {"x": np.int16([1, 2, 3])})[0].tolist() == [1, 2, 3]
    onnx.checker.check_model(model)


@pytest.mark.filterwarnings("ignore:ONNX Runtime has no kernel")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_kernel_that_would_fail_only_when_run_counts_as_missing(dtype):
    model = parse(f"""g ({dtype}[3] x, int64[3] i, int64[3, 1] j) => ({dtype}[3] y, {dtype}[3] z) {{
      y = ScatterElements<reduction = "add">(x, i, x)
      z = ScatterND<reduction = "max">(x, j, x) }}""")
    x, i = np.array([1, 2, 4], ir.DataType[dtype.upper()].numpy()), np.array([0, 0, 1])
    y, z = opferry.InferenceSession(model).run(None, {"x": x, "i": i, "j": i[:, None]})
    assert (y.tolist(), z.tolist()) == ([4, 6, 4], [2, 4, 4])


@pytest.mark.filterwarnings("ignore:ONNX Runtime has no kernel")
def test_a_kernel_of_an_older_opset_does_not_count():
    text = """g (double[1, 1, 4, 4] x, double[1, 4] r, int64[1] i) => (double[] y) {
      y = RoiAlign(x, r, i) }"""
    feeds = {"x": random.random((1, 1, 4, 4)), "r": np.array([[0.5, 1, 3, 3]]), "i": np.array([0])}
    expected = onnxruntime.InferenceSession(parse(text, 16).SerializeToString()).run(None, feeds)
    got = opferry.InferenceSession(parse(text, 22)).run(None, feeds)
    np.testing.assert_allclose(got, expected, rtol=1e-13)


def test_found_after_one_of_orts_own_operators():
    model = parse("""g (double[2, 2] x) => (double[2, 2] y) {
      a = com.microsoft.Inverse(x)  b = Erf(a)  y = Neg(b) }""")
    model.opset_import.add(domain="com.microsoft", version=1)
    x = np.array([[2.0, 1], [0, 3]])
    with pytest.warns(RuntimeWarning, match="Erf"):
        (y,) = opferry.InferenceSession(model).run(None, {"x": x})
    np.testing.assert_allclose(y, -scipy.special.erf(np.linalg.inv(x)), rtol=1e-14)


def test_no_optimiser_rounds_a_float64_constant():
    model = parse("""g (double[2] x) => (double[2] y)
      <double gain = {1.00000001}, double low = {0.1}>
      { a = Neg(x)  b = Mul(a, gain)  c = Relu(b)  y = Clip(c, low) }""")
    (y,) = opferry.InferenceSession(model).run(None, {"x": np.array([-1.0, 1])})
    assert y.tolist() == [1.00000001, 0.1]
