"""``cov`` and ``corrcoef``, which read their inputs' values only to raise an error."""

from typing import Any

import torch
from torch import Tensor

from opferry.exporter.registry import capture_patch


def _wide_rows(x: Tensor) -> Tensor:
    return torch.atleast_2d(x).to(torch.promote_types(x.dtype, torch.float64))


@capture_patch(torch.cov, Tensor.cov)
def _cov(
    input: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Any:
    given = [each for each in (fweights, aweights) if each is not None]
    if input.dim() > 2 or any(each.dim() > 1 for each in given):
        return NotImplemented
    dtype = torch.result_type(input, 1.0)
    rows = _wide_rows(input)
    weights = rows.new_ones(rows.shape[1], dtype=torch.float64)
    for each in given:
        weights = weights * torch.where(each < 0, torch.nan, each.double())
    total = weights.sum()
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    centred = rows - (rows * weights).sum(1, keepdim=True) / total
    return (
        (centred @ (centred * weights).conj().T / (total - lost).clamp(min=0)).to(dtype).squeeze()
    )


@capture_patch(torch.corrcoef, Tensor.corrcoef)
def _corrcoef(input: Tensor) -> Any:
    if input.dim() > 2:
        return NotImplemented
    rows = _wide_rows(input)
    centred = rows - rows.mean(1, keepdim=True)
    units = centred / torch.linalg.vector_norm(centred, dim=1, keepdim=True)
    products = units @ units.conj().T
    products = products if input.is_complex() else products.clamp(-1, 1)
    return products.to(torch.result_type(input, 1.0)).squeeze()
