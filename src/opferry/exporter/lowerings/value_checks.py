"""Functions that capture cannot get through, because they look at their inputs' values.

Most only look in order to raise an error. A graph cannot raise, so there the result is NaN.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opferry.exporter.lowerings._registry import stand_in


@stand_in(torch.cov, Tensor.cov)
def _cov(
    input: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Any:
    given = [each for each in (fweights, aweights) if each is not None]
    if input.dim() > 2 or input.is_complex() or any(each.dim() > 1 for each in given):
        return NotImplemented
    dtype = torch.result_type(input, 1.0)
    rows = torch.atleast_2d(input).double()
    weights = rows.new_ones(rows.shape[1])
    for each in given:
        weights = weights * torch.where(each < 0, torch.nan, each.double())
    total = weights.sum()
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    centred = rows - (rows * weights).sum(1, keepdim=True) / total
    return (centred @ (centred * weights).T / (total - lost).clamp(min=0)).to(dtype).squeeze()


@stand_in(torch.corrcoef, Tensor.corrcoef)
def _corrcoef(input: Tensor) -> Any:
    if input.dim() > 2 or input.is_complex():
        return NotImplemented
    rows = torch.atleast_2d(input).double()
    centred = rows - rows.mean(1, keepdim=True)
    units = centred / (centred * centred).sum(1, keepdim=True).sqrt()
    return (units @ units.T).clamp(-1, 1).to(torch.result_type(input, 1.0)).squeeze()


@stand_in(torch.nn.functional.gaussian_nll_loss)
def _gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Any,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Any:
    if not isinstance(var, Tensor):
        var = torch.full_like(input, var)
    if var.dim() == input.dim() - 1:
        var = var[..., None]
    if var.dim() != input.dim() or reduction not in ("none", "mean", "sum"):
        return NotImplemented
    var = torch.where(var < 0, torch.nan, var.clamp(min=eps))
    loss = 0.5 * ((var * (2 * torch.pi) if full else var).log() + (input - target) ** 2 / var)
    return loss if reduction == "none" else getattr(loss, reduction)()


@stand_in(torch.combinations)
def _combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Any:
    if input.dim() != 1 or r < 1:
        return NotImplemented
    numbers = torch.arange(input.shape[0], device=input.device)
    may_follow = numbers[:, None] <= numbers if with_replacement else numbers[:, None] < numbers
    chosen = torch.ones_like(numbers, dtype=torch.bool)
    for _ in range(r - 1):
        chosen = chosen[..., None] & may_follow
    return input[chosen.nonzero()]


@stand_in(torch.allclose, Tensor.allclose)
def _allclose(*args: Any, **kwargs: Any) -> Any:
    return torch.isclose(*args, **kwargs).all().item()


@stand_in(torch.equal, Tensor.equal)
def _equal(input: Tensor, other: Tensor) -> Any:
    pairs = list(zip(input.shape, other.shape, strict=False))
    if input.dim() != other.dim() or any(statically_known_true(a != b) for a, b in pairs):
        return input.new_zeros((), dtype=torch.bool).item()
    if all(statically_known_true(a == b) for a, b in pairs):
        return (input == other).all().item()
    return NotImplemented
