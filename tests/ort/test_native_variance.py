"""Which graphs use_native_kernels takes for a variance."""

import numpy as np
import onnx
import pytest
from native_cases import assert_identical, session
from native_rewriting import CONSTANTS, parse, rewritten

import opferry


def variance(body, output="float[F] y", opset=18):
    return parse(f"(float[N,F] x, float[N,F] z) => ({output}) {CONSTANTS} {{ {body} }}", opset)


SQUARES = "mean = ReduceMean(x, zero)  d = Sub(x, mean)  s = Mul(d, d) "
MEAN_SQUARE = SQUARES + "v = ReduceMean <keepdims = 0> (s, zero) "
COUNT = "length = Shape <end = 1> (x)  scalar = Squeeze(length)  n = Cast <to = 1> (scalar) "
SAMPLES = dict(zip("xz", np.random.default_rng(0).normal(size=(2, 8, 8)).astype("f"), strict=True))


@pytest.mark.parametrize(
    ("body", "left"),
    [
        (MEAN_SQUARE + "y = Sqrt(v)", []),
        (MEAN_SQUARE.replace("Mul(d, d)", "Pow(d, two)") + "y = Neg(v)", ["Neg"]),
        (MEAN_SQUARE + "y = Mul(v, seven)", ["Mul"]),
        (MEAN_SQUARE + COUNT + "t = Mul(v, n)  y = Div(t, seven)", ["Mul", "Div"]),
        (MEAN_SQUARE + COUNT + "t = Mul(v, n)  f = Sub(n, low)  y = Div(t, f)", []),
        (
            MEAN_SQUARE + COUNT + "t = Mul(v, n)  c = Constant <value_float = 1.0> ()"
            "f = Sub(n, c)  y = Div(t, f)",
            [],
        ),
        # This divisor can be negative, where the native operator's is 0.
        (MEAN_SQUARE + COUNT + "t = Mul(v, n)  f = Sub(n, two)  y = Div(t, f)", ["Mul", "Div"]),
        (
            SQUARES + COUNT + "t = ReduceSum <keepdims = 0> (s, zero)  f = Sub(n, two) "
            "g = Max(f, nought)  y = Div(t, g)",
            [],
        ),
    ],
)
def test_variance_takes_in_only_what_it_can_prove(body, left):
    names = rewritten(variance(body), SAMPLES, rtol=1e-5)
    x = np.ones((3, 5), np.float32)
    x[0, 1], x[1, 2], x[2, 3], x[1:, 4] = np.nan, np.inf, -np.inf, (np.inf, -np.inf)
    for rows in (x, x[:1], x[:0], x[:, :0]):
        feeds = {"x": rows, "z": rows}
        models = variance(body), opferry.use_native_kernels(variance(body))
        assert_identical(*(session(model).run(None, feeds)[0] for model in models))
    assert [n for n in names if n not in ("Shape", "Squeeze", "Cast", "Sub")] == [
        "opferry.Variance",
        *left,
    ]


def test_length_of_minus_one_is_unknown():
    body = SQUARES + "t = ReduceSum <keepdims = 0> (s, zero)  v = Div(t, seven)"
    model = variance(body, "float[F] v")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    assert opferry.use_native_kernels(model) == model


def test_opset_with_other_rules_of_broadcasting_is_left():
    body = """m = ReduceMean <axes = [0], keepdims = 0> (x)
        d = Sub <broadcast = 1, axis = 0> (x, m)  s = Mul(d, d)
        y = ReduceMean <axes = [0], keepdims = 0> (s)"""
    model = variance(body, opset=6)
    assert opferry.use_native_kernels(model) == model


def test_variance_at_an_old_opset():
    body = """m = ReduceMean <axes = [-1]> (x)  d = Sub(x, m)  s = Mul(d, d)
        y = ReduceMean <axes = [1]> (s)"""
    assert rewritten(variance(body, "float[N,1] y", 11), SAMPLES, 1e-5) == ["opferry.Variance"]


@pytest.mark.parametrize(
    "body",
    [
        MEAN_SQUARE.replace("Sub(x, mean)", "Sub(z, mean)"),
        MEAN_SQUARE.replace("(x, zero)", "(x, one)"),
        MEAN_SQUARE.replace("Mul(d, d)", "Mul(d, z)"),
        MEAN_SQUARE.replace("Mul(d, d)", "Pow(d, seven)"),
        MEAN_SQUARE.replace("(x, zero)", "<keepdims = 0> (x, one)").replace("s, zero", "s, one"),
        SQUARES + "t = ReduceSum <keepdims = 0> (s, zero)  v = Div(t, seven)",
        # A normalisation.
        SQUARES + "t = ReduceMean(s, zero)  q = Div(d, t)  v = ReduceMax <keepdims = 0> (q, zero)",
    ],
)
def test_near_miss_of_a_variance_is_left(body):
    model = variance(body, "float[F] v")
    assert opferry.use_native_kernels(model) == model


def test_initializer_that_the_caller_can_override_is_no_constant():
    model = variance(MEAN_SQUARE, "float[F] v")
    model.graph.input.append(
        onnx.helper.make_tensor_value_info("zero", onnx.TensorProto.INT64, [1])
    )
    assert opferry.use_native_kernels(model) == model
