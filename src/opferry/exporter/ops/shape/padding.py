"""Padding, and cropping by a negative padding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from opferry.exporter.registry import decomposition

aten = torch.ops.aten


@decomposition(aten.pad.default)
def pad_and_crop(x: Tensor, sides: Sequence[Any], mode: str, value: float | None) -> Any:
    """ONNX crops first. PyTorch repeats or mirrors the edge that it had before the crop."""
    if mode not in ("reflect", "replicate") or not all(isinstance(side, int) for side in sides):
        return NotImplemented
    if min(sides) >= 0:
        return NotImplemented
    return pad(pad(x, [max(side, 0) for side in sides], mode), [min(side, 0) for side in sides])
