"""The matrix operators against NumPy's LAPACK, and against their definitions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from native_cases import FLOATS, assert_identical, on_every_runner, run
from numpy.testing import assert_allclose, assert_array_equal

# Either side of the limit of the batched method, and of the tiles of the other.
SIZES = st.sampled_from([4, 1, 2, 3, 7, 16, 17, 29, 53])
BATCHES = st.sampled_from([(), (1,), (11,), (2, 3)])
SEEDS = st.integers(0, 2**32)
CASES = {"seed": SEEDS, "batch": BATCHES, "n": SIZES, "dtype": st.sampled_from(FLOATS)}
quickly = settings(derandomize=True, deadline=None, max_examples=25)
RCOND = np.array(1e-6)


def transposed(a):
    return np.swapaxes(a, -2, -1)


def close(actual, expected, dtype, factor=1):
    """To the rounding of the type, beside the largest entry."""
    tolerance = factor * (3e-7 if dtype == np.float32 else 1e-13)
    assert actual.shape == expected.shape
    assert_allclose(actual, expected, 0, tolerance * np.abs(expected).max(initial=1e-300))


def is_orthonormal(columns, dtype):
    gram = transposed(columns).astype(float) @ columns
    close(gram, np.broadcast_to(np.eye(gram.shape[-1]), gram.shape), dtype, 2)


def of_kind(rng, kind, shape, dtype):
    """Matrices on which an iteration stalls, cancels or overflows."""
    a, (m, n) = rng.normal(size=shape), shape[-2:]
    huge = 1e30 if dtype == np.float32 else 1e250
    return {
        "plain": a,
        "rank two": np.round(a[..., :2] * 3) @ np.round(a[..., :1, :].repeat(min(n, 2), -2) * 3),
        "graded": a * np.logspace(0, -25, n),
        "equal values": np.eye(m, n) + 0 * a,
        "ones": 1 + 0 * a,
        "zeros": 0 * a,
        "sparse": np.where(a > 1.5, 1.0, 0.0),
        "band": np.eye(m, n, 1) + 0 * a,
        "huge": a * huge,
        "tiny": a / huge,
    }[kind].astype(dtype)


KINDS = st.sampled_from(
    [
        "plain",
        "rank two",
        "graded",
        "equal values",
        "ones",
        "zeros",
        "sparse",
        "band",
        "huge",
        "tiny",
    ]
)


@on_every_runner
@quickly
@given(**CASES, width=st.sampled_from([1, 3, 4, 18]), shared=st.sampled_from("-ab"))
def test_square_systems(run, seed, batch, n, dtype, width, shared):
    rng = np.random.default_rng(seed)
    a = rng.normal(size=(*(() if shared == "a" else batch), n, n)).astype(dtype)
    b = rng.normal(size=(*((1,) if shared == "b" else batch), n, width)).astype(dtype)
    wide, factor = a.astype(float), 1 if dtype == np.float32 else 1e3
    inverse, info = run("Inverse", [a], 2)
    close(inverse, np.linalg.inv(wide), dtype, factor)
    assert_identical(info, np.zeros(a.shape[:-2], np.int32))
    close(run("Solve", [a, b])[0], np.linalg.inv(wide) @ b, dtype, factor)
    results = run("Determinant", [a / 2], 3)
    expected = np.linalg.det(wide / 2), *np.linalg.slogdet(wide / 2)
    for result, reference in zip(results, expected, strict=True):
        close(result, np.asarray(reference), dtype, factor)

    upper, unit = map(int, rng.integers(2, size=2))
    t = (a / n + np.eye(n) * 5).astype(dtype)
    triangle = np.triu(t, 1) if upper else np.tril(t, -1)
    triangle = triangle + np.eye(n) * (1 if unit else t)
    t = np.where(triangle == 0, dtype(np.nan), t)  # The other half is not read.
    (x,) = run("SolveTriangular", [t, b], upper=upper, unit=unit)
    close(x, np.linalg.inv(triangle) @ b, dtype)


@on_every_runner
@quickly
@given(**CASES, upper=st.integers(0, 1))
def test_cholesky(run, seed, batch, n, dtype, upper):
    a = np.random.default_rng(seed).normal(size=(*batch, n, n))
    a = (a @ transposed(a) + np.eye(n)).astype(dtype)
    lower = np.linalg.cholesky(a.astype(float))
    half = np.where(np.tri(n, dtype=bool), a, dtype(np.nan))
    factor, info = run("Cholesky", [transposed(half).copy() if upper else half], 2, upper=upper)
    close(factor, transposed(lower) if upper else lower, dtype)
    assert not info.any()


@on_every_runner
@settings(quickly, max_examples=80)
@given(**CASES, m=SIZES, kind=KINDS, flag=st.integers(0, 1))
def test_orthogonal_factors(run, seed, batch, n, dtype, m, kind, flag):
    a = of_kind(np.random.default_rng(seed), kind, (*batch, m, n), dtype)
    wide, k = a.astype(float), min(m, n)

    r, q = run("QR", [a], 2, full=flag)
    assert q.shape[-1] == (m if flag else k) and not np.tril(r, -1).any()
    is_orthonormal(q, dtype)
    close(q.astype(float) @ r, wide, dtype, 3)
    assert_identical(run("QR", [a], full=flag)[0], r)
    if kind == "plain":  # The signs are LAPACK's.
        close(r, np.linalg.qr(wide, "complete" if flag else "reduced")[1], dtype, 100)

    values, u, vh = run("SVD", [a], 3, full=flag)
    assert (u.shape[-1], vh.shape[-2]) == ((m, n) if flag else (k, k))
    close(values, np.linalg.svd(wide, compute_uv=False), dtype)
    close(run("SVD", [a])[0], values, dtype)
    is_orthonormal(u, dtype), is_orthonormal(transposed(vh), dtype)
    close(u[..., :k].astype(float) * values[..., None, :] @ vh[..., :k, :], wide, dtype, 4)
    shorter = vh if m >= n else transposed(u)
    assert (shorter.max(-1) + shorter.min(-1) > -1e-6).all()

    lower = np.tril(wide[..., :k, :k])
    symmetric = lower + transposed(np.tril(lower, -1))
    square = a[..., :k, :k]
    values, vectors = run("Eigh", [(transposed(square) if flag else square).copy()], 2, upper=flag)
    close(values, np.linalg.eigvalsh(symmetric), dtype)
    is_orthonormal(vectors, dtype)
    close(vectors.astype(float) * values[..., None, :] @ transposed(vectors), symmetric, dtype, 4)
    assert (vectors.max(-2) + vectors.min(-2) > -1e-6).all()


@on_every_runner
@settings(quickly, max_examples=50)
@given(**CASES, m=SIZES, kind=KINDS)
def test_least_squares(run, seed, batch, n, dtype, m, kind):
    rng = np.random.default_rng(seed)
    a, b = of_kind(rng, kind, (*batch, m, n), dtype), rng.normal(size=(m, 2)).astype(dtype)
    x, rank = run("LeastSquares", [a, b, RCOND], 2)
    for item in np.ndindex(batch):
        expected = np.linalg.lstsq(a[item].astype(float), b.astype(float), RCOND)
        close(x[item], expected[0], dtype, 1 if dtype == np.float32 else 1e5)
        assert rank[item] == expected[2]


#: Operator, and how many outputs it has.
EVERY = {"Inverse": 2, "Solve": 1, "Determinant": 3, "SolveTriangular": 1, "Cholesky": 2}
EVERY |= {"QR": 2, "Eigh": 2, "SVD": 3, "LeastSquares": 2}


def call(run, op_type, a, b=None, **options):
    b = np.ones((*a.shape[-2:-1], 2), a.dtype) if b is None else b
    more = {"Solve": [b], "SolveTriangular": [b], "LeastSquares": [b, RCOND]}.get(op_type, [])
    return run(op_type, [a, *more], EVERY[op_type], **options)


def positive(batch, n):
    a = np.random.default_rng(0).normal(size=(batch, n, n))
    return a @ transposed(a) + np.eye(n)


@on_every_runner
@pytest.mark.parametrize("n", [3, 20])
@pytest.mark.parametrize("op_type", EVERY)
def test_a_matrix_that_is_not_finite_gives_nan_and_spoils_no_other(run, op_type, n):
    a = positive(5, n)
    a[1, 1, 0], a[3, 2, 0] = np.nan, np.inf
    results = call(run, op_type, a)
    assert not np.isfinite(results[0][[1, 3]].reshape(2, -1)).all(1).any()
    if op_type not in ("QR", "SolveTriangular"):
        assert np.isnan(results[0][[1, 3]]).all()
    if op_type == "LeastSquares":
        assert results[1].tolist() == [n, -1, n, -1, n]
    for result, alone in zip(results, call(run, op_type, a[::2].copy()), strict=True):
        assert_identical(result[::2], alone)


@on_every_runner
@pytest.mark.parametrize("n", [3, 20, 70])
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_singular_matrix_gives_nan_and_its_info(run, dtype, n):
    a = positive(2, n).astype(dtype)
    a[1, -1] = a[1, 0]
    a[1, :, -1] = a[1, :, 0]
    for op_type in ("Inverse", "Cholesky"):
        result, info = call(run, op_type, a)
        assert np.isfinite(result[0]).all() and np.isnan(result[1]).all()
        assert info.tolist() == [0, n]
    assert np.isnan(call(run, "Solve", a)[0][1]).all()
    assert [each[1] for each in call(run, "Determinant", a)] == [0, 0, -np.inf]


@on_every_runner
def test_a_determinant_may_leave_the_range_on_its_way(run):
    a = np.diag([1e200, -1e200, 1e-200, 2e-200])
    assert_allclose(run("Determinant", [a], 3), [-2, -1, np.log(2)], 1e-12)


@on_every_runner
@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 0), (2, 0, 3), (2, 3, 0), (0, 20), (20, 0)])
def test_empty_input(run, shape):
    a, (*batch, m, n) = np.zeros(shape), shape
    identities = [np.broadcast_to(np.eye(size), (*batch, size, size)) for size in (m, n)]
    values, u, vh = call(run, "SVD", a, full=1)
    assert values.shape == (*batch, min(m, n))
    for result, expected in zip(
        (u, vh, call(run, "QR", a, full=1)[1]), identities * 2, strict=False
    ):
        assert_array_equal(result, expected, strict=True)
    x, rank = call(run, "LeastSquares", a)
    assert_array_equal(x, np.zeros((*batch, n, 2)), strict=True)
    assert not rank.any()
    if m == n:
        for op_type in ("Inverse", "Cholesky", "Eigh", "Solve", "SolveTriangular"):
            assert call(run, op_type, a)[0].shape[:2] == shape[:2]
        assert_array_equal(call(run, "Determinant", a)[0], np.ones(batch), strict=True)


@pytest.mark.parametrize(("batch", "n"), [(1500, 4), (30, 24)])
@pytest.mark.parametrize("op_type", EVERY)
def test_threads_change_no_bit(op_type, batch, n):
    a = positive(batch, n)
    for one, several in zip(call(run, op_type, a), call(run, op_type, a, threads=3), strict=True):
        assert_identical(several, one)


@on_every_runner
@pytest.mark.parametrize(
    ("op_type", "a", "b", "options", "match"),
    [
        *[(name, (3,), None, {}, "rank 2 or more") for name in EVERY],
        *[(name, (2, 3), None, {}, "must be square") for name in list(EVERY)[:5]],
        ("Eigh", (3, 0), None, {}, "must be square"),
        ("Solve", (3, 3), (3,), {}, "rank 2 or more"),
        ("Solve", (3, 3), (2, 1), {}, "3 rows, but b has 2"),
        ("LeastSquares", (3, 2), (2, 1), {}, "3 rows, but b has 2"),
        ("SolveTriangular", (2, 3, 3), (4, 3, 1), {}, "broadcast"),
        ("Cholesky", (3, 3), None, {"upper": 2}, "'upper' must be 0 or 1"),
        ("SVD", (3, 3), None, {"full": 1.0}, "'full' must be"),
    ],
)
def test_bad_input_is_an_error(run, op_type, a, b, options, match):
    with pytest.raises(Exception, match=match):
        call(run, op_type, np.ones(a), b and np.ones(b), **options)


@on_every_runner
@pytest.mark.parametrize("rcond", [-1.0, np.nan, [], [1.0, 2.0]])
def test_a_bad_rcond_is_an_error(run, rcond):
    with pytest.raises(Exception, match="rcond must"):
        run("LeastSquares", [np.eye(2), np.eye(2), np.array(rcond)])
