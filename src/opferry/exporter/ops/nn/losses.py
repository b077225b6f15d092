"""Loss functions, that of connectionist temporal classification among them."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opferry.exporter.registry import aten, capture_patch, prefer_pytorchs, primitive
from opferry.graph.builder import Traced, loop, op, widened


def _stock_lacks(x: Tensor, target: Tensor, *options: object) -> bool:
    """It has no smoothed labels and no probabilities as the target, and it needs a batch."""
    return x.dim() < 2 or options[-1] != 0 or target.is_floating_point()


prefer_pytorchs(aten.cross_entropy_loss.default, when=_stock_lacks)


@capture_patch(torch.nn.functional.gaussian_nll_loss)
def _gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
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


def _log_of_sum(*terms: Traced) -> Traced:
    top = op.Max(*terms)
    top = op.Where(top > -math.inf, top, 0)
    return op.Log(op.Sum(*(op.Exp(term - top) for term in terms))) + top


def _shifted(rows: Traced, by: int, fill: float) -> Traced:
    return op.Pad(rows, [0, by, 0, 0], fill).slice(1, 0, -by)


@primitive(
    "(Tensor scores, Tensor targets, Tensor frames, Tensor letters, int blank) -> Tensor",
    lambda scores, *_: scores.new_empty(scores.shape[1]),
    functools.partial(functional.ctc_loss, reduction="none"),
)
def _ctc_costs(
    scores: Traced, targets: Traced, frames: Traced, letters: Traced, blank: int
) -> Traced:
    """By the forward recursion, over the letters with a blank before, between and after them."""
    rows = op.Range(0, letters.size(0), 1)
    starts = rows * targets.size(1) if targets.rank == 2 else op.CumSum(letters, 0, exclusive=1)
    places = op.Range(0, op.ReduceMax(letters, keepdims=0) * 2 + 1, 1)
    last = op.Unsqueeze(letters * 2, [1])
    is_letter = op.Equal(op.Mod(places, 2), 1) & (places < last)
    every = op.Concat(op.Reshape(targets, [-1]), [blank], axis=0)
    labels = op.Gather(every, op.Where(is_letter, op.Unsqueeze(starts, [1]) + places / 2, -1))
    may_skip = ~op.Equal(labels, _shifted(labels, 2, blank))
    wide, frames = widened(scores), op.Unsqueeze(frames, [1])

    def step(time: Traced, paths: Traced) -> Traced:
        skipping = op.Where(may_skip, _shifted(paths, 2, -math.inf), -math.inf)
        arriving = _log_of_sum(paths, _shifted(paths, 1, -math.inf), skipping)
        emitted = op.GatherElements(op.Gather(wide, time), labels, axis=1)
        return op.Where(time < frames, arriving + emitted, paths)

    start = op.Log(op.Expand(op.Equal(places, 0), op.Shape(labels)).to(wide.dtype))
    paths = loop(op.ReduceMax(frames, keepdims=0), step, start)
    ends = (op.GatherElements(p, last, axis=1) for p in (paths, _shifted(paths, 1, -math.inf)))
    return (-op.Squeeze(_log_of_sum(*ends), [1])).to(scores.dtype)


@capture_patch(functional.ctc_loss, torch.ctc_loss)
def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str | int = "mean",
    zero_infinity: bool = False,
) -> Any:
    """PyTorch reads the lengths as Python numbers."""

    def counts(lengths: Tensor | Sequence[int]) -> Tensor:
        if not isinstance(lengths, Tensor):
            lengths = torch.stack([torch.full((), n, dtype=torch.int64) for n in lengths])
        return lengths.long().reshape(-1)

    is_batched, letters = log_probs.dim() == 3, counts(target_lengths)
    scores = log_probs if is_batched else log_probs.unsqueeze(1)
    costs = _ctc_costs(scores, targets.long(), counts(input_lengths), letters, blank)
    if zero_infinity:
        costs = costs.masked_fill(costs == math.inf, 0)
    if reduction in ("mean", 1):
        return (costs / letters.clamp(min=1)).mean()
    if reduction in ("sum", 2):
        return costs.sum()
    return costs if is_batched else costs.squeeze(0)
