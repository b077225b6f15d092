"""kornia's geometry estimators, unedited, on a synthetic scene of any size."""

import functools

import pytest
import torch
from exporting import assert_matches, export, flat_tensors, mostly_slow, plain_runner

geometry = pytest.importorskip("kornia.geometry", reason="needs kornia, from the test extra")
pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit.script|get_tps_transform)")


def project(matrix, points):
    image = torch.nn.functional.pad(points, (0, 1), value=1.0) @ matrix.mT
    return image[..., :2] / image[..., 2:]


def scene(batch, count):
    """Two cameras that see the same points, and a plane seen twice. No estimate is exact."""
    generator = torch.Generator().manual_seed(batch + count)

    def normal(*shape):
        return torch.randn(batch, *shape, generator=generator, dtype=torch.float64)

    turn, shift = 0.1 * normal(3, 3), 0.2 * normal(3, 1) + torch.tensor([[1.0], [0.5], [0.4]])
    rotation = torch.linalg.matrix_exp(turn - turn.mT)
    k = torch.tensor([[2, 0, 0.1], [0, 2, -0.1], [0, 0, 1]]).double().repeat(batch, 1, 1)
    first, second = k @ torch.eye(3, 4).double(), k @ torch.cat([rotation, shift], -1)
    world = normal(count, 3) * torch.tensor([1.5, 1, 0.6]) + torch.tensor([0, 0, 5])
    warp, plane = torch.eye(3) + 0.04 * normal(3, 3), normal(count, 2)
    square = torch.tensor([[0, 0], [1, 0], [1, 1], [0, 1]]) + 0.05 * normal(4, 2)
    segments = normal(count, 2, 2)
    essential = torch.linalg.cross(shift.expand(-1, 3, 3), rotation, dim=1)
    values = {
        "k": k,
        "first": first,
        "second": second,
        "essential": essential,
        "fundamental": k.inverse().mT @ essential @ k.inverse(),
        "world": world,
        "left": project(first, world) + 1e-3 * normal(count, 2),
        "right": project(second, world) + 1e-3 * normal(count, 2),
        "plane": plane,
        "warped": project(warp, plane) + 1e-3 * normal(count, 2),
        "square": square,
        "quad": project(warp, square),
        "segments": segments,
        "moved": project(warp[:, None], segments),
        "weights": normal(count).abs() + 0.5,
    }
    return {name: value.float().contiguous() for name, value in values.items()}


def signless(vector):
    return vector[..., :, None] * vector[..., None, :]


def line(*inputs):
    fitted = geometry.line.fit_line(*inputs)
    return fitted.origin, signless(fitted.direction)


def plane(points):
    return signless(geometry.plane.fit_plane(geometry.vector.Vector3(points)).normal.data)


def both_motions(essential):
    """The two rotations come in either order, and the shift with either sign."""
    one, other, shift = geometry.decompose_essential_matrix(essential)
    return one + other, one * other, signless(shift[..., 0])


def with_options(name, **options):
    return functools.partial(getattr(geometry, name), **options)


# The estimator, and its inputs by their names in the scene.
ESTIMATORS = {
    "homography by LU": (geometry.find_homography_dlt, "plane warped"),
    "homography of lines": (geometry.find_homography_lines_dlt, "segments moved"),
    "perspective transform": (geometry.get_perspective_transform, "square quad"),
    "affine transform": (geometry.solvers.find_affine, "plane warped weights"),
    "thin-plate spline": (geometry.get_tps_transform, "square quad"),
    "fundamental": (geometry.find_fundamental, "left right"),
    "seven points": (
        lambda a, b: geometry.find_fundamental(a[:, :7], b[:, :7], method="7POINT").sum(1),
        "left right",
    ),
    "affine fundamental": (with_options("find_fundamental", method="AFFINE"), "left right"),
    "triangulation": (geometry.triangulate_points, "first second left right"),
    "camera from projection": (geometry.KRt_from_projection, "second"),
    "cameras from fundamental": (
        lambda f: geometry.projections_from_fundamental(f).abs(),
        "fundamental",
    ),
    "essential decomposition": (both_motions, "essential"),
    "relative pose": (geometry.motion_from_essential_choose_solution, "essential k k left right"),
    "pose from points": (geometry.solve_pnp_dlt, "world right k weights"),
    "line in the plane": (line, "plane"),
    "line in space": (line, "world weights"),
    "plane": (plane, "world"),
}


def inputs_of(name, batch, count):
    values = scene(batch, count)
    return [values[each].clone() for each in ESTIMATORS[name][1].split()]


def assert_estimates(name, check):
    function = ESTIMATORS[name][0]
    example, other = inputs_of(name, 5, 14), inputs_of(name, 6, 15)
    dynamic = [
        [axis for axis in range(a.dim()) if a.shape[axis] != b.shape[axis]]
        for a, b in zip(example, other, strict=True)
    ]
    run = plain_runner(export(function, example, dynamic, check=check))
    limit = 2e-3  # kornia solves normal equations in float32.
    for batch, count in [(1, 20), (2, 11), (7, 600)]:
        inputs = inputs_of(name, batch, count)
        for got, expected in zip(run(*inputs), flat_tensors(function(*inputs)), strict=True):
            assert_matches([got], expected, rtol=limit, atol=limit * expected.abs().max().item())


CHECKED = ("thin-plate spline", "affine fundamental", "triangulation", "essential decomposition")
QUICK = ("thin-plate spline", "essential decomposition")


@pytest.mark.parametrize("name", mostly_slow(ESTIMATORS, *QUICK))
def test_estimator(name):
    assert_estimates(name, check=name in CHECKED)
