"""Calls with an argument that the stock translation ignores, and so gets wrong in silence."""

from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from opferry.exporter.lowerings._registry import lowering, stand_in

aten = torch.ops.aten

_NONE, _MEAN = 0, 1


@lowering(aten.cross_entropy_loss.default)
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


@lowering(aten._native_batch_norm_legit_functional.default)
def batch_norm_in_training(*arguments: Any) -> Any:
    """The stock translation uses the running statistics, even where the batch's are asked for."""
    training = arguments[5]
    decompose = decomposition_table[aten._native_batch_norm_legit_functional.default]
    return decompose(*arguments) if training else NotImplemented


@lowering(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(*arguments: Any) -> Any:
    return decomposition_table[aten._native_batch_norm_legit.no_stats](*arguments)


@stand_in(torch.native_batch_norm, torch._native_batch_norm_legit)
def _native_batch_norm(*arguments: Any, **named: Any) -> Any:
    """Out of training its two statistics are empty."""
    if named or len(arguments) != 8 or arguments[5]:
        return NotImplemented
    result = torch.batch_norm(*arguments, False)  # type: ignore[call-arg]
    return result, result.new_zeros(0), result.new_zeros(0)


@lowering(aten.multinomial.default)
def multinomial(weights: Tensor, count: int, replacement: bool, *, generator: Any) -> Any:
    """Without replacement: the first arrivals of a race in which each weight is a speed."""
    if replacement or (isinstance(count, int) and count == 1):
        return NotImplemented
    times = -torch.rand_like(weights, dtype=torch.float64).clamp(min=1e-30).log()
    return torch.where(weights > 0, weights / times, -1).topk(count).indices
