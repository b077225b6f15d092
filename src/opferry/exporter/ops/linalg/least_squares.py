"""Pseudo-inverse, rank and least squares: an SVD in float64 with its small values dropped."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import optimization_hint

from opferry.exporter.ops.flow import only_if
from opferry.exporter.ops.linalg.solve import holds_vectors
from opferry.exporter.registry import aten, capture_patch, decomposition

Tolerance = Tensor | float | None


def _significant(values: Tensor, a: Tensor, atol: Tolerance, rtol: Tolerance) -> Tensor:
    """Which singular values or eigenvalues of ``a`` exceed the tolerances, as PyTorch has them."""

    def per_matrix(tolerance: Tensor | float) -> Tensor:
        if isinstance(tolerance, Tensor):
            return tolerance.double().unsqueeze(-1)
        return values.new_full((), tolerance)

    if rtol is None:
        rtol = values.new_full((), torch.finfo(a.dtype).eps) * torch.sym_max(*a.shape[-2:])
        if atol is not None:
            rtol = rtol * (atol <= 0)
    # The zero gives an empty matrix a largest value.
    padded = torch.nn.functional.pad(values, (0, 1))
    last = values.dim() - 1  # Capture refuses a negative axis of an empty batch.
    cutoff = torch.linalg.vector_norm(padded, torch.inf, last, keepdim=True) * per_matrix(rtol)
    return values.abs() > (cutoff if atol is None else cutoff.maximum(per_matrix(atol)))


def _count(significant: Tensor, values: Tensor) -> Tensor:
    """An integer cannot be NaN, so a matrix that is not finite has rank -1."""
    return torch.where(values.sum(-1).isnan(), -1, significant.sum(-1))


@decomposition(aten.linalg_pinv.atol_rtol_tensor, aten.linalg_pinv.atol_rtol_float)
def pinv(a: Tensor, *, atol: Tolerance, rtol: Tolerance, hermitian: bool) -> Tensor:
    if hermitian:
        values, u = torch.linalg.eigh(a.double())
        v = u
    else:
        u, values, vh = torch.linalg.svd(a.double(), full_matrices=False)
        v = vh.mT
    weights = torch.where(_significant(values, a, atol, rtol), values.reciprocal(), 0)
    return ((v * weights.unsqueeze(-2)) @ u.mT).to(a.dtype)


@decomposition(aten.linalg_matrix_rank.atol_rtol_tensor, aten.linalg_matrix_rank.atol_rtol_float)
def matrix_rank(a: Tensor, *, atol: Tolerance, rtol: Tolerance, hermitian: bool) -> Tensor:
    values = (torch.linalg.eigvalsh if hermitian else torch.linalg.svdvals)(a.double())
    return _count(_significant(values, a, atol, rtol), values)


def _solve_by_svd(a: Tensor, b: Tensor, rcond: float) -> tuple[Tensor, Tensor, Tensor]:
    """The shortest solution, the rank of each system, and the singular values."""
    u, values, vh = torch.linalg.svd(a.double(), full_matrices=False)
    significant = _significant(values, a, None, None if rcond < 0 else rcond)
    weights = torch.where(significant, values.reciprocal(), 0.0)
    x = vh.mT @ (weights.unsqueeze(-1) * (u.mT @ b.double()))
    return x, _count(significant, values).expand(x.shape[:-2]).clone(), values


# An operator of its own, so that the native route can do without the SVD. A negative rcond stands
# for the default.
torch.library.define(
    "opferry::least_squares", "(Tensor a, Tensor b, float rcond) -> (Tensor, Tensor)"
)


@torch.library.impl("opferry::least_squares", "CompositeImplicitAutograd")
@decomposition(torch.ops.opferry.least_squares.default)
def _least_squares(a: Tensor, b: Tensor, rcond: float) -> tuple[Tensor, Tensor]:
    x, rank, _ = _solve_by_svd(a, b, rcond)
    return x.to(b.dtype), rank


@capture_patch(torch.linalg.lstsq)
def lstsq(input: Tensor, b: Tensor, rcond: float | None = None, driver: str | None = None) -> Any:
    """The shape of PyTorch's residuals depends on the data, which capture cannot follow."""
    a, driver = input, (driver or "gelsy").lower()
    if not a.is_floating_point() or a.dtype != b.dtype:
        return NotImplemented
    if driver not in ("gels", "gelsy", "gelsd", "gelss"):
        raise ValueError(f"lstsq has the drivers gels, gelsy, gelsd and gelss, not {driver!r}")
    vectors = holds_vectors(a, b)
    target = b.unsqueeze(-1) if vectors else b
    if driver == "gels":
        rcond = torch.finfo(torch.float64).eps
    elif rcond is None:
        rcond = -1.0
    elif rcond < 0:
        rcond = torch.finfo(a.dtype).eps / 2  # LAPACK's meaning.

    residuals, singular = a.new_empty(0), a.new_empty(0)
    if driver == "gelsy":
        x, rank = torch.ops.opferry.least_squares(a, target, rcond)
    elif driver == "gels":  # It requires full rank.
        x, rank = torch.ops.opferry.least_squares(a.double(), target.double(), rcond)
        x = torch.where(rank[..., None, None] < torch.sym_min(*a.shape[-2:]), torch.nan, x)
        rank = rank.new_empty(0)
    else:
        x, rank, values = _solve_by_svd(a, target, rcond)
        singular = values.to(a.dtype).expand(*x.shape[:-2], -1)
    if driver != "gelsy":
        rows, columns = a.shape[-2:]
        is_tall = torch.full((), rows) > columns
        if optimization_hint(rows) > optimization_hint(columns):
            squares = (a.double() @ x - target.double()).square().sum(-2).to(a.dtype)
            holds, need = is_tall & (rank == columns).all(), "a tall matrix of full rank"
        else:
            squares = a.new_zeros(torch.sym_max(rows - columns, 0))
            holds, need = ~is_tall, "a matrix that is not tall"
        residuals = only_if(squares, holds, f"lstsq's residuals need {need}")
    solution = (x.squeeze(-1) if vectors else x).to(a.dtype)
    return torch.return_types.linalg_lstsq((solution, residuals, rank, singular))  # type: ignore[attr-defined]
