"""Normalisation under ``vmap``, where PyTorch's backward operator freezes the batch size."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opferry.compat.gradients import is_in_functional_gradient
from opferry.exporter.registry import capture_patch


@capture_patch(torch.nn.functional.layer_norm, torch.layer_norm)
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    if not is_in_functional_gradient():
        return NotImplemented
    axes = list(range(-len(normalized_shape), 0))
    centred = input - input.mean(axes, keepdim=True)
    result = centred * (centred.square().mean(axes, keepdim=True) + eps).rsqrt()
    result = result if weight is None else result * weight
    return result if bias is None else result + bias
