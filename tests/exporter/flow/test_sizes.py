"""What capture assumes about a dynamic size is a branch in the file, or is enforced there."""

import importlib.util

import pytest
import sympy
import torch
from exporting import Function, assert_matches, plain_runner
from flowing import assert_right, exported, node_types, rows
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from torch.export import Dim

import opferry
from opferry.exporter.program.solving import solutions


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.shape[0] < 40 else x,
        lambda x: x * 2 if x.shape[0] % 3 == 2 else x,
        lambda x: x * int(x.shape[0] / 40),
        lambda x: torch.cat([chunk.softmax(0) for chunk in x.split(512)]),
        lambda x: x.squeeze(0) + x,
        lambda x: x.reshape(-1)[: x.shape[0]] * (2 if x.shape[0] == 1 else 3),
    ],
)
def test_other_sizes_are_right(function):
    assert_right(function, sizes=(1, 4, 5, 41, 1200), shifts=(0,))


def test_a_declared_range_needs_no_branch():
    shapes = (({0: Dim("rows", min=4, max=39)},),)
    program = exported(lambda x: x * 2 if x.shape[0] > 3 else x, dynamic_shapes=shapes)
    assert "If" not in node_types(program)
    with pytest.raises(InvalidArgument, match="needs rows > 3"):
        plain_runner(program)(rows(3))


def two_ranks(x):
    return x.sum() if x.shape[0] > 8 else x


@pytest.mark.parametrize("options", [{}, {"check": False}, {"opset_version": 17}])
def test_what_cannot_be_a_branch_is_enforced_with_one_warning(options):
    with pytest.warns(UserWarning, match=r"only input sizes where n <= 8 \(test_sizes") as caught:
        run = plain_runner(exported(two_ranks, **options))
    assert len(caught) == 1
    assert_matches(run(rows(8)), rows(8))
    with pytest.raises(InvalidArgument, match="needs n <= 8"):
        run(rows(9))


def test_a_side_that_pytorch_cannot_run_is_enforced():
    with pytest.warns(UserWarning, match="n != 2"):
        run = plain_runner(exported(lambda x: x @ x.T[:2] if x.shape[0] == 2 else x + 1))
    assert_matches(run(rows(3)), rows(3) + 1)


def test_a_number_that_an_operator_needs_is_the_examples_and_is_enforced():
    def function(x):
        slope = 2 ** float(torch.tensor(1.0 / x.shape[0]).log2().round())
        return torch.nn.functional.layer_norm(x, [3], eps=slope)

    with pytest.warns(UserWarning, match="gets the number 0.25"):
        run = plain_runner(exported(function))
    assert_matches(run(rows(4)), function(rows(4)))
    with pytest.raises(InvalidArgument, match="was exported for sizes"):
        run(rows(9))


PACKAGE = """
def shortcut(x):
    return x.reshape(1, 3) if x.shape[0] == 1 else x.sum(0, keepdim=True)

def matters(x):
    return x.sum(0) if x.shape[0] < 7 else x.mean(0)

def far_away(x):
    return x.sum(0) if x.shape[0] < 100_000 else x.mean(0)

def empty_shortcut(x):
    return x if x.numel() == 0 else x + 1

def nothing_is_one(x):
    if len(x) == 0:
        return x.new_ones(3)
    return x.mean(0)

def safe_mean(x):
    return x.sum(0) / max(x.shape[0], 1)

def of_two(x, y):
    return (x + y).mean(0) if y.shape[0] else x.new_ones(3)
"""


@pytest.fixture
def package(tmp_path):
    path = tmp_path / "site-packages" / "layers.py"
    path.parent.mkdir()
    path.write_text(PACKAGE)
    spec = importlib.util.spec_from_file_location("layers", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_a_shortcut_of_a_package_is_right_on_both_sides(package):
    assert_right(package.shortcut, check=True)


@pytest.mark.parametrize(
    ("name", "check"), [("matters", True), ("matters", False), ("far_away", True)]
)
def test_a_package_branches_where_it_matters_or_was_not_tried(package, name, check):
    program = assert_right(getattr(package, name), (1, 6, 7, 100_001), (1e-3,), check=check)
    assert "If" in node_types(program)


@pytest.mark.parametrize("name", ["nothing_is_one", "safe_mean"])
def test_a_package_branches_on_an_empty_axis_where_that_matters(package, name):
    assert_right(getattr(package, name), sizes=(5, 0, 1), shifts=[0], check=True)


def test_a_shortcut_for_an_empty_axis_is_right_on_both_sides(package):
    assert_right(package.empty_shortcut, sizes=(5, 0), shifts=[0], check=True)


def test_axes_that_must_be_equal_are_tried_empty_together(package):
    shapes = (({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}),)
    model = Function(package.of_two).eval()
    run = plain_runner(opferry.export(model, (rows(5), rows(5, 1)), dynamic_shapes=shapes))
    assert_matches(run(rows(0), rows(0)), torch.ones(3))


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 300), st.integers(1, 300), st.integers(2, 32), st.integers(1, 900))
def test_the_search_for_sizes_meets_every_condition(first, second, multiple, least):
    a, b, c = sympy.symbols("a b c", integer=True)
    conditions = [sympy.Eq(a % multiple, 0), b > least, sympy.Eq(c, a + b)]
    sizes = next(solutions(conditions, {a: first, b: second, c: 1}, lambda _: (1, 10**6)))
    assert sizes[a] % multiple == 0 and sizes[b] > least and sizes[c] == sizes[a] + sizes[b]


def by_numel(x):
    return x.mean(0) if x.numel() > 0 else x.new_ones(3)


def by_len(x):
    if len(x) == 0:
        return x.new_zeros(0, 2)
    return x[:, :2] / x.max()


def by_truth(x):
    return x.amax(0) if x.shape[0] else x.sum(0) - 1


def never_divides_by_zero(x):
    return x.sum(0) / max(x.shape[0], 1) + min(1, x.shape[0])


def counts_passes(x):
    total = x.sum(0)
    for _ in range(x.shape[0]):
        total = total * 2 + 1
    return total


@pytest.mark.parametrize(
    "function", [by_numel, by_len, by_truth, never_divides_by_zero, counts_passes]
)
def test_an_empty_axis_takes_its_own_path(function):
    assert_right(function, sizes=(5, 0, 1), shifts=[0])


def test_an_empty_axis_that_no_branch_can_serve_is_refused_by_the_file():
    def nothing_for_nothing(x):
        return None if x.shape[0] == 0 else x + 1

    with pytest.warns(UserWarning, match="is empty"):
        program = exported(nothing_for_nothing)
    torch.testing.assert_close(program(rows(2))[0], rows(2) + 1)
    with pytest.raises(Exception, match="no axis is empty"):
        program(rows(0))


def test_a_constant_that_an_operator_needs_as_a_number_brings_no_warning():
    assert_right(lambda x: x[None].permute(*torch.tensor([2, 0, 1]).argsort()))


def windows_that_shrink(x):
    for _ in range(4):
        length = x.shape[0]
        window = length if length <= 3 else 3
        cells = torch.nn.functional.pad(x, (0, 0, 0, -length % window)).view(-1, window, 3)
        x = cells.softmax(1).flatten(0, 1)[:length:2]
    return x


def test_the_formula_of_a_size_does_not_grow_with_the_stages():
    program = assert_right(windows_that_shrink, sizes=(5, 1, 3, 8, 61), shifts=[0])
    values = (node.meta.get("val") for node in program.exported_program.graph.nodes)
    assert max(len(str(x.shape)) for x in values if isinstance(x, torch.Tensor)) < 150
