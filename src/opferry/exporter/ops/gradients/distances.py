"""The backward pass of ``cdist`` and ``pdist``, as force fields need it."""

import math

import torch
from torch import Tensor

from opferry.exporter.registry import decomposition

aten = torch.ops.aten


def _slopes(gaps: Tensor, p: float, distances: Tensor) -> Tensor:
    """Of each distance by each of its gaps. It is zero between a point and itself."""
    distances = distances.unsqueeze(-1)
    if p in (0, 1):
        return gaps.sign() * p
    if p == math.inf:
        return gaps.sign() * (gaps.abs() == gaps.abs().amax(-1, keepdim=True))
    slopes = gaps / distances if p == 2 else gaps.sign() * (gaps.abs() / distances) ** (p - 1)
    return torch.where(gaps == 0, 0, slopes)


@decomposition(aten._cdist_backward.default)
def cdist_backward(grad: Tensor, x1: Tensor, x2: Tensor, p: float, cdist: Tensor) -> Tensor:
    gaps = x1.unsqueeze(-2) - x2.unsqueeze(-3)
    return (grad.unsqueeze(-1) * _slopes(gaps, p, cdist)).sum(-2)


@decomposition(aten._pdist_backward.default)
def pdist_backward(grad: Tensor, self: Tensor, p: float, pdist: Tensor) -> Tensor:
    numbers = torch.arange(self.shape[0], device=self.device)
    low, high = torch.minimum(numbers[:, None], numbers), torch.maximum(numbers[:, None], numbers)
    # Each pair's place in the result. The diagonal gets another's, which its gaps of zero cancel.
    places = (low * (2 * self.shape[0] - low - 3) // 2 + high - 1).clamp(0, pdist.shape[0] - 1)
    return cdist_backward(grad[places], self, self, p, pdist[places])
