"""What is unique about results that PyTorch leaves free: signs of factors, the order of ties."""

import functools

import torch
from exporting import as_real


def _svd(results, sample, transposed):
    u, s, v = results
    vh, k = v if transposed else v.mT, s.shape[-1]
    return [s, u[..., :k] * s[..., None, :] @ vh[..., :k, :], u.mT @ u, vh @ vh.mT]


def _eigh(results, sample):
    values, vectors = results
    if sample.inputs[0].is_complex():
        vectors = torch.complex(*vectors.unbind(-1))
    products = vectors * values[..., None, :] @ vectors.mH, vectors.mH @ vectors
    return [values, *map(as_real, products)]


def _qr(results, sample):
    q, r = results
    return [q @ r, q.mT @ q, r.tril(-1)] if q.numel() else [r.mT @ r, r.tril(-1)]


def _ties(results, sample, dim_at, default_dim=-1):
    """Any index of the right value will do, if no index is used twice."""
    args, kwargs = sample.arguments(*sample.inputs)
    *values, indices = results
    if kwargs.get("stable") or indices.is_floating_point():
        return results
    x = args[0]
    dim = kwargs.get("dim", args[dim_at] if len(args) > dim_at else default_dim)
    indices = indices if indices.dim() == x.dim() else indices.unsqueeze(dim)
    ordered = torch.atleast_1d(indices).sort(dim).values
    picked = [*values, x.gather(dim, indices)]
    if sample.op.name == "topk" and not kwargs.get("sorted", args[4] if len(args) > 4 else True):
        picked = [picked[0].sort(dim).values, (picked[0] - picked[1]).nan_to_num()]
    return [*picked, (ordered.diff(dim=dim) == 0).any()]


INVARIANTS = {
    "svd": functools.partial(_svd, transposed=False),
    "linalg.svd": functools.partial(_svd, transposed=True),
    "linalg.eigh": _eigh,
    "qr": _qr,
    "linalg.qr": _qr,
    **dict.fromkeys(
        ("sort", "argsort", "median", "nanmedian", "mode"), functools.partial(_ties, dim_at=1)
    ),
    **dict.fromkeys(("topk", "kthvalue"), functools.partial(_ties, dim_at=2)),
}
