import pytest
import torch
import torch.nn.functional as F
from exporting import assert_exports, export, plain_runner
from opinfo import assert_opinfo

slow = pytest.mark.slow
MODES = ("nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear", "area")
TARGETS = [
    {"size": (6, 15)},
    {"size": (1, 5)},
    {"scale_factor": (0.7, 1.7)},
    {"scale_factor": (2, 0.5)},
    {"scale_factor": (1.05, 2.05)},
]


@slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "name",
    [
        *(f"nn.functional.interpolate.{mode}" for mode in MODES),
        "_upsample_bilinear2d_aa",
        "grid_sampler_3d",
    ],
)
def test_opinfo(name, dtype):
    assert_opinfo(name, dtype)


def images(n, generator):
    return (torch.rand(1, 2, n + 1, n + 3, generator=generator),)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_the_nearest_neighbour_is_pytorchs_at_every_size(mode):
    def model(x):
        return [F.interpolate(x, mode=mode, **target) for target in TARGETS]

    assert_exports(model, images, sizes=range(1, 130), rtol=0, atol=0)


@slow
@pytest.mark.parametrize(
    "mode, antialias, align_corners",
    [
        ("bilinear", True, True),
        ("bicubic", True, False),
        ("bicubic", False, False),
        ("bilinear", True, False),
        ("bilinear", False, False),
        ("bilinear", False, True),
        ("bicubic", True, True),
        ("bicubic", False, True),
        ("lanczos", True, False),
    ],
)
def test_filters_over_dynamic_sizes(mode, antialias, align_corners):
    def model(x):
        options = {"mode": mode, "antialias": antialias, "align_corners": align_corners}
        return [F.interpolate(x, **options, **target) for target in TARGETS]

    # Coordinates up to 90 have a float32 rounding error near 1e-5.
    assert_exports(model, images, sizes=[*range(1, 22), 89], rtol=0, atol=3e-5)


@pytest.mark.parametrize("antialias, atol", [(True, 0), pytest.param(False, 1, marks=slow)])
def test_bytes(antialias, atol):
    def model(x):
        modes = ("bilinear", "bicubic")
        return [F.interpolate(x, (6, 15), mode=mode, antialias=antialias) for mode in modes]

    assert_exports(model, lambda n, g: ((images(n, g)[0] * 256).byte(),), rtol=0, atol=atol)


def test_volumes_are_sampled_on_a_dynamic_grid():
    def model(x, grid):
        return torch.grid_sampler_3d(x, grid, 0, 2, True), F.grid_sample(
            x, grid, "nearest", "zeros", False
        )

    def make_inputs(n, generator):
        x = torch.randn(1, 2, n, 3, 4, generator=generator)
        return x, torch.randn(1, 2, n + 1, 3, 3, generator=generator)

    assert_exports(model, make_inputs)


def test_ordinary_resizing_stays_one_node():
    def model(x):
        return [F.interpolate(x, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear")]

    graph = export(model, [torch.randn(1, 3, 8, 8)], [[0, 2, 3]]).model.graph
    assert [node.op_type for node in graph] == ["Resize", "Resize"]


@slow
def test_nearest_to_a_dynamic_size_is_one_resize_where_that_picks_pytorchs_pixels():
    def function(x, like):
        return F.interpolate(x, size=like.shape[2:])

    inputs = torch.ones(1, 2, 3, 4), torch.ones(1, 1, 6, 9)
    program = export(function, inputs, [[2, 3], [2, 3]])
    (guard,) = (node for node in program.model.graph if node.op_type == "If")
    assert "Resize" in [node.op_type for node in guard.attributes["else_branch"].value]
    run = plain_runner(program)
    for length in range(1, 50):
        x = torch.arange(4.0 * length).reshape(1, 2, 2, length)
        for like in (torch.ones(1, 1, 4, size) for size in range(1, 100)):
            assert torch.equal(run(x, like)[0], function(x, like))
