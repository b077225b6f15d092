"""Linear algebra, selection and scans with ``native=True``, against eager and standard nodes."""

import math

import pytest
import torch
from exporting import assert_matches, export, native_runner, plain_runner

linalg = torch.linalg
MATRIX_OPERATORS = "Inverse Solve SolveTriangular Determinant Cholesky QR Eigh SVD LeastSquares"


def factorisations(a):
    b = a.flip(-1) + 1
    return (
        linalg.inv_ex(a),
        linalg.solve_ex(a, b[..., :1]),
        linalg.solve_triangular(a, b, upper=False, unitriangular=True)[:, :1],
        (a.det(), a.slogdet(), a.logdet()),
        linalg.cholesky_ex(a),
        linalg.qr(a).R.square().sum((1, 2)).isfinite(),
        (linalg.eigvalsh(a), linalg.svdvals(a)),
        linalg.lstsq(a, b, 1e-9)[::2],
        linalg.lstsq(a, b, driver="gels").solution[:1],
    )


@pytest.mark.slow
def test_singular_empty_and_non_finite_matrices_give_what_the_standard_nodes_give():
    case = factorisations, [torch.eye(4, dtype=torch.float64).repeat(3, 1, 1)], [[0, 1, 2]]
    native = native_runner(*case, uses=MATRIX_OPERATORS.split())
    standard = plain_runner(export(*case))
    torch.manual_seed(0)
    for n in (3, 18):
        a = torch.randint(-3, 4, (8, n, n)).double()
        a = a @ a.mT + torch.eye(n)
        a[1], a[2], a[3, 1], a[4, 0, 0] = 0, 1, 0, -1
        a[5, 1, 0], a[6, 0, 1], a[7, 2, 2] = math.nan, math.inf, -math.inf
        for matrices in (a, a[:0], a[:, :0, :0]):
            assert_matches(native(matrices), standard(matrices), rtol=1e-7, atol=1e-9)


def test_vectors_have_the_signs_of_the_standard_nodes():
    def function(a):
        return linalg.svd(a, False), linalg.svd(a.mT, False), linalg.eigh(a.mT @ a), linalg.qr(a)

    case = function, [torch.ones(2, 6, 4, dtype=torch.float64)], [[1, 2]]
    native, standard = native_runner(*case), plain_runner(export(*case))
    for shape in ((2, 5, 3), (2, 24, 19)):
        a = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        assert_matches(native(a), standard(a), rtol=0, atol=1e-9)


def test_the_export_check_accepts_them():
    def function(a, b):
        u, _, vh = linalg.svd(a)
        solutions = linalg.solve(a[0], b), linalg.lstsq(a, b).solution
        return u @ vh, solutions, b.quantile(0.3, 1), b.median(-1).values, torch.cdist(a, b.mT)

    torch.manual_seed(0)
    inputs = torch.randn(5, 3, 3), torch.randn(5, 3, 2)
    assert_matches(
        export(function, inputs, [[0], [0]], native=True, check=True)(*inputs),
        function(*inputs),
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize(
    "interpolation",
    [
        "linear",
        "nearest",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("midpoint", "lower", "higher")),
    ],
)
def test_quantiles(interpolation):
    def function(x, q):
        return [
            call(x, share, dim, keepdim, interpolation=interpolation)
            for call, share, dim, keepdim in (
                (torch.quantile, 0.3, 0, False),
                (torch.quantile, q, -1, True),
                (torch.quantile, q[1], None, True),
                (torch.nanquantile, q, 1, False),
                (torch.nanquantile, 0.5, None, False),
            )
        ]

    q = torch.tensor([0, 0.25, 0.9, 1])
    run = native_runner(function, [torch.ones(5, 6, 2), q], [[0, 1], [0]], ["Select"])
    torch.manual_seed(0)
    for shape, holes in (((1, 1, 2), 0), ((4, 11, 2), 0), ((7, 3, 2), 0.5), ((3, 50, 2), 0.02)):
        x = torch.where(torch.rand(shape) < holes, math.nan, torch.randn(shape))
        for shares in (q, torch.linspace(0, 1, 21)):
            assert_matches(run(x, shares), function(x, shares))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int32, torch.bool])
def test_scans(dtype):
    def function(x):
        results = [x.cumprod(0), x.cumprod(-1, dtype=torch.float64), x.cummax(1), x.cummin(0)]
        return [*results, x.float().logcumsumexp(1), x.sum().cumprod(0)]

    uses = ["CumProd", "CumMax", "CumMin", "LogCumSumExp"]
    run = native_runner(function, [torch.ones(5, 6, dtype=dtype)], [[0, 1]], uses)
    for shape in ((9, 13), (1, 1), (0, 4)):
        x = torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(0)).to(dtype)
        assert_matches(run(x), function(x))


def test_cdist_uses_the_standard_nodes_for_other_norms():
    def function(x, y):
        exact = "donot_use_mm_for_euclid_dist"
        return [torch.cdist(x, y, p, exact) for p in (0, 1, 2, 3, math.inf)]

    program = export(function, [torch.ones(2, 5, 12), torch.ones(6, 12)], [[1], [0]], native=True)
    assert [node.op_type for node in program.model.graph].count("Distances") == 3
    x, y = torch.randn(2, 30, 12), torch.randn(41, 12)
    assert_matches(program(x, y), function(x, y))
