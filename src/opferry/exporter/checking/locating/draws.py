"""Whether random values in ONNX Runtime follow the distribution that they have in PyTorch.

One draw of ONNX Runtime is ranked among several of PyTorch. If the distributions are equal, it is
as likely as any other to be the most extreme, however its elements depend on each other.
"""

import torch
from torch import Tensor

from opferry.exporter.checking.tolerance import default_rtol, typical_size, widened

#: By chance, a draw stands out in one way in every round with a probability of 2 ** -28.
RIVALS, ROUNDS = 15, 7
FROZEN = "are the same in every run"
_MOST_ELEMENTS = 4000


def _samples(draws: list[Tensor]) -> Tensor:
    if any(draw.shape != draws[0].shape for draw in draws):
        return torch.tensor([[float(draw.numel())] for draw in draws])
    step = draws[0].numel() // _MOST_ELEMENTS * 2 + 1
    samples = torch.stack([widened(draw).flatten()[::step] for draw in draws]).double()
    return samples.nan_to_num(1e300, 1e299, -1e299)


def oddities(got: Tensor, rivals: list[Tensor], last: Tensor | None) -> set[str]:
    """The ways in which a draw stands out from all its rivals. ``last`` is the draw before it."""
    samples = _samples([got, *rivals])
    # Values that differ only by rounding are ties.
    rtol = 10 * default_rtol(got.dtype) if got.is_floating_point() or got.is_complex() else 0.0
    margin = rtol * (samples.abs() + typical_size(samples))
    gaps = samples[:, None] - samples
    ranks = (gaps.sign() * (gaps.abs() > margin[:, None].maximum(margin))).sum(1)
    level, spread = ranks.sum(1), ranks.square().sum(1)
    varies = all((row != 0).any() for row in gaps[1, 2:])
    found = {
        "are too large": level[0] > level[1:].max(),
        "are too small": level[0] < level[1:].min(),
        "lie too far from PyTorch's": spread[0] > spread[1:].max(),
        "vary too little": spread[0] < spread[1:].min(),
        FROZEN: varies and (last is None or torch.equal(got, last)),
    }
    return {how for how, holds in found.items() if holds}
