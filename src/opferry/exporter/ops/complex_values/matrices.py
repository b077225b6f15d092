"""Linear algebra, on the real matrix that has a block ``[[a, -b], [b, a]]`` for each ``a + ib``.

That matrix adds, multiplies, inverts and transposes as the complex one does with its conjugate
transpose. It has each singular value, and each eigenvalue of a Hermitian matrix, twice.
"""

from typing import Any

import torch
from torch import Tensor, linalg

from opferry.exporter.ops.complex_values.pairs import pair, parts, widened
from opferry.exporter.ops.linalg import stacks
from opferry.exporter.ops.linalg.lu import exchanged
from opferry.exporter.ops.linalg.solve import holds_vectors
from opferry.exporter.ops.linalg.stacks import Batch, positions, row_numbers, transposed
from opferry.exporter.registry import aten, complex_rule, primitive
from opferry.graph.builder import INT64, Traced, loop, op


def _columns(z: Tensor) -> Tensor:
    """The first column of each block, which is all that a right-hand side needs."""
    return torch.stack(parts(z), -2).flatten(-3, -2)


def _from_columns(x: Tensor) -> Tensor:
    return pair(*x.unflatten(-2, (x.shape[-2] // 2, 2)).unbind(-2))


def _blocks(z: Tensor) -> Tensor:
    real, imag = parts(z)
    return torch.stack([_columns(z), _columns(pair(-imag, real))], -1).flatten(-2)


def _from_blocks(x: Tensor) -> Tensor:
    return _from_columns(_once(x))


def _once(twice: Tensor) -> Tensor:
    return twice.unflatten(-1, (twice.shape[-1] // 2, 2))[..., 0]


def _hermitian(z: Tensor, upper: bool) -> Tensor:
    """From one triangle. The imaginary part of the diagonal is not read."""
    (real, imag), keep, side = parts(z), torch.triu if upper else torch.tril, 1 if upper else -1
    return pair(keep(real) + keep(real, side).mT, keep(imag, side) - keep(imag, side).mT)


def _place(info: Tensor) -> Tensor:
    return (info + 1) // 2


@complex_rule(aten.linalg_inv_ex.default)
def inv_ex(z: Tensor, *, check_errors: bool) -> tuple[Tensor, Tensor]:
    inverse, info = linalg.inv_ex(_blocks(z))
    return _from_blocks(inverse), _place(info)


@complex_rule(aten.linalg_solve_ex.default)
def solve_ex(z: Tensor, b: Tensor, *, left: bool, check_errors: bool = False) -> Any:
    is_vector = holds_vectors(z, b)
    b = b.unsqueeze(-1) if is_vector else b
    matrix, columns = _blocks(z if left else z.mT), _columns(b if left else b.mT)
    # With as many axes as the matrix, the columns cannot be taken for a batch of vectors.
    x, info = linalg.solve_ex(matrix, columns[(None,) * (matrix.dim() - columns.dim())])
    x = _from_columns(x) if left else _from_columns(x).mT
    return x.squeeze(-1) if is_vector else x, _place(info)


@complex_rule(aten.linalg_solve_triangular.default)
def solve_triangular(z: Tensor, b: Tensor, *, upper: bool, left: bool, unitriangular: bool) -> Any:
    if not left:
        x = solve_triangular(z.mT, b.mT, upper=not upper, left=True, unitriangular=unitriangular)
        return x.mT
    strict = z.triu(1) if upper else z.tril(-1)
    if not unitriangular:  # The block of a complex pivot would reach across the diagonal.
        pivots = z.diagonal(0, -2, -1).unsqueeze(-1)
        strict, b = strict / pivots, b / pivots
    x = linalg.solve_triangular(_blocks(strict), _columns(b), upper=upper, unitriangular=True)
    return _from_columns(x)


@complex_rule(aten.linalg_cholesky_ex.default)
def cholesky_ex(z: Tensor, *, upper: bool, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    factor, info = linalg.cholesky_ex(_blocks(_hermitian(z, upper)), upper=upper)
    return _from_blocks(factor), _place(info)


@complex_rule(aten.cholesky_inverse.default)
def cholesky_inverse(factor: Tensor, upper: bool) -> Tensor:
    return torch.cholesky_solve(torch.eye(factor.shape[-1], dtype=factor.dtype), factor, upper)


@complex_rule(aten.linalg_pinv.atol_rtol_tensor, aten.linalg_pinv.atol_rtol_float)
def pinv(z: Tensor, *, hermitian: bool, **tolerances: Any) -> Tensor:
    z = _hermitian(z, upper=False) if hermitian else z
    return _from_blocks(linalg.pinv(_blocks(z), **_same_kind(z, **tolerances)))


@complex_rule(aten.linalg_matrix_rank.atol_rtol_tensor, aten.linalg_matrix_rank.atol_rtol_float)
def matrix_rank(z: Tensor, *, hermitian: bool, **tolerances: Any) -> Tensor:
    z = _hermitian(z, upper=False) if hermitian else z
    return linalg.matrix_rank(_blocks(z), **_same_kind(z, **tolerances)) // 2


def _same_kind(
    z: Tensor, atol: Tensor | float | None, rtol: Tensor | float | None
) -> dict[str, Tensor]:
    """As tensors. The default follows the size of the complex matrix, not of the real one."""

    def tensor(x: Tensor | float) -> Tensor:
        return x if torch.is_tensor(x) else torch.full((), x, dtype=torch.float64)

    atol = tensor(0.0 if atol is None else atol)
    if rtol is None:
        rtol = tensor(torch.finfo(z.dtype).eps) * torch.sym_max(*z.shape[-2:]) * (atol <= 0)
    return {"atol": atol, "rtol": tensor(rtol)}


@primitive(
    "(Tensor rows) -> Tensor", lambda x: x.new_empty(*x.shape[:-2], x.shape[-2] // 2, x.shape[-1])
)
def _complex_basis(rows: Traced) -> Traced:
    """Half of 2n orthonormal real rows, in their order, that are orthonormal as complex vectors.

    Every other row would do, if no eigenvalue were repeated. This is Gram-Schmidt with pivoting.
    """
    batch, count = Batch(rows), rows.size(-2) / 2
    numbers, stack = positions(count * 2), batch.stack
    partners = numbers + 1 - op.Mod(numbers, 2) * 2
    signs = (op.Mod(numbers, 2) * 2 - 1).to(stack.dtype)

    def step(k: Traced, rest: Traced, basis: Traced, taken: Traced) -> list[Traced]:
        best = op.ArgMax(op.ReduceSumSquare(rest, [2]), axis=1)
        row = op.GatherElements(rest, op.Expand(best, [rest.size(0), 1, rest.size(2)]), axis=1)
        row = row / op.ReduceL2(row, [2])
        plane = op.Concat(row, op.Gather(row, partners, axis=2) * signs, axis=1)
        is_next = op.Equal(row_numbers(count), k)
        rest = rest - rest @ transposed(plane) @ plane
        return [rest, op.Where(is_next, row, basis), op.Where(is_next, best, taken)]

    nothing = stack.slice(1, stop=count), stacks.filled([stack.size(0), count, 1], 0, INT64)
    _, basis, taken = loop(stacks.steps(count, stack), step, stack, *nothing)
    order = op.TopK(taken, [count], axis=1, largest=0)[1]
    return batch.restore(op.GatherElements(basis, op.Expand(order, op.Shape(basis)), axis=1))


@complex_rule(aten._linalg_eigh.default)
def eigh(z: Tensor, triangle: str, compute_v: bool) -> tuple[Tensor, Tensor]:
    wide = _blocks(_hermitian(z, triangle.upper() == "U")).double()
    values, vectors = aten._linalg_eigh(wide, "L", compute_v)
    values = _once(values).to(z.dtype.to_real())
    if not compute_v:
        return values, z.new_empty(0)
    vectors = _from_columns(_complex_basis(vectors.mT).mT)
    # As in LAPACK, the first entry of each vector is real.
    first = vectors[..., :1, :]
    return values, (vectors * torch.where(first == 0, 1, first.sgn().conj_physical())).to(z.dtype)


@primitive(
    "(Tensor a, Tensor b) -> (Tensor, Tensor)",
    lambda a, b: [a.new_empty(a.shape[:-1]) for _ in "ab"],
)
def _complex_pivots(real: Traced, imag: Traced) -> list[Traced]:
    """Numbers whose product is the determinant. The real matrix has lost its angle."""
    batch = Batch(real)
    rows = row_numbers(real.size(-1))

    def step(index: Traced, a: Traced, b: Traced) -> list[Traced]:
        k = op.Unsqueeze(index, [0])
        sizes = abs(op.Gather(a, k, axis=2)) + abs(op.Gather(b, k, axis=2))
        best = op.Max(op.ArgMax(op.Where(rows >= k, sizes, -1.0), axis=1), k)
        # An exchange that also negates one of its rows keeps the determinant.
        sign = 1.0 - (op.Equal(rows, k) & (best > k)).to(a.dtype) * 2.0
        a, b = (stacks.take_rows(x, exchanged(rows, k, best)) * sign for x in (a, b))
        (c, d), (e, f) = ([op.Gather(x, k, axis=axis) for x in (a, b)] for axis in (1, 2))
        p, q = op.Gather(c, k, axis=2), op.Gather(d, k, axis=2)
        size = p * p + q * q
        weight = op.Where((rows > k) & (size > 0.0), 1.0 / size, 0.0)
        g, h = (e * p + f * q) * weight, (f * p - e * q) * weight
        return [a - (g * c - h * d), b - (g * d + h * c)]

    reduced = loop(
        stacks.steps(real.size(-1), batch.stack), step, batch.stack, stacks.stacked(imag)
    )
    return [batch.restore(stacks.diagonal(x), 1) for x in reduced]


def _pivots(z: Tensor) -> Tensor:
    return pair(*_complex_pivots(*parts(widened(z))))


@complex_rule(aten.linalg_slogdet.default)
def slogdet(z: Tensor) -> tuple[Tensor, Tensor]:
    pivots = _pivots(z)
    return pivots.sgn().prod(-1).to(z.dtype), pivots.abs().log().sum(-1).to(z.dtype.to_real())


@complex_rule(aten.logdet.default)
def logdet(z: Tensor) -> Tensor:
    sign, size = slogdet(z)
    return pair(size, sign.angle())


@complex_rule(aten.linalg_cond.default, aten.linalg_cond.p_str)
def cond(z: Tensor, order: Any) -> Tensor:
    if order in (None, 2, -2, "fro", "nuc"):  # These count each singular value twice, or not.
        return linalg.cond(_blocks(z), order) / {"fro": 2, "nuc": 4}.get(order, 1)
    inverse, info = linalg.inv_ex(z)
    ratio = linalg.matrix_norm(z.abs(), order) * linalg.matrix_norm(inverse.abs(), order)
    return torch.where(info > 0, torch.inf, ratio)


complex_rule(aten.linalg_solve.default)(lambda z, b, *, left: solve_ex(z, b, left=left)[0])
complex_rule(aten.linalg_det.default, aten.det.default)(lambda z: _pivots(z).prod(-1).to(z.dtype))
complex_rule(aten.linalg_svdvals.default)(lambda z, **_: _once(linalg.svdvals(_blocks(z))))
complex_rule(aten.linalg_matrix_exp.default)(lambda z: _from_blocks(linalg.matrix_exp(_blocks(z))))
complex_rule(aten.linalg_matrix_power.default)(
    lambda z, count: _from_blocks(linalg.matrix_power(_blocks(z), count))
)
