import numpy as np
import pytest
import torch
from exporting import assert_exports, assert_matches, export, plain_runner
from hypothesis import given, settings
from hypothesis import strategies as st

import opferry

NAMES = ["scatter_max", "scatter_min"]
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.uint8]


@pytest.fixture(scope="module")
def torch_scatter():
    return pytest.importorskip("torch_scatter", reason="make extensions builds torch-scatter")


def awkward_values(shape, dtype, generator):
    """Few distinct values, so that ties are common, among them every extreme of the type."""
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    pool = [0, 1, 2, limits.min, limits.max, limits.max - 1]
    pool += [-1.5, torch.nan, torch.inf, -torch.inf] if dtype.is_floating_point else []
    return torch.tensor(pool, dtype=dtype)[torch.randint(len(pool), shape, generator=generator)]


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=300)
@given(st.data())
def test_equals_the_real_package(torch_scatter, name, data):
    generator = torch.Generator().manual_seed(data.draw(st.integers(0, 999)))
    shape = data.draw(st.lists(st.integers(0, 4), min_size=1, max_size=3))
    dtype, dim = (
        data.draw(st.sampled_from(DTYPES)),
        data.draw(st.integers(-len(shape), len(shape) - 1)),
    )
    axis = dim % len(shape)
    index_shape = data.draw(st.sampled_from([[shape[dim]], shape, shape[: axis + 1]]))
    src, index = (
        awkward_values(shape, dtype, generator),
        torch.randint(4, index_shape, generator=generator),
    )
    start = awkward_values([*shape[:axis], 5, *shape[axis + 1 :]], dtype, generator)
    for options in (lambda: {}, lambda: {"dim_size": 6}, lambda: {"out": start.clone()}):
        ours = options()
        got = getattr(opferry, name)(src, index, dim, **ours)
        assert_matches(got, getattr(torch_scatter, name)(src, index, dim, **options()), 0, 0)
        assert got[0] is ours.get("out", got[0])


def test_equals_a_loop_in_numpy():
    generator = np.random.default_rng(0)
    src, index = generator.normal(size=(30, 4)), generator.choice([0, 1, 3], 30)
    values, arg = opferry.scatter_max(torch.from_numpy(src), torch.from_numpy(index), 0)
    for group in (0, 1, 3):
        rows = np.flatnonzero(index == group)
        np.testing.assert_array_equal(values[group], src[rows].max(0))
        np.testing.assert_array_equal(arg[group], rows[src[rows].argmax(0)])
    assert values[2].tolist() == [0] * 4 and arg[2].tolist() == [30] * 4


def test_the_gradient_goes_to_the_first_winner():
    src = torch.tensor([2.0, 2.0, 1.0, 5.0], requires_grad=True)
    opferry.scatter_max(src, torch.tensor([0, 0, 0, 2]))[0].sum().backward()
    assert src.grad.tolist() == [1, 0, 0, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.float16, torch.int64, torch.int32]
)
@pytest.mark.parametrize("real", [False, True])
def test_exports_with_dynamic_sizes(request, dtype, real):
    package = request.getfixturevalue("torch_scatter") if real else opferry

    def function(src, index, start):
        return (
            package.scatter_max(src, index, dim=0),
            package.scatter_min(src.T, index, dim_size=start.shape[0]),
            package.scatter_max(src, index[:, None].expand_as(src), 0, out=start.clone()),
        )

    def make_inputs(n, generator):
        index = torch.randint(n + 2, (2 * n,), generator=generator)
        return (
            awkward_values((2 * n, 3), dtype, generator),
            index,
            awkward_values((n + 2, 3), dtype, generator),
        )

    program = assert_exports(function, make_inputs, sizes=(0, 1, 2, 300), rtol=0, atol=0)
    assert "ScatterElements" in {node.op_type for node in program.model.graph}


def test_exports_along_a_middle_axis_with_a_partly_broadcast_index():
    src, index = torch.randn(2, 6, 3), torch.randint(3, (2, 6))

    def function(src, index):
        return opferry.scatter_min(src, index, -2)

    run = plain_runner(export(function, [src, index], opset_version=18))
    assert_matches(run(src, index + 2), function(src, index + 2))


@pytest.mark.parametrize(
    ("index", "options", "error"),
    [
        (torch.tensor([0.0, 1.0]), {}, "int64"),
        (torch.tensor([0, 1]), {"dim": 1}, "out of range"),
        (torch.tensor([0, 5]), {"dim_size": 2}, "out of bounds"),
        (torch.tensor([0, -1]), {}, "out of bounds"),
        (torch.tensor([0, 1, 2]), {}, "size"),
    ],
)
def test_bad_input_gets_a_clear_error(index, options, error):
    with pytest.raises(Exception, match=error):
        opferry.scatter_max(torch.ones(2), index, **options)
