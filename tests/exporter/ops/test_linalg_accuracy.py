"""Hard matrices, held against the definitions of the results and against SciPy."""

import functools
import math

import numpy as np
import pytest
import scipy.linalg
import torch
from exporting import assert_exports, assert_matches, export, plain_runner
from hypothesis import given, settings
from hypothesis import strategies as st

linalg = torch.linalg
SINGLE, DOUBLE = torch.float32, torch.float64


FUNCTIONS = {
    "svd": linalg.svd,
    "eigh": linalg.eigh,
    "qr": lambda a: linalg.qr(a, "complete"),
    "lu": linalg.lu,
    "inv": linalg.inv_ex,
    "cholesky": linalg.cholesky_ex,
    "det": lambda a: (a.det(), *a.slogdet()),
    "pinv": lambda a: (linalg.pinv(a), linalg.matrix_rank(a)),
    "exp": linalg.matrix_exp,
}


@functools.cache
def runner(name, dtype):
    example = torch.eye(4, dtype=dtype).repeat(3, 1, 1)
    if name in ("svd", "qr", "lu", "pinv"):
        example = example[:, :, :2].clone()
    return plain_runner(export(FUNCTIONS[name], [example], [[0, 1, 2]]))


def run(name, matrix, dtype=DOUBLE):
    """One matrix through the exported operator, as arrays."""
    results = runner(name, dtype)(torch.tensor(np.array([matrix]), dtype=dtype))
    return [result[0].numpy() for result in results]


def orthogonal(n, seed):
    return scipy.linalg.qr(np.random.default_rng(seed).normal(size=(n, n)))[0]


def with_values(values, symmetric=False):
    left = orthogonal(len(values), 1)
    return (left * values) @ (left if symmetric else orthogonal(len(values), 2)).T


NORMAL = np.random.default_rng(0).normal(size=(64, 64))
GRADES = np.logspace(0, -30, 64)
SPECTRA = {
    "ill-conditioned": np.logspace(0, -15, 64),
    "rank 5": np.r_[np.arange(1.0, 6), np.zeros(59)],
    "repeated": np.repeat([-2.0, 1, 2], 21),
    "clustered": 1 + 1e-13 * np.arange(64),
    "all equal": np.ones(64),
}
MATRICES = {
    **{name: with_values(values) for name, values in SPECTRA.items()},
    **{f"symmetric, {name}": with_values(values, True) for name, values in SPECTRA.items()},
    "normal": NORMAL,
    "huge": NORMAL[:9, :9] * 1e300,
    "tiny": NORMAL[:9, :9] * 1e-300,
    "graded rows": GRADES[:, None] * NORMAL,
    "graded columns": NORMAL * GRADES[::-1],
    "zero": np.zeros((7, 7)),
    "ones": np.ones((33, 33)),
    "zero row and column": NORMAL[:6, :6] * np.outer(np.arange(6) != 2, np.arange(6) != 4),
    "hilbert": scipy.linalg.hilbert(64),
    "hadamard": scipy.linalg.hadamard(64) * 1.0,
    "exchange": np.eye(8)[::-1],
    "shift": np.eye(16, k=-1),
    "wilkinson": np.diag(np.abs(np.arange(-10.0, 11))) + np.eye(21, k=1) + np.eye(21, k=-1),
}
OBLONG = {
    "tall": NORMAL[:, :17],
    "wide": NORMAL[:17],
    "tall, rank 2": NORMAL[:40, :2] @ NORMAL[:2, :9],
    "wide, rank 2": NORMAL[:9, :2] @ NORMAL[:2, :40],
    "one column": NORMAL[:5, :1],
    "wide zero": np.zeros((2, 5)),
}
EVERY = MATRICES | OBLONG


def assert_close(got, expected, scale=1.0, limit=2e-13):
    assert np.abs(got - expected).max() <= limit * scale


def assert_orthonormal(q):
    assert_close(q.T @ q, np.eye(q.shape[1]))


def assert_svd(a):
    u, s, vh = run("svd", a)
    expected = scipy.linalg.svdvals(a)
    assert_close(s, expected, expected[0])
    assert (np.diff(s) <= 0).all()
    assert_close((u[:, : len(s)] * s) @ vh[: len(s)], a, expected[0])
    assert_orthonormal(u)
    assert_orthonormal(vh.T)


def assert_eigh(a):
    values, vectors = run("eigh", a)
    a = np.tril(a) + np.tril(a, -1).T
    expected = scipy.linalg.eigvalsh(a)
    scale = np.abs(expected).max()
    assert_close(values, expected, scale)
    assert (np.diff(values) >= 0).all()
    assert_close(a @ vectors, vectors * values, scale)
    assert_orthonormal(vectors)
    assert (vectors.max(0) >= -vectors.min(0)).all()


def assert_qr_and_lu(a):
    q, r = run("qr", a)
    assert_close(q @ r, a, np.abs(a).max())
    assert_orthonormal(q)
    assert not np.tril(r, -1).any()
    p, lower, upper = run("lu", a)
    assert_close(p @ lower @ upper, a, np.abs(a).max())
    assert np.abs(lower).max() <= 1


@pytest.mark.parametrize("name", EVERY)
def test_factors_of_hard_matrices(name):
    assert_svd(EVERY[name])
    assert_qr_and_lu(EVERY[name])
    if name in MATRICES:
        assert_eigh(EVERY[name])


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.integers(1, 7), st.integers(1, 7), st.integers(-200, 200), st.data())
def test_factors_of_small_matrices_full_of_ties(m, n, exponent, data):
    entries = st.sampled_from([0, 0, 1, -1, 2, 1e-9, 1e-20, 1e-45, 1e-70])
    cells = data.draw(st.lists(entries, min_size=m * n, max_size=m * n))
    a = np.reshape(cells, (m, n)) * 10.0**exponent
    assert_svd(a)
    assert_qr_and_lu(a)
    assert_eigh(a[:n, :m])


@pytest.mark.parametrize("name", ["normal", "huge", "tiny", "exchange", "tall", "wide"])
def test_qr_has_the_signs_of_lapack(name):
    a = EVERY[name]
    assert_close(run("qr", a)[0], scipy.linalg.qr(a)[0], limit=1e-11)


@pytest.mark.parametrize("condition", [1e2, 1e8, 1e14])
@pytest.mark.parametrize("scale", [1, 1e-150, 1e150])
def test_inverse_and_cholesky_of_ill_conditioned_matrices(condition, scale):
    values = np.geomspace(scale, scale / condition, 64)
    a = with_values(values)
    inverse, info = run("inv", a)
    assert info == 0
    assert_close(a @ inverse, np.eye(64), condition, 1e-15)
    a = with_values(values, symmetric=True)
    lower, info = run("cholesky", a)
    assert info == 0
    assert_close(lower @ lower.T, a, scale, 1e-15)


def test_float32_results_are_the_rounded_true_ones():
    a = scipy.linalg.hilbert(6).astype(np.float32)
    np.testing.assert_allclose(run("inv", a, SINGLE)[0], np.linalg.inv(a.astype(float)), 2e-7)


def test_badly_scaled_matrices_are_not_taken_for_singular():
    scales = np.array([1e-100, 1, 1e100])
    a = scales[:, None] * NORMAL[:3, :3] * scales
    expected = np.linalg.inv(NORMAL[:3, :3]) / scales[:, None] / scales
    np.testing.assert_allclose(run("inv", a)[0], expected, 1e-12)
    assert run("inv", [[1, 1], [1, 1 + 2.0**-52]])[1] == 0


SINGULAR = {
    "zero": ([[0, 0], [0, 0]], 1),
    "equal rows": ([[0.1, 0.7, 0.3], [0.2, 0.5, 0.9], [0.1, 0.7, 0.3]], 3),
    "zero column": ([[1, 0, 2], [3, 0, 4], [5, 0, 7]], 2),
    "one to nine": ([[1, 2, 3], [4, 5, 6], [7, 8, 9]], 3),
    "equal columns": ([[49, 49], [1, 1]], 2),
}


@pytest.mark.parametrize("dtype", [SINGLE, DOUBLE], ids=str)
@pytest.mark.parametrize("name", SINGULAR)
def test_a_singular_matrix_gives_nan_and_info(name, dtype):
    a, place = SINGULAR[name]
    inverse, info = run("inv", a, dtype)
    assert np.isnan(inverse).all() and info == place
    assert run("det", a) == [0, 0, -math.inf]


@pytest.mark.parametrize(
    "a, place",
    [
        ([[-1, 0], [0, 1]], 1),
        ([[1, 2], [2, 1]], 2),
        ([[49, 49], [49, 49]], 2),
        ([[1, 0, 0], [0, 1, 0], [math.nan, 0, 1]], 3),
    ],
)
def test_cholesky_names_the_first_minor_that_is_not_positive(a, place):
    lower, info = run("cholesky", a)
    assert np.isnan(lower).all() and info == place


def everything_that_raises(a):
    b = torch.ones_like(a)
    return (
        linalg.inv(a),
        linalg.solve(a, b),
        linalg.cholesky(a),
        torch.cholesky_inverse(a),
        linalg.matrix_power(a, -2),
        linalg.lstsq(a, b, driver="gels").solution,
    )


def test_where_pytorch_raises_only_that_matrix_is_nan():
    good = torch.tensor([[2.0, 1], [1, 3]])
    batch = torch.stack([good, torch.tensor([[1.0, 0], [0, 0]]), good * math.nan])
    results = plain_runner(export(everything_that_raises, [batch]))(batch)
    assert_matches([x[0] for x in results], everything_that_raises(good))
    assert all(x[1:].isnan().all() for x in results)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["svd", "eigh", "inv", "cholesky", "det", "pinv", "exp"])
def test_a_matrix_that_is_not_finite_spoils_only_itself(name, bad):
    good = torch.tensor(with_values([3.0, 2, 1], symmetric=True))
    batch = torch.stack([good, good])
    batch[0, 2, 1] = bad
    results, alone = runner(name, DOUBLE)(batch), runner(name, DOUBLE)(good[None])
    # ONNX Runtime picks the order of a sum by the size of the batch.
    assert_matches([x[1:] for x in results], alone, rtol=0, atol=1e-14)
    assert all(x[0].isnan().all() for x in results if x.is_floating_point())
    assert name != "pinv" or results[1][0] == -1


def test_determinants_beyond_the_range_of_their_type():
    determinant, sign, log = run("det", np.diag([1e200, -1e200, 1e-300]))
    np.testing.assert_allclose([determinant, sign, log], [-1e100, -1, 100 * math.log(10)], 1e-12)
    a = 1e3 * torch.eye(64)
    assert_matches(plain_runner(export(torch.logdet, [a]))(a), torch.tensor(64 * math.log(1e3)))


@pytest.mark.parametrize("name", ["rank 5", "ones", "zero", "tall, rank 2", "wide, rank 2", "huge"])
def test_pseudo_inverse_and_rank(name):
    inverse, rank = run("pinv", EVERY[name])
    expected, expected_rank = scipy.linalg.pinv(EVERY[name], return_rank=True)
    assert rank == expected_rank
    assert_close(inverse, expected, np.abs(expected).max(), 1e-12)


@pytest.mark.parametrize("shape", [(9, 4), (4, 9)])
def test_least_squares_of_deficient_rank_is_the_shortest_solution(shape):
    a = (NORMAL[: shape[0], :2] @ NORMAL[:2, : shape[1]]).astype(np.float32)
    inputs = torch.tensor(a), torch.tensor(NORMAL[: shape[0], 5], dtype=SINGLE)
    solution, residuals, rank, values = plain_runner(export(linalg.lstsq, inputs))(*inputs)
    expected = scipy.linalg.lstsq(a.astype(float), NORMAL[: shape[0], 5], cond=1e-6)[0]
    np.testing.assert_allclose(solution, expected, 1e-4, 1e-6)
    assert (rank, residuals.shape, values.shape) == (2, (0,), (0,))


@pytest.mark.parametrize(
    "a",
    [
        NORMAL,
        1e-9 * NORMAL[:4, :4],
        100 * (NORMAL - NORMAL.T)[:3, :3],
        -200 * np.eye(2),
        np.array([[-49.0, 24], [-64, 31]]),
        np.eye(9, k=1) * 30,
    ],
    ids=["large", "tiny", "many turns", "decay", "cancelling", "nilpotent"],
)
def test_matrix_exponential(a):
    expected = scipy.linalg.expm(a)
    assert_close(run("exp", a)[0], expected, np.abs(expected).max(), 1e-12)


def test_a_triangular_solve_ignores_the_other_triangle():
    a, b = torch.tensor([[math.nan, math.nan], [3, math.inf]]), torch.tensor([[1.0], [5]])
    solve = functools.partial(linalg.solve_triangular, upper=False, unitriangular=True)
    assert plain_runner(export(solve, [a, b]))(a, b)[0].tolist() == [[1], [2]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, SINGLE, DOUBLE], ids=str)
def test_norms_keep_axes_nan_and_range(dtype):
    def norms(x):
        orders = (0, 1, 2, 3, -0.5, math.inf, -math.inf)
        return (
            [linalg.vector_norm(x, order, -1) for order in orders],
            [linalg.matrix_norm(x, order, keepdim=True) for order in (1, -math.inf, "fro")],
            linalg.norm(x[0], keepdim=True),
            linalg.vector_norm(x[0, 0, 0], 3, keepdim=True),
            linalg.vector_norm(x[0], dtype=DOUBLE),
        )

    rows = [[[300, -400, 1], [0, 1, 2]], [[1, math.nan, 2], [-math.inf, 1, 3]]]
    x = torch.tensor(rows, dtype=dtype)
    assert_matches(plain_runner(export(norms, [x]))(x), norms(x))


def test_powers_of_an_integer_matrix():
    def powers(a):
        return [linalg.matrix_power(a, n) for n in (0, 80)]

    a = torch.tensor([[1, 1], [1, 0]])
    assert_matches(plain_runner(export(powers, [a]))(a), powers(a))


def test_everyday_uses_on_a_dynamic_batch():
    def uses(a):
        u, s, vh = linalg.svd(a)
        lower = linalg.cholesky(a @ a.mT)
        whitened = linalg.solve_triangular(lower, a, upper=False)
        return linalg.inv(a), u @ vh, s, lower, whitened, linalg.matrix_exp(a - a.mT)

    assert_exports(uses, lambda n, g: (torch.rand(n, 3, 3, generator=g) + 3 * torch.eye(3),))
