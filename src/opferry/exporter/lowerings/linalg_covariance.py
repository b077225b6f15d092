"""``cov`` and ``corrcoef``. PyTorch's own test a value as they go, which capture cannot follow."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opferry.exporter.lowerings._registry import stand_in


@stand_in(torch.cov, Tensor.cov)
def cov(
    input: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Any:
    if input.dim() > 2 or input.is_complex() or input.dtype == torch.bool:
        return NotImplemented
    x = (input if input.dim() == 2 else input.reshape(1, -1)).double()
    ones = x.new_ones(x.shape[1])
    frequency, importance = (ones if w is None else w.double() for w in (fweights, aweights))
    weights = frequency * importance
    total = weights.sum()
    centred = x - (x * weights).sum(1, keepdim=True) / total
    freedom = total - correction * (weights * importance).sum() / total
    result = (centred * weights) @ centred.T / freedom.clamp(min=0)
    result = result.to(torch.result_type(input, 1.0))
    return result.reshape(()) if statically_known_true(x.shape[0] == 1) else result


@stand_in(torch.corrcoef, Tensor.corrcoef)
def corrcoef(input: Tensor) -> Any:
    covariance = cov(input)
    if covariance is NotImplemented:
        return covariance
    if not covariance.dim():
        return covariance / covariance
    spread = covariance.diagonal().sqrt()
    return (covariance / spread[:, None] / spread).clamp(-1, 1)
