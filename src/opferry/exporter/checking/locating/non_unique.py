"""Operators with more than one right answer: ties, free signs, and singular matrices.

Such a result is held against its definition instead of PyTorch's choice.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opferry.compat.operators import arguments_of, short_name
from opferry.exporter.checking.locating.replay import Replay, Values
from opferry.exporter.checking.tolerance import DEFAULT
from opferry.exporter.diagnostics.origin import origin_of
from opferry.exporter.state.preserving import is_equal

_FACTORISATIONS = {"linalg_svd", "_linalg_svd", "svd", "linalg_eigh", "_linalg_eigh"}
_FACTORISATIONS |= {"linalg_qr", "qr"}
_ANY_OF_A_TIE = {"topk", "sort", "argsort", "kthvalue", "median", "nanmedian", "mode"}
# These promise the first of a tie, but ONNX Runtime may not round a half type before them.
_FIRST_OF_A_TIE = {"argmax", "argmin", "max", "min"}
# What these give for a singular matrix is decided by rounding: a number, NaN or an error.
_ELIMINATIONS = {
    *("inv", "inverse", "solve", "cholesky", "matrix_power", "cond"),
    *("det", "logdet", "slogdet", "lu", "lu_factor", "_lu_with_info"),
}


def _call(node: Node) -> tuple[Any, str]:
    call: Any = node.args[0] if node.target is operator.getitem else node
    return call, short_name(call.target)


def is_factor(node: Node) -> bool:
    """Whether the node is a matrix from a factorisation."""
    call, name = _call(node)
    is_result = call is not node and name in _FACTORISATIONS
    return is_result and node.meta["val"].dim() >= call.args[0].meta["val"].dim()


def picks_among_ties(node: Node, replay: Replay, known: Values) -> bool:
    """Whether the node holds indices for which its input leaves a choice."""
    call, name = _call(node)
    is_indices = getattr(node.meta.get("val"), "dtype", None) == torch.int64
    if name not in _ANY_OF_A_TIE or not is_indices or arguments_of(call).get("stable"):
        return False
    source, dim = replay.value(call.args[0], known), arguments_of(call).get("dim")
    if dim is None or not source.dim() or (call is not node and node.args[1] == 0):
        return False
    ordered = source.sort(dim).values.movedim(dim, 0)
    return bool(((ordered[1:] == ordered[:-1]) | ordered[:-1].isnan()).any())


def is_another_right_answer(node: Node, expected: Tensor, replay: Replay, known: Values) -> bool:
    call, name = _call(node)
    if name not in _FACTORISATIONS | _ANY_OF_A_TIE | _FIRST_OF_A_TIE:
        return False
    source = replay.value(call.args[0], known)
    arguments = arguments_of(call)
    if is_factor(node):
        factors = {user.args[1]: known[user] for user in call.users if user in known}
        return _factors_hold(name, source, factors, arguments)
    if expected.dtype != torch.int64 or not source.dim():
        return False
    is_half = source.dtype in (torch.float16, torch.bfloat16)
    if (name in _FIRST_OF_A_TIE or arguments.get("stable")) and not is_half:
        return False
    return _picks_equal_values(source, arguments.get("dim"), known[node], expected, is_half)


def excuse_singular(node: Node, expected: Tensor, replay: Replay, known: Values) -> Tensor:
    """The node's value, with PyTorch's in place of each that comes from a singular matrix."""
    got = known[node]
    for call in replay.segment([node], known):
        name = short_name(call.target).removeprefix("linalg_").removesuffix("_ex")
        if name in _ELIMINATIONS:
            singular = _is_singular(replay.value(call.all_input_nodes[0], known))
            if got.shape[: singular.dim()] != singular.shape:
                singular = singular.any()
            singular = singular.reshape(singular.shape + (1,) * (got.dim() - singular.dim()))
            got = torch.where(singular, expected, got)
    return got


def fits_without_full_rank(replay: Replay) -> bool:
    """For such a matrix, PyTorch's ``lstsq`` gives another solution with every call."""
    return any(
        _is_singular(replay.value(node.all_input_nodes[0], {}).float()).any()
        for node in replay.position
        if short_name(node.target) in {*_FACTORISATIONS, "least_squares"}
        and origin_of(node).operator.endswith("lstsq")
    )


def _is_singular(a: Tensor) -> Tensor:
    """To the precision of its type, however its rows and columns are scaled."""
    if not a.numel() or not a.is_floating_point():
        return torch.tensor(False)
    scaled = a.double()
    for axis in (-1, -2):
        scaled = (scaled / scaled.abs().amax(axis, keepdim=True)).nan_to_num(0.0)
    values = torch.linalg.svdvals(scaled)
    return values[..., -1] <= values[..., 0] * torch.finfo(a.dtype).eps


def _picks_equal_values(
    source: Tensor, dim: int | None, got: Tensor, expected: Tensor, roughly: bool
) -> bool:
    if dim is None:
        source, dim, got, expected = source.flatten(), 0, got.flatten(), expected.flatten()
    if got.dim() < source.dim():
        got, expected = got.unsqueeze(dim), expected.unsqueeze(dim)
    in_range = (got >= 0) & (got < source.shape[dim])
    if not in_range.all() or (got.sort(dim).values.diff(dim=dim) == 0).any():
        return False
    ours, theirs = source.gather(dim, got), source.gather(dim, expected)
    return DEFAULT.accepts(ours, theirs) if roughly else is_equal(ours, theirs)


def _factors_hold(
    name: str, a: Tensor, factors: dict[Any, Tensor], arguments: dict[str, Any]
) -> bool:
    """Check whichever factors the model uses; the rest were never computed."""
    limit = 1e-8 if a.dtype in (torch.float64, torch.complex128) else 1e-4
    wide = torch.complex128 if a.is_complex() else torch.float64
    a, factors = a.to(wide), {place: factor.to(wide) for place, factor in factors.items()}
    scale = a.abs().amax((-2, -1), keepdim=True).clamp(min=1e-300) * max(a.shape[-2:]) ** 0.5
    a = a / scale

    def diagonal(values: Tensor, like: Tensor) -> Tensor:
        result = torch.zeros_like(like)
        result.diagonal(0, -2, -1)[..., : values.shape[-1]] = values
        return result

    if "eigh" in name:
        half = a.tril() if arguments["UPLO"].upper() == "L" else a.triu().mH
        a = half + half.tril(-1).mH
        bases, rotated = [factors[1]], factors[1].mH @ a @ factors[1]
        residuals = [rotated - diagonal(torch.linalg.eigvalsh(a), rotated)]
    elif "svd" in name:
        u, v = factors.get(0), factors.get(2)
        v = v.mH if v is not None and name != "svd" else v
        bases, singular = [basis for basis in (u, v) if basis is not None], torch.linalg.svdvals(a)
        if u is not None and v is not None:
            rotated = u.mH @ a @ v
        else:
            side = u.mH @ a if u is not None else bases[0].mH @ a.mH
            rotated, singular = side @ side.mH, singular**2
        residuals = [rotated - diagonal(singular, rotated)]
    else:
        q, r = factors.get(0), factors[1] / scale if 1 in factors else None
        bases, residuals = [] if q is None else [q], []
        if r is not None:
            residuals = [r.tril(-1), r.mH @ r - a.mH @ a if q is None else q @ r - a]
        elif q is not None:
            residuals = [(q.mH @ a).tril(-1), q @ (q.mH @ a) - a]
    residuals += [basis.mH @ basis - torch.eye(basis.shape[-1]) for basis in bases]
    return all(bool((residual.abs() <= limit).all()) for residual in residuals)
