"""One contract: each test here runs in the evaluator and in ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from kernel_models import abs_model, custom_model, function, parse

import opferry

X = np.array([-2, 3, -5], np.float32)
ABS = "python:cpu:ai.onnx:Abs"


@pytest.fixture(scope="module", params=["Evaluator", "InferenceSession"])
def runner(request):
    return getattr(opferry, request.param)


def marked_abs(node, x):
    """Differs from the built-in, so that the result shows which of them ran."""
    return np.abs(x) + np.float32(100)


@pytest.mark.parametrize("domain", ["", "ai.onnx"])
@pytest.mark.parametrize("spelled", ["", "ai.onnx"])
def test_replaces_a_built_in(runner, domain, spelled):
    model = abs_model()
    model.graph.node[0].domain = model.opset_import[0].domain = spelled
    before = model.SerializeToString()
    replaced, plain = runner(model, kernels={(domain, "Abs"): marked_abs}), runner(model)
    assert replaced.run(None, {"x": X})[0].tolist() == [102, 103, 105]
    assert plain.run(None, {"x": X})[0].tolist() == [2, 3, 5]
    assert replaced.kernel_calls == {ABS: 1}
    assert plain.kernel_calls[ABS] == 0
    assert model.SerializeToString() == before


NESTED = {
    "If": (
        """g (float[3] x) => (float[3] y) {
          c = Constant<value = bool {1}>()
          y = If(c) <then_branch = a () => (float[3] t) { m = Abs(x) t = Identity(m) },
                     else_branch = b () => (float[3] e) { e = Neg(x) }> }""",
        [102, 103, 105],
        1,
    ),
    "Loop": (
        """g (float[3] x) => (float[3] y) {
          n = Constant<value = int64 {2}>()
          y = Loop(n, "", x) <body = b (int64 i, bool c, float[3] s) => (bool d, float[3] t) {
            d = Identity(c) t = Abs(s) }> }""",
        [202, 203, 205],
        2,
    ),
    "Scan": (
        """g (float[3] x) => (float[3] y) {
          y = Scan(x) <num_scan_inputs = 1, body = b (float s) => (float t) { t = Abs(s) }> }""",
        [102, 103, 105],
        3,
    ),
    "SequenceMap": (
        """g (float[3] x) => (float[3] y) { s = SequenceConstruct(x, x)
          t = SequenceMap(s, x) <body = b (float[3] a, float[3] c) => (float[3] r) {
            m = Add(a, c) r = Abs(m) }>
          one = Constant<value = int64 {1}>()  y = SequenceAt(t, one) }""",
        [104, 106, 110],
        2,
    ),
    "functions": (
        "g (float[3] x) => (float[3] y) { t = local.Outer(x) y = local.Inner(t) }"
        + function("Outer (a) => (b) { t = local.Inner(a) b = Neg(t) }")
        + function("Inner (a) => (b) { b = Abs(a) }"),
        [202, 203, 205],
        2,
    ),
    "If in a function": (
        "g (float[3] x) => (float[3] y) { t = local.F(x) y = local.F(t) }"
        + function("""F (a) => (b) { c = Constant<value = bool {1}>()
          b = If(c) <then_branch = p () => (t) { t = Abs(a) },
                     else_branch = q () => (e) { e = Neg(a) }> }"""),
        [202, 203, 205],
        2,
    ),
    "constant input": (
        "g (float[3] x) => (float[3] y) <float[1] w = {-1}> { a = Abs(w) y = Add(x, a) }",
        [99, 104, 96],
        1,
    ),
    "common subexpression": (
        "g (float[3] x) => (float[3] y) { a = Abs(x) b = Abs(x) y = Add(a, b) }",
        [204, 206, 210],
        2,
    ),
}


@pytest.mark.parametrize("case", NESTED)
def test_nothing_bypasses_a_kernel(runner, case):
    text, expected, calls = NESTED[case]
    model = runner(parse(text), kernels={("", "Abs"): marked_abs})
    for run in (1, 2):
        assert model.run(None, {"x": X})[0].tolist() == expected
        assert model.kernel_calls[ABS] == run * calls


def test_replaces_identity_and_a_local_function(runner):
    text = "g (float[3] x) => (float[3] y) { a = Identity(x) b = local.F(a) y = Neg(b) }"
    kernels = {("", "Identity"): lambda node, x: x + 1, ("local", "F"): lambda node, x: x * 2}
    model = runner(parse(text + function("F (a) => (b) { b = Abs(a) }")), kernels=kernels)
    assert model.run(None, {"x": X})[0].tolist() == [2, -8, 8]


def test_sees_the_node_with_linked_attributes_resolved(runner):
    seen = []

    def scale(node, x):
        seen.append((node.domain, node.op_type, {a.name: a.f for a in node.attribute}))
        return x * seen[-1][2]["k"]

    text = "g (float[3] x) => (float[3] y) { t = local.F<by = 3.0>(x) y = local.F(t) }" + function(
        "F <by: float = 2.0, unset> (a) => (b) { b = my.Op<k: float = @by, u: int = @unset>(a) }"
    )
    (y,) = runner(parse(text), kernels={("my", "Op"): scale}).run(None, {"x": X})
    assert y.tolist() == (X * 6).tolist()
    assert seen == [("my", "Op", {"k": 3.0}), ("my", "Op", {"k": 2.0})]


def test_optional_inputs_and_outputs(runner):
    def kernel(node, a, b, c, d):
        assert b is None and d is None
        return a + c, None, np.int64(len(node.output))

    text = 'g (float[3] x) => (float[3] y, int64 n) { y, "", n = my.Op(x, "", x, "") }'
    y, n = runner(parse(text), kernels={("my", "Op"): kernel}).run(None, {"x": X})
    assert y.tolist() == (2 * X).tolist() and n.shape == () and n == 3


def test_no_inputs_and_many(runner):
    names = ", ".join(f"v{i}" for i in range(40))
    text = f"g () => (float[2] y) {{ {names} = my.Source() y = my.Total({names}) }}"
    kernels = {
        ("my", "Source"): lambda node: tuple(np.full(2, i, np.float32) for i in range(40)),
        ("my", "Total"): lambda node, *parts: sum(parts),
    }
    assert runner(parse(text), kernels=kernels).run(None, {})[0].tolist() == [780, 780]


TYPES = {"float": np.float32, "double": np.float64, "bfloat16": ml_dtypes.bfloat16}
TYPES |= {"float8e5m2": ml_dtypes.float8_e5m2} | {
    name: np.dtype(name)
    for name in ["bool", "float16", *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64))]
}


@pytest.mark.parametrize("name", TYPES)
def test_every_type_and_shape(runner, name):
    model = runner(custom_model(name), kernels={("my", "Op"): lambda node, x: x.T})

    @settings(derandomize=True, deadline=None, max_examples=12)
    @given(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0), st.integers(0, 99))
    def check(shape, seed):
        x = np.random.default_rng(seed).integers(0, 100, shape).astype(TYPES[name])
        (y,) = model.run(None, {"x": np.asarray(x)})
        assert (y.dtype, y.shape, y.tobytes()) == (x.dtype, x.T.shape, x.T.tobytes())

    check()


def test_sizes_may_depend_on_the_data_and_types_on_the_neighbours(runner):
    text = """g (float[N] x) => (float[M] y) {
      i = my.Positive(x)  p = Gather(x, i)  r = Relu(p)  d = my.Twice(r)  y = Neg(d) }"""
    kernels = {
        ("my", "Positive"): lambda node, x: np.flatnonzero(x > 0),
        ("my", "Twice"): lambda node, x: np.broadcast_to(2 * x, x.shape).astype(">f4"),
    }
    model = runner(parse(text), kernels=kernels)
    for x in (X, -X, -np.abs(X)):
        assert model.run(None, {"x": x})[0].tolist() == (-2 * x[x > 0]).tolist()


def test_a_kernel_may_name_itself(runner):
    def kernel(node, x):
        return np.abs(x)

    kernel.name = "mine:cpu:ai.onnx:Abs"
    model = runner(abs_model(), kernels={("", "Abs"): kernel})
    model.run(None, {"x": X})
    assert model.kernel_calls == {kernel.name: 1}


def write_in_place(node, x):
    x[0] = 7


def unlock(node, x):
    x.setflags(write=True)


@pytest.mark.parametrize("size", [3, 100_000])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda node, x: None, "returned None"),
        (lambda node, x: (None,), "returned None for output 'y'"),
        (lambda node, x: (), r"returned 0 output\(s\), but the node has 1"),
        (lambda node, x: (x, x), r"returned 2 output\(s\), but the node has 1"),
        (lambda node, x: x.astype(np.float64), "returned float64 .* expects float32"),
        (lambda node, x: x.astype(np.int32), "returned int32 .* expects float32"),
        (lambda node, x: x.astype(object), "returned object"),
        (lambda node, x: 1.5, "returned a float"),
        (lambda node, x: "text", "returned a str"),
        (lambda node, x: np.ma.array(x), "returned a MaskedArray"),
        (lambda node, x: x[None], "returned shape"),
        (lambda node: None, "raised TypeError"),
        (write_in_place, "read-only"),
        (unlock, "WRITEABLE"),
    ],
)
def test_a_fault_names_the_node_and_the_kernel(runner, fault, message, size):
    behaviours = [marked_abs, fault, marked_abs]
    model = runner(abs_model(), kernels={("", "Abs"): lambda *args: behaviours.pop()(*args)})
    x = np.full(size, -1, np.float32)
    model.run(None, {"x": x})
    with pytest.raises(RuntimeError, match=f"'{ABS}' at node 'the_abs' .*{message}"):
        model.run(None, {"x": x})
    assert (x == -1).all()
    assert (model.run(None, {"x": x})[0] == 101).all()


@pytest.mark.parametrize("case", ["Loop", "functions"])
def test_the_exception_is_the_cause(runner, case):
    error = ZeroDivisionError("a null \0, a lone \udc80 and 100%s")

    def kernel(node, x):
        raise error

    with pytest.raises(RuntimeError, match="Abs.* raised ZeroDivisionError") as caught:
        runner(parse(NESTED[case][0]), kernels={("", "Abs"): kernel}).run(None, {"x": X})
    assert caught.value.__cause__ is error


def test_a_wrong_type_is_caught_where_the_model_declares_none(runner):
    text = "g (float[3] x) => (int64[3] y) { a = Abs(x) y = Cast<to = 7>(a) }"
    model = runner(parse(text), kernels={("", "Abs"): lambda node, x: x.astype(np.float64)})
    with pytest.raises(RuntimeError, match="computes 'a' returned float64"):
        model.run(None, {"x": X})


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
def test_an_interrupt_stays_one(runner, kind):
    def kernel(node, x):
        raise kind

    with pytest.raises(kind):
        runner(abs_model(), kernels={("", "Abs"): kernel}).run(None, {"x": X})


def test_a_result_is_not_an_alias(runner):
    buffer = np.zeros(3, np.float32)
    model = runner(abs_model(), kernels={("", "Abs"): lambda node, x: np.abs(x, out=buffer)})
    (first,) = model.run(None, {"x": X})
    model.run(None, {"x": 2 * X})
    assert first.tolist() == [2, 3, 5] and first.flags.writeable


def test_a_missing_kernel_is_named(runner):
    with pytest.raises(RuntimeError, match=r"no kernel .*node 'mine' \(my::Op\)"):
        runner(custom_model()).run(None, {"x": X})


@pytest.mark.parametrize(
    ("kernels", "message"),
    [
        ({"Abs": marked_abs}, "key is"),
        ({("", "Abs"): 3}, "callable"),
        ([marked_abs], "maps"),
        ({("", "Abs"): marked_abs, ("ai.onnx", "Abs"): unlock}, "one domain"),
    ],
)
def test_bad_kernels_argument(runner, kernels, message):
    with pytest.raises((TypeError, ValueError), match=message):
        runner(abs_model(), kernels=kernels)


def test_native_operators_run_beside_python_kernels(runner):
    text = """g (float[3] x) => (float[3] y) {
      a = opferry.LeakyRelu<alpha = 0.5>(x)  b = Abs(a)  y = opferry.Log(b) }"""
    (y,) = runner(parse(text), kernels={("", "Abs"): marked_abs}).run(None, {"x": X})
    np.testing.assert_allclose(y, np.log([101, 103, 102.5]), rtol=1e-6)


@pytest.mark.parametrize("size", [3, 10_000])
@pytest.mark.parametrize("form", ["path", "external data", "bytes", "proto", "sparse"])
def test_every_form_of_model(runner, form, size, tmp_path):
    weight = np.arange(size, dtype=np.float32)
    model = parse("g (float[N] x) => (float[N] y) { a = Add(x, w) y = Abs(a) }")
    tensor = onnx.numpy_helper.from_array(weight, "w")
    if form == "sparse":
        indices = onnx.numpy_helper.from_array(np.arange(size))
        model.graph.sparse_initializer.add(values=tensor, indices=indices, dims=[size])
    else:
        model.graph.initializer.append(tensor)
    if form in ("path", "external data"):
        path = tmp_path / "un modèle.onnx"
        onnx.save(model, path, save_as_external_data=form != "path", size_threshold=0)
        model = path
    elif form == "bytes":
        model = model.SerializeToString()
    for kernels, offset in (({("", "Abs"): marked_abs}, 100), (None, 0)):
        (y,) = runner(model, kernels=kernels).run(None, {"x": weight})
        np.testing.assert_array_equal(y, 2 * weight + offset)


def test_a_bad_file_gets_one_line(runner, tmp_path):
    whole, path = abs_model().SerializeToString(), tmp_path / "bad.onnx"
    for data in (b"", b"<html>not found</html>", whole[:2], whole[:30], whole[:-1]):
        path.write_bytes(data)
        with pytest.raises(ValueError, match=r"^.*bad\.onnx.* not an ONNX model.*$"):
            runner(path)
    with pytest.raises(FileNotFoundError):
        runner(tmp_path / "absent.onnx")
    with pytest.raises(TypeError, match="not int"):
        runner(3)


@pytest.mark.parametrize("size", [3, 10_000])
@pytest.mark.parametrize("damage", ["missing", "short", "outside its folder"])
def test_bad_external_data_is_named(runner, tmp_path, size, damage):
    model = parse("g (float[N] x) => (float[N] y) { a = Add(x, w) y = Abs(a) }")
    weight = model.graph.initializer.add(name="w", data_type=1, dims=[size], data_location=1)
    location = "../weights.bin" if damage == "outside its folder" else "weights.bin"
    weight.external_data.add(key="location", value=location)
    weight.external_data.add(key="length", value=str(4 * size))
    (folder := tmp_path / "model").mkdir()
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    if damage != "missing":
        (folder / location).write_bytes(bytes(4 if damage == "short" else 4 * size))
    with pytest.raises(ValueError, match="^Cannot read the model's external data: .*$"):
        runner(folder / "m.onnx", kernels={("", "Abs"): marked_abs})
