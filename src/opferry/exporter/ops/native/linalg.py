"""Solves, factorisations and ``cdist``, with the results of the standard nodes in ``linalg``."""

import math
from typing import Any

import numpy as np
import torch

from opferry.exporter.ops.linalg import least_squares, lu, solve  # noqa: F401  (They define operators.)
from opferry.exporter.ops.linalg.stacks import transposed
from opferry.exporter.registry import aten, natively
from opferry.graph.builder import DOUBLE, INT32, INT64, Traced, constant, native, op, widened

ours = torch.ops.opferry


def _call(op_type: str, *operands: Traced, results: int = 1, **attributes: object) -> list[Traced]:
    """An operator whose results all have the type of its operands. Half types are widened."""
    wide = [widened(operand) for operand in operands]
    outputs = native(op_type, wide, [wide[0].dtype] * results, **attributes)
    return [output.to(operands[0].dtype) for output in outputs]


def _with_info(op_type: str, a: Traced, **attributes: object) -> tuple[Traced, Traced]:
    wide = widened(a)
    result, info = native(op_type, [wide], [wide.dtype, INT32], **attributes)
    return result.to(a.dtype), info


@natively(aten.linalg_inv_ex.default)
def inv_ex(a: Traced, *, check_errors: bool) -> tuple[Traced, Traced]:
    return _with_info("Inverse", a)


@natively(ours.solve.default)
def solve_ex(a: Traced, b: Traced, left: bool) -> tuple[Traced, Traced]:
    matrix = a if left else transposed(a, a.rank)
    if a.rank == 2 and b.rank > 2:
        # One factorisation serves the whole batch, whose vectors become the columns of one matrix.
        vectors = transposed(b, b.rank) if left else b
        count = op.ReduceProd(op.Shape(vectors, end=-1))
        columns = transposed(op.Reshape(vectors, [count, a.size(0)], allowzero=1), 2)
        (x,) = _call("Solve", matrix, columns)
        x = op.Reshape(transposed(x, 2), op.Shape(vectors), allowzero=1)
        x = transposed(x, b.rank) if left else x
    else:
        (x,) = _call("Solve", matrix, b if left else transposed(b, b.rank))
        x = x if left else transposed(x, max(a.rank, b.rank))
    return x, _with_info("Inverse", a)[1]  # That node stays only if the model reads it.


@natively(aten.linalg_solve_triangular.default)
def solve_triangular(
    t: Traced, b: Traced, *, upper: bool, left: bool, unitriangular: bool
) -> Traced:
    rank = max(t.rank, b.rank)
    if not left:
        t, b, upper = transposed(t, t.rank), transposed(b, b.rank), not upper
    (x,) = _call("SolveTriangular", t, b, upper=upper, unit=unitriangular)
    return x if left else transposed(x, rank)


@natively(aten.linalg_det.default, aten.det.default)
def det(a: Traced) -> Traced:
    return _call("Determinant", a)[0]


@natively(ours.slogdet.default)
def slogdet(a: Traced) -> list[Traced]:
    return _call("Determinant", a, results=3)[1:]


@natively(aten.linalg_cholesky_ex.default)
def cholesky_ex(a: Traced, *, upper: bool, check_errors: bool) -> tuple[Traced, Traced]:
    return _with_info("Cholesky", a, upper=upper)


@natively(aten.linalg_qr.default)
def qr(a: Traced, mode: str) -> list[Traced]:
    if mode == "r":
        return [constant([], a.dtype), *_call("QR", a)]
    return _call("QR", a, results=2, full=mode == "complete")[::-1]


@natively(aten._linalg_eigh.default)
def eigh(a: Traced, triangle: str, compute_v: bool) -> list[Traced]:
    results = _call("Eigh", a, results=1 + compute_v, upper=triangle.upper() == "U")
    return results if compute_v else [*results, constant([], a.dtype)]


@natively(aten._linalg_svd.default)
def svd(a: Traced, full: bool, compute_uv: bool, *, driver: str | None) -> list[Traced]:
    if not compute_uv:
        return [constant([], a.dtype), *_call("SVD", a), constant([], a.dtype)]
    values, u, vh = _call("SVD", a, results=3, full=full)
    return [u, values, vh]


@natively(ours.least_squares.default)
def lstsq(a: Traced, b: Traced, rcond: float) -> tuple[Traced, Traced]:
    wide = widened(a)
    cutoff = constant(rcond, DOUBLE)
    if rcond < 0:
        cutoff = op.Max(a.size(-2), a.size(-1)).to(DOUBLE) * float(np.finfo(wide.dtype.numpy()).eps)
    x, rank = native("LeastSquares", [wide, widened(b), cutoff], [wide.dtype, INT64])
    return x.to(b.dtype), rank


@natively(aten._cdist_forward.default, aten.cdist.default)
def cdist(x1: Traced, x2: Traced, p: float, compute_mode: int | None) -> Any:
    return _call("Distances", x1, x2, p=float(p))[0] if p in (1, 2, math.inf) else NotImplemented
