"""Solves and factorisations, in float64. A matrix that fails gives NaN, and spoils no other."""

from typing import Any

import numpy as np

Results = tuple[np.ndarray, ...]


def single_value(name: str, array: np.ndarray) -> Any:
    if array.size != 1:
        raise ValueError(f"{name} must hold one value")
    return array.reshape(())[()]


def require_matrices(**operands: np.ndarray) -> None:
    for name, array in operands.items():
        if array.ndim < 2:
            raise ValueError(f"{name} {array.shape} must have rank 2 or more")


def _read(a: np.ndarray, b: np.ndarray | None = None, square: bool = True) -> np.ndarray:
    """Check the shapes, and return a copy of ``a`` in float64."""
    require_matrices(a=a, b=a if b is None else b)
    if square and a.shape[-2] != a.shape[-1]:
        raise ValueError(f"a must be square, not {a.shape[-2:]}")
    if b is not None and a.shape[-2] != b.shape[-2]:
        raise ValueError(f"a has {a.shape[-2]} rows, but b has {b.shape[-2]}")
    return a.astype(np.float64)


def _spoiled(failed: np.ndarray, result: np.ndarray) -> np.ndarray:
    return np.where(np.expand_dims(failed, tuple(range(failed.ndim, result.ndim))), np.nan, result)


def _finite(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With zeros in place of each matrix that is not finite, and which those are."""
    failed = np.asarray(~np.isfinite(a).all((-2, -1)))
    return np.where(failed[..., None, None], 0.0, a), failed


def _first(flags: np.ndarray) -> np.ndarray:
    """LAPACK's ``info``: the place of the first flag, counted from 1, or else 0."""
    return np.asarray(np.insert(flags, 0, False, -1).argmax(-1), np.int32)


def _noise(a: np.ndarray) -> float:
    return 2.0**-52 if a.dtype == np.float64 else 2.0**-43


def _factor(a: np.ndarray, noise: float) -> Results:
    """Packed LU factors, the order of their rows, and the sign of that order."""
    size, (a, failed) = a.shape[-1], _finite(a)
    rows = np.arange(size)
    order, sign = np.broadcast_to(rows, a.shape[:-1]), _spoiled(failed, np.ones(a.shape[:-2]))
    for k in range(size):
        best = k + np.abs(a[..., k:, k]).argmax(-1, keepdims=True)
        exchange = np.where(rows == k, best, np.where(rows == best, k, rows))
        a = np.take_along_axis(a, exchange[..., None], -2)
        order = np.take_along_axis(order, exchange, -1)
        sign = np.where(best[..., 0] == k, sign, -sign)
        a[..., k + 1 :, k] /= np.where(a[..., k, k, None] == 0, 1, a[..., k, k, None])
        a[..., k + 1 :, k + 1 :] -= a[..., k + 1 :, k, None] * a[..., k, None, k + 1 :]
    subtracted = np.abs(np.tril(a, -1) * a.mT).sum(-1)
    vanished = (np.abs(a[..., rows, rows]) < subtracted * noise) & (subtracted < np.inf)
    a[..., rows, rows] = np.where(vanished, 0.0, a[..., rows, rows])
    return _spoiled(failed, a), order, sign


def _broadcast(b: np.ndarray, a: np.ndarray) -> np.ndarray:
    return np.broadcast_to(b, np.broadcast_shapes(b.shape, (*a.shape[:-2], 1, 1))).astype(float)


def _substitute(t: np.ndarray, b: np.ndarray, upper: bool, unit: bool) -> np.ndarray:
    x, size = _broadcast(b, t), t.shape[-1]
    for k in reversed(range(size)) if upper else range(size):
        known = slice(k + 1, None) if upper else slice(k)
        x[..., k, :] -= (t[..., k, known, None] * x[..., known, :]).sum(-2)
        x[..., k, :] /= 1 if unit else t[..., k, k, None]
    return x


def _solve(a: np.ndarray, b: np.ndarray) -> Results:
    packed, order, _ = _factor(_read(a, b), _noise(a))
    info, b = _first(packed.diagonal(0, -2, -1) == 0), _broadcast(b, a)
    b = np.take_along_axis(b, np.broadcast_to(order[..., None], b.shape), -2)
    packed = _spoiled(info > 0, packed)
    return _substitute(packed, _substitute(packed, b, False, True), True, False), info


def inverse(a: np.ndarray) -> Results:
    return _solve(a, np.eye(_read(a).shape[-1]))


def solve(a: np.ndarray, b: np.ndarray) -> Results:
    return _solve(a, b)[:1]


def solve_triangular(
    a: np.ndarray, b: np.ndarray, *, upper: bool = False, unit: bool = False
) -> np.ndarray:
    return _substitute(_read(a, b), b, upper, unit)


def determinant(a: np.ndarray) -> Results:
    packed, _, sign = _factor(_read(a), _noise(a))
    pivots = packed.diagonal(0, -2, -1)
    product, logarithm = sign * pivots.prod(-1), np.log(np.abs(pivots)).sum(-1)
    sign = sign * np.sign(pivots).prod(-1) + 0.0
    in_range = np.isfinite(product) & (np.abs(product) >= np.finfo(float).tiny)
    return np.where(in_range, product, sign * np.exp(logarithm)), sign, logarithm


def cholesky(a: np.ndarray, *, upper: bool = False) -> Results:
    rest = _read(a).mT if upper else _read(a)
    floor = rest.diagonal(0, -2, -1) * _noise(a)
    for k in range(a.shape[-1]):
        column = rest[..., k + 1 :, k, None]
        rest[..., k + 1 :, k + 1 :] -= column * (column.mT / rest[..., k, k, None, None])
    pivots = rest.diagonal(0, -2, -1)
    info = _first(~((pivots > 0) & (pivots >= floor) & (pivots < np.inf)))
    lower = _spoiled(info > 0, np.tril(rest / np.sqrt(pivots)[..., None, :]))
    return lower.mT if upper else lower, info


def qr(a: np.ndarray, *, full: bool = False) -> Results:
    q, r = np.linalg.qr(_read(a, square=False), "complete" if full else "reduced")
    return r, q


def _orientation(rows: np.ndarray) -> np.ndarray:
    """The column of signs that makes the largest entry of each row positive."""
    highest, lowest = (end(rows, -1, keepdims=True, initial=0) for end in (np.max, np.min))
    return np.where(highest + lowest < 0, -1.0, 1.0)


def eigh(a: np.ndarray, *, upper: bool = False) -> Results:
    lower, failed = _finite(np.tril(_read(a).mT if upper else _read(a)))
    values, vectors = np.linalg.eigh(lower)
    vectors = vectors * _orientation(vectors.mT).mT
    return _spoiled(failed, values), _spoiled(failed, vectors)


def svd(a: np.ndarray, *, full: bool = False) -> Results:
    finite, failed = _finite(_read(a, square=False))
    u, values, vh = np.linalg.svd(finite, bool(full))
    signs, count = _orientation(vh if a.shape[-2] >= a.shape[-1] else u.mT), values.shape[-1]
    u[..., :count] *= signs.mT
    vh[..., :count, :] *= signs
    return tuple(_spoiled(failed, each) for each in (values, u, vh))


def least_squares(a: np.ndarray, b: np.ndarray, rcond: np.ndarray) -> Results:
    finite, failed = _finite(_read(a, b, square=False))
    if not (cutoff := single_value("rcond", rcond)) >= 0:
        raise ValueError("rcond must be 0 or more")
    u, values, vh = np.linalg.svd(finite, full_matrices=False)
    kept = values > values[..., :1] * cutoff
    weights = _spoiled(failed, np.where(kept, 1 / values, 0.0))
    x = vh.mT @ (weights[..., None] * (u.mT @ _broadcast(b, a)))
    rank = np.broadcast_to(np.where(failed, -1, kept.sum(-1)), x.shape[:-2])
    return x, rank.astype(np.int64)
