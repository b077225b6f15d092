"""With fallback=True, an operator that has no translation gives eager's result all the same."""

import math
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from exporting import as_real, assert_matches, export
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import Tensor

import opferry
from opferry.ort.torch_fallback import node_format

pytestmark = pytest.mark.filterwarnings("ignore:.*(fall|fell)")


def fallen(program):
    nodes = program.model.graph.all_nodes()
    return [node.op_type for node in nodes if node.domain == "opferry.torch"]


def assert_falls_back(function, make_inputs, operators, sizes=(5, 1, 2, 30)):
    torch.manual_seed(0)
    inputs = make_inputs(5)
    program = export(function, inputs, [[0]] * len(inputs), fallback=True)
    assert sorted(fallen(program)) == operators
    onnx.checker.check_model(program.model_proto, full_check=True)
    for size in sizes:
        inputs = make_inputs(size)
        assert_matches(program(*map(as_real, inputs)), function(*inputs))
    return program


def points(n):
    return (torch.randn(n, 3),)


def define(name, schema, function, fake=None):
    torch.library.define(f"fallback_test::{name}", schema)
    torch.library.impl(f"fallback_test::{name}", "default", function)
    torch.library.register_fake(f"fallback_test::{name}", fake or function)
    return getattr(torch.ops.fallback_test, name)


def unknown_size():
    return torch.library.get_ctx().new_dynamic_size()


@torch.library.custom_op("fallback_test::near", mutates_args=())
def near(x: Tensor, radius: float) -> Tensor:
    return (torch.cdist(x, x) < radius).nonzero().contiguous()


near.register_fake(lambda x, radius: x.new_empty(unknown_size(), 2, dtype=torch.int64))


def test_complex_values_go_in_and_out_and_all_else_stays_standard():
    def function(a):
        values = torch.linalg.eigvals(a * 2)
        again = torch.linalg.eigvals(torch.view_as_complex(torch.stack([a, a.mT], -1)))
        return values, values.real.relu(), again

    program = assert_falls_back(
        function, lambda n: (torch.randn(n, 3, 3),), ["aten.linalg_eig"] * 2
    )
    assert {"Mul", "Relu"} <= {node.op_type for node in program.model.graph}


def test_a_size_that_depends_on_the_data_feeds_the_rest():
    def function(x):
        edges = near(x, 1.7)
        return edges, x[edges[:, 0]] - x[edges[:, 1]], x.new_ones(edges.shape[0])

    assert_falls_back(function, points, ["fallback_test.near"])


def test_lists_symbolic_sizes_and_absent_values():
    def mix(parts, maybe, size, fill, absent):
        total = sum(part.sum() for part in (*parts, *maybe) if part is not None)
        assert absent is None
        return parts[0].new_full(size, fill) + total, None, [part * 2 for part in parts]

    operator = define(
        "mix",
        "(Tensor[] parts, Tensor?[] maybe, SymInt[] size, SymInt fill, Tensor? absent)"
        " -> (Tensor, Tensor?, Tensor[])",
        mix,
    )

    def function(x):
        n = x.shape[0]
        filled, _, doubled = operator([x, x[:, 0]], [None, x + 1], [2, n, 2 * n], n, None)
        return filled, *doubled

    assert_falls_back(function, points, ["fallback_test.mix"])


def test_numbers_come_back():
    operator = define(
        "count",
        "(Tensor x) -> (SymInt, Tensor)",
        lambda x: (int((x > 0).sum()), x + 1),
        lambda x: (unknown_size(), torch.empty_like(x)),
    )
    function = lambda x: (x.new_ones(operator(x)[0]), operator(-x)[1])  # noqa: E731
    assert_falls_back(function, points, ["fallback_test.count"] * 2)


def test_constants_arrive_exactly_as_plain_attributes():
    seen = []
    operator = define(
        "constants",
        "(Tensor x, float a, int b, bool c, str d, float[] e, int[] f, bool[] g, Scalar h,"
        " Scalar i, Scalar j, ScalarType k, Device l, int? m=3,"
        " *, MemoryFormat n, Layout o, float p) -> Tensor",
        lambda x, *args, **kwargs: seen.append((args, kwargs)) or x.clone(),
        lambda x, *args, **kwargs: torch.empty_like(x),
    )
    args = (0.1, 2**62 + 1, True, "é\n", [1e300, 0.5], [], [True, False], True, 2, 1j / 3)
    args += (torch.float64, torch.device("cpu"), None)
    kwargs = {"n": torch.channels_last, "o": torch.strided, "p": -math.inf}
    function = lambda x: operator(x, *args, **kwargs)  # noqa: E731
    program = assert_falls_back(function, points, ["fallback_test.constants"], sizes=[4])
    assert repr(seen[-2]) == repr(seen[-1])
    (node,) = program.model.graph
    assert [node.attributes[name].value for name in "abdk"] == [
        np.float32(0.1),
        2**62 + 1,
        "é\n",
        "float64",
    ]


INTEGERS = st.integers(-(2**63), 2**63 - 1)
ITEMS = [INTEGERS, st.floats(), st.booleans(), st.text(), st.complex_numbers()]


@pytest.mark.slow
@settings(derandomize=True, deadline=None)
@given(st.one_of(*ITEMS, *map(st.lists, ITEMS)))
def test_any_constant_survives_the_file(value):
    node = onnx.helper.make_node(
        "a.b",
        [],
        ["y"],
        opferry_overload="",
        opferry_arguments=["v:attribute"],
        opferry_outputs=[0],
    )
    node.attribute.extend(node_format.constant_attributes("v", value))
    (argument,) = node_format.read_call(node.FromString(node.SerializeToString())).arguments
    assert repr(argument.value) == repr(value)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.bool, torch.complex128])
@pytest.mark.filterwarnings("ignore:Casting complex")
def test_element_types(dtype):
    name = f"flip_{str(dtype).removeprefix('torch.')}"
    operator = define(name, "(Tensor x) -> Tensor", lambda x: x.flip(0).mT.conj())
    make_inputs = lambda n: (torch.randn(n, 3, dtype=torch.cdouble).to(dtype),)  # noqa: E731
    assert_falls_back(operator, make_inputs, [f"fallback_test.{name}"], sizes=[0, 4])


def test_custom_op_without_onnx_inside_a_branch():
    @opferry.custom_op("fallback_test::numpy_sort")
    def numpy_sort(x: np.ndarray, axis: int = 0) -> np.ndarray:
        return np.sort(x, axis)

    def function(x):
        return torch.cond(x.sum() > 0, lambda x: numpy_sort(x), lambda x: numpy_sort(-x, 1), (x,))

    assert_falls_back(function, points, ["fallback_test.numpy_sort"] * 2, sizes=range(2, 8))


def test_an_operator_that_writes_to_its_argument():
    @torch.library.custom_op("fallback_test::bump", mutates_args=("x",))
    def bump(x: Tensor, by: float) -> None:
        x += by

    @torch.library.custom_op("fallback_test::swap", mutates_args=("pair",))
    def swap(pair: list[Tensor]) -> Tensor:
        first = pair[0].clone()
        pair[0].copy_(pair[1])
        pair[1].copy_(first)
        return first * 2

    swap.register_fake(lambda pair: torch.empty_like(pair[0]))

    def function(x):
        a, b = x * 2, x.exp()
        bump(a, 0.1)
        return swap([a, b]), a, b

    assert_falls_back(function, points, ["fallback_test.bump", "fallback_test.swap"])


def test_two_random_draws_stay_two():
    draw = torch._standard_gamma
    x = torch.ones(50)
    first, second = export(lambda x: (draw(x) + 0.5, draw(x) + 0.5), [x], fallback=True)(x)
    assert not torch.equal(first, second)


def test_what_cannot_fall_back_is_an_export_error():
    load = define("load", "(str path) -> Tensor", lambda path: torch.ones(3))
    with pytest.raises(opferry.ExportError, match="may come from a file"):
        export(lambda x: x + load("weights.bin"), [torch.ones(3)], fallback=True)


def test_a_name_that_the_format_reserves_is_an_export_error():
    clash = define("clash", "(Tensor x, float a, float a_float64) -> Tensor", lambda x, a, b: x * a)
    with pytest.raises(opferry.ExportError, match="(?s)reserves.*'a_float64'"):
        export(lambda x: clash(x, 0.5, 3.0), [torch.ones(3)], fallback=True)


def test_numbers_keep_their_type_and_their_digits():
    operator = define(
        "scalars",
        "(Tensor x, Scalar by, Scalar[] mixed) -> Tensor",
        lambda x, by, mixed: x * by + isinstance(mixed[0], int) + mixed[1],
        lambda x, by, mixed: torch.empty_like(x),
    )
    x = torch.tensor([0.1, 0.7], dtype=torch.float64)
    program = export(lambda x: operator(x, x.max().item(), [1, 0.3]), [x], fallback=True)
    assert program(x)[0].tolist() == [0.1 * 0.7 + 1 + 0.3, 0.7 * 0.7 + 1 + 0.3]


def test_an_extension_operator_that_picks_indices_passes_the_check():
    def spread_out(x, count):
        distance, picked = torch.full_like(x[:, 0], math.inf), [0]
        for _ in range(count - 1):
            distance = distance.minimum((x - x[picked[-1]]).norm(dim=1))
            picked.append(int(distance.argmax()))
        return torch.tensor(picked)

    schema = "(Tensor x, int count) -> Tensor"
    pick = define("pick", schema, spread_out, lambda x, n: x.new_empty(n, dtype=torch.int64))
    with pytest.warns(UserWarning, match=r"fall back to PyTorch: fallback_test::pick at .*py:\d+"):
        program = export(lambda x: x[pick(x, 3)], points(5), [[0]], fallback=True, check=True)
    (x,) = points(40)
    assert_matches(program(x), x[spread_out(x, 3)])


def test_a_uint64_result_comes_back():
    x = torch.arange(6.0).reshape(2, 3)
    program = export(lambda x: torch.hash_tensor(x, 1), [x], fallback=True, check=True)
    assert program(x)[0].tolist() == np.bitwise_xor.reduce(np.float64(x).view("u8"), 1).tolist()


def test_a_saved_file_runs_in_a_new_process(tmp_path):
    def function(x):
        return torch.special.airy_ai(x) + 1

    export(function, [torch.ones(3)], fallback=True, f=tmp_path / "m.onnx")
    script = """if True:
        import sys, numpy as np, opferry, scipy.special
        x = np.float32([-1, 0, 2])
        kernels = {("opferry.torch", "aten.special_airy_ai"): lambda n, x: scipy.special.airy(x)[0]}
        served = opferry.InferenceSession(sys.argv[1], kernels=kernels, allow_torch=True)
        feeds = {served.get_inputs()[0].name: x}
        expected = served.run(None, feeds)
        assert "torch" not in sys.modules
        got = opferry.InferenceSession(sys.argv[1], allow_torch=True).run(None, feeds)
        np.testing.assert_allclose(got, expected, rtol=1e-5)
        from opferry.ort.torch_fallback.policy import find_operator
        assert find_operator("torch_nn::_linear_cross_entropy_batch_chunked", "default")
        assert find_operator("quantized_decomposed::quantize_per_tensor", "default")
    """
    subprocess.run([sys.executable, "-c", script, tmp_path / "m.onnx"], check=True, timeout=300)
