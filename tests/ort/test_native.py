"""use_native_kernels on small graphs: what it changes, what it leaves, and that results stay."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from native_cases import awkward_values, session
from native_rewriting import CONSTANTS, op_types, parse, rewritten

import opferry

GRAPH = "(float[N,F] x, float[N,F] data, int64[E] from, int64[E] to, float[E,1] w)"
INDEX = """column = Unsqueeze(to, one)  edges = Shape(to)  features = Shape <start = 1> (x)
    shape = Concat <axis = 0> (edges, features)  index = Expand(column, shape)"""


def network(body, outputs="float[N,F] y"):
    index = INDEX if "index" in body else "column = Unsqueeze(to, one)"
    return parse(f"{GRAPH} => ({outputs}) {CONSTANTS} {{ {index} {body} }}")


def graph_feeds(seed=0, nodes=6, edges=15, features=9):
    rng = np.random.default_rng(seed)
    x, data = awkward_values(rng, (2, nodes, features), np.float32)
    sources, targets = rng.integers(-nodes, nodes, (2, edges))
    weights = awkward_values(rng, (edges, 1), np.float32)
    return {"x": x, "data": data, "from": sources, "to": targets, "w": weights}


MESSAGES = [
    "m = Gather(x, from)",
    "g = Gather <axis = -2> (x, from)  m = Mul(w, g)",
    "c = Unsqueeze(from, one)  g = GatherND(x, c)  m = Mul(g, w)",
    "narrow = Cast <to = 6> (from)  g = Gather(x, narrow)  m = Mul(g, two)",
]
SCATTERS = [
    "y = ScatterElements <reduction = {}> (data, index, m)",
    "y = ScatterND <reduction = {}> (data, column, m)",
    """s = Shape(m)  fill = Expand(seven, s)  reset = ScatterElements(data, index, fill)
       y = ScatterElements <reduction = {}> (reset, index, m)""",
    """s = Shape(x)  blank = ConstantOfShape(s)  fill = Expand(low, shape)
       reset = ScatterElements <reduction = "min"> (blank, index, fill)
       y = ScatterElements <reduction = {}> (reset, index, m)""",
    """s = Shape(index)  part = Slice(m, zeros, s)
       y = ScatterElements <reduction = {}> (data, index, part)""",
]


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    messages=st.sampled_from(MESSAGES),
    scatter=st.sampled_from(SCATTERS),
    reduction=st.sampled_from(['"add"', '"max"', '"min"']),
    feeds=st.builds(
        graph_feeds, st.integers(0, 99), st.integers(1, 5), st.integers(1, 12), st.integers(1, 20)
    ),
)
def test_message_passing_becomes_one_node(messages, scatter, reduction, feeds):
    names = rewritten(network(f"{messages} {scatter.format(reduction)}"), feeds)
    assert names.count("opferry.Scatter") == 1
    assert not {"Expand", "Gather", "GatherND", "Mul", "ScatterElements"} & set(names)


def test_graph_with_no_edges():
    model = network(MESSAGES[1] + ' y = ScatterElements <reduction = "max"> (data, index, m)')
    assert "opferry.Scatter" in rewritten(model, graph_feeds(edges=0))


@pytest.mark.parametrize(
    ("body", "stays"),
    [
        # The gather runs along another axis than the scatter.
        ("g = Gather <axis = 1> (x, from)  m = Gather(g, from)", "opferry.Take"),
        # A weight for each element.
        ("g = Gather(x, from)  h = Gather(data, to)  m = Mul(g, h)", "Mul"),
        # Something else between the gather and the scatter.
        ("g = Gather(x, from)  m = Add(g, w)", "Gather"),
    ],
)
def test_messages_of_another_form_are_built_as_before(body, stays):
    model = network(body + ' y = ScatterElements <reduction = "add"> (data, index, m)')
    assert stays in rewritten(model, graph_feeds(nodes=9, edges=9, features=9))


def test_values_with_other_uses_stay():
    body = MESSAGES[1] + ' y = ScatterElements <reduction = "add"> (data, index, m)'
    model = network(body, "float[N,F] y, float[E,F] g, float[E,F] m, int64[E,F] index")
    assert {"opferry.Scatter", "Gather", "Mul", "Expand"} <= set(rewritten(model, graph_feeds()))


def test_reset_that_depends_on_the_data_is_not_folded():
    model = network("""m = Gather(x, from)  fill = Expand(low, shape)
        reset = ScatterElements <reduction = "min"> (data, index, fill)
        y = ScatterElements <reduction = "max"> (reset, index, m)""")
    assert rewritten(model, graph_feeds()).count("opferry.Scatter") == 2


KEPT_NAN = """m = Gather(x, from)  r = ScatterElements <reduction = "max"> (data, index, m)
    a = ReduceSum <keepdims = 0> (data)  b = ReduceSum <keepdims = 0> (m)  t = Add(a, b)
    any = IsNaN(t)  nan = Constant <value_float = nan> ()
    y = If(any) <else_branch = no () => (float[N,F] same) { same = Identity(r) },
                 then_branch = yes () => (float[N,F] fixed) {
        p = IsNaN(data)  q = IsNaN(m)  hit = ScatterElements <reduction = "add"> (p, index, q)
        fixed = Where(hit, nan, r) }>"""


def marked(model):
    (guard,) = (node for node in model.graph.node if node.op_type == "If")
    guard.metadata_props.add(key="opferry.guard", value="keeps_nan")
    return model


@pytest.mark.parametrize("seed", range(4))
def test_extreme_that_keeps_nan_becomes_one_node(seed):
    names = rewritten(marked(network(KEPT_NAN)), graph_feeds(seed))
    assert names.count("opferry.Scatter") == 1
    assert not {"If", "Gather", "ReduceSum"} & set(names)


def test_a_branch_without_the_mark_is_left():
    assert "If" in rewritten(network(KEPT_NAN.replace("hit, nan", "hit, two")), graph_feeds())


@pytest.mark.parametrize("change", [("Identity(r)", "Identity(x)"), ('"max"', '"add"')])
def test_a_marked_branch_around_no_extreme_is_left(change):
    assert "If" in rewritten(marked(network(KEPT_NAN.replace(*change))), graph_feeds())


def test_counts_are_expanded_only_if_that_could_change_the_shape():
    sums = """s = Shape(x)  blank = ConstantOfShape(s)  m = Gather(x, from)
        sums = ScatterElements <reduction = "add"> (blank, index, m)"""
    same = network(sums + " counts = Expand(two, s)  y = Div(sums, counts)")
    assert "Expand" not in rewritten(same, graph_feeds())
    wider = network(sums + " counts = Expand(two, shape)  y = Div(sums, counts)", "float[A,F] y")
    assert "Expand" in rewritten(wider, graph_feeds(nodes=1))


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize(("name", "dtype"), [("double", np.float64), ("int32", np.int32)])
def test_index_smaller_than_the_data(axis, name, dtype):
    model = parse(f"""({name}[4,5,6] data, int32[A,B,C] i, {name}[A,B,C] u) => ({name}[4,5,6] y)
        {{ y = ScatterElements <axis = {axis}, reduction = "max"> (data, i, u) }}""")
    rng = np.random.default_rng(0)
    data, updates = (awkward_values(rng, shape, dtype) for shape in ((4, 5, 6), (3, 2, 4)))
    feeds = {"data": data, "i": rng.integers(-4, 4, (3, 2, 4), np.int32), "u": updates}
    assert "opferry.Scatter" in rewritten(model, feeds)


def test_shapes_that_the_original_refuses_are_still_refused():
    model = network('y = ScatterElements <reduction = "add"> (data, index, x)')
    for each in (model, opferry.use_native_kernels(model)):
        with pytest.raises(Exception, match="differs|do not match"):
            session(each).run(None, graph_feeds(edges=1))


@pytest.mark.parametrize(
    "text",
    [
        "(float[3] x, int64[3] i) => (float[3] y) { y = ScatterElements(x, i, x) }",
        """(float[3] x, int64[3] i) => (float[3] y)
            { y = ScatterElements <reduction = "mul"> (x, i, x) }""",
        """(int8[3] x, int64[3] i) => (int8[3] y)
            { y = ScatterElements <reduction = "add"> (x, i, x) }""",
        """(float[3,3] x, int64[3,2] i, float[3] u) => (float[3,3] y)
            { y = ScatterND <reduction = "add"> (x, i, u) }""",
        "(double[3] x) => (double[3] y) { y = Log(x) }",
        "(float[3] x) => (float[3] y) { y = LeakyRelu(x) }",
        "(float[3] x) => (float[3] y) { y = local.Log(x) }",
        "(float[3] x) => (float[3] y) <float c = {2}> { d = Abs(c)  e = Log(d)  y = Add(x, e) }",
        "(float[3] x, int64[3] i) => (float[3] y) { y = Gather(x, i) }",
    ],
)
def test_model_with_nothing_to_gain_comes_back_unchanged(text):
    model = parse(text)
    assert opferry.use_native_kernels(model) == model


def test_subgraphs_and_functions_are_rewritten():
    model = parse("""(float[N] x, bool c) => (float[N] y) {
          y = If(c) <then_branch = a () => (float[N] t) { t = local.LogOfAbs(x) },
                     else_branch = b () => (float[N] e) { e = Neg(x) }>
        }
        <domain: "local", opset_import: ["": 18]> LogOfAbs (p) => (q) { r = Abs(p)  q = Log(r) }""")
    rewritten(model, {"x": np.float32([-3, 5]), "c": np.array(True)}, rtol=1e-6)
    assert "opferry.Log" in onnx.printer.to_text(opferry.use_native_kernels(model))


def test_loop_body_that_reads_the_outer_graph():
    model = network("""m = Gather(x, from)  three = Constant <value_int = 3> ()
        y = Loop(three, "", data) <body = step (int64 i, bool go, float[N,F] h)
                                           => (bool more, float[N,F] next) {
            more = Identity(go)  own = Gather(h, from)  scaled = Mul(own, w)
            first = ScatterElements <reduction = "add"> (h, index, scaled)
            next = ScatterElements <reduction = "max"> (first, index, m)
        }>""")
    assert "Gather" not in rewritten(model, graph_feeds())
    assert onnx.printer.to_text(opferry.use_native_kernels(model)).count("opferry.Scatter") == 2


@pytest.mark.parametrize("edges", [0, 1, 15])
def test_work_on_edges_beside_a_scatter(edges):
    model = network(
        """m = Gather(x, from)  y = ScatterND <reduction = "add"> (data, column, m)
        same = Equal(from, to)  other = Not(same)  kept = NonZero(other)
        flipped = Transpose <perm = [1, 0]> (x)  rows = GatherND(x, column)
        again = Transpose <perm = [1, 0]> (flipped)  picked = GatherND(again, column)
        columns = Transpose <perm = [1, 0]> (picked)  last = Gather <axis = 1> (flipped, to)""",
        "float[N,F] y, int64[1,K] kept, float[E,F] rows, float[F,E] columns, float[F,E] last",
    )
    names = rewritten(model, graph_feeds(edges=edges))
    assert (names.count("opferry.Take"), names.count("opferry.NonZero1D")) == (3, 1)


def test_no_wrong_shape_is_written_down():
    model = parse("""(float[N,F] x) => (int64[R] y) <int64[1] rank = {2}, int64[1] end = {9},
        int64[1] zero = {0}, int64[1] one = {1}, int64[1] all = {-1}> {
        logs = Log(x)  shape = Shape(x)  none = Slice(shape, rank, end, zero, one)
        flat = Concat <axis = 0> (all, none)  vector = Reshape(logs, flat)  y = Shape(vector) }""")
    native = opferry.use_native_kernels(model)
    (vector,) = (value for value in native.graph.value_info if value.name == "vector")
    assert len(vector.type.tensor_type.shape.dim) <= 1
    assert session(native).run(None, {"x": np.ones((2, 3), np.float32)})[0].tolist() == [6]


def test_sparse_weights_are_kept():
    model = parse("(float[3] x) => (float[3] y) { t = Add(x, w)  y = Log(t) }")
    values = onnx.numpy_helper.from_array(np.float32([7]), "w")
    indices = onnx.numpy_helper.from_array(np.int64([1]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [3]))
    native = opferry.use_native_kernels(model)
    assert "opferry.Log" in op_types(native)
    (y,) = session(native).run(None, {"x": np.ones(3, np.float32)})
    np.testing.assert_allclose(y, np.log([1, 8, 1]), rtol=2e-7)


def test_second_rewrite_changes_nothing_and_the_original_is_untouched():
    model = network(MESSAGES[1] + ' y = ScatterElements <reduction = "add"> (data, index, m)')
    before = model.SerializeToString()
    native = opferry.use_native_kernels(model)
    assert model.SerializeToString() == before
    assert opferry.use_native_kernels(native) == native


def test_file_with_external_data_keeps_its_weights_and_metadata(tmp_path):
    model = parse("(float[N] x) => (float[N] y) { t = Mul(x, w)  y = Log(t) }")
    weights = np.arange(1, 2001, dtype=np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.helper.set_model_props(model, {"author": "Zoë"})
    onnx.save(model, tmp_path / "mon modèle.onnx", save_as_external_data=True)
    native = opferry.use_native_kernels(tmp_path / "mon modèle.onnx")
    assert op_types(native) == ["Mul", "opferry.Log"]
    assert native.metadata_props == model.metadata_props
    (y,) = session(native).run(None, {"x": np.ones(2000, np.float32)})
    np.testing.assert_allclose(y, np.log(weights), rtol=2e-7)
