"""Loss functions."""

from typing import Any

import torch
from torch import Tensor

from opferry.exporter.registry import capture_patch, prefer_pytorchs

aten = torch.ops.aten


def _stock_lacks(x: Tensor, target: Tensor, *options: Any) -> bool:
    """It has no smoothed labels and no probabilities as the target, and it needs a batch."""
    label_smoothing = options[-1]
    return x.dim() < 2 or label_smoothing != 0 or target.is_floating_point()


prefer_pytorchs(aten.cross_entropy_loss.default, when=_stock_lacks)


@capture_patch(torch.nn.functional.gaussian_nll_loss)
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
