"""Loss functions."""

from typing import Any

import torch
from torch import Tensor

from opferry.exporter.registry import capture_patch, decomposition

aten = torch.ops.aten


_NONE, _MEAN = 0, 1


@decomposition(aten.cross_entropy_loss.default)
def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    label_smoothing: float,
) -> Any:
    """With smoothed labels, with probabilities as the target, or without a batch."""
    if x.dim() > 1 and not (label_smoothing or target.is_floating_point()):
        return NotImplemented
    axis = min(x.dim() - 1, 1)
    classes = x.shape[axis]
    weight = x.new_ones(classes) if weight is None else weight
    costs = -x.log_softmax(axis) * weight[(..., *(None,) * (x.dim() - 2))]
    if target.is_floating_point():
        losses = (costs * (target * (1 - label_smoothing) + label_smoothing / classes)).sum(axis)
        shares = torch.ones_like(losses)
    else:
        ignored = target == ignore_index
        labels = target.long().masked_fill(ignored, 0).unsqueeze(axis)
        losses = costs.gather(axis, labels).squeeze(axis)
        if label_smoothing:
            losses = losses * (1 - label_smoothing) + costs.mean(axis) * label_smoothing
        losses = losses.masked_fill(ignored, 0)
        shares = weight[labels].squeeze(axis).masked_fill(ignored, 0)
    if reduction == _NONE:
        return losses
    return losses.sum() / shares.sum() if reduction == _MEAN else losses.sum()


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
