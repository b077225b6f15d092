"""Batch normalisation."""

from typing import Any

import torch
from torch import Tensor

from opferry.compat.operators import native_batch_norm_legit
from opferry.exporter.registry import aten, capture_patch, decomposition, prefer_pytorchs

# The stock translation uses the running statistics, even in training, which is argument 5.
prefer_pytorchs(aten._native_batch_norm_legit_functional.default, when=lambda *args: args[5])
prefer_pytorchs(aten._native_batch_norm_legit.no_stats)


@decomposition(aten._native_batch_norm_legit_no_training.default)
def batch_norm_of_a_half_type(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, *rest: object
) -> Any:
    """Under autocast, the optimiser would fold float32 statistics into float16 weights."""
    if x.dtype == mean.dtype:
        return NotImplemented
    norm = aten._native_batch_norm_legit_no_training
    result, *statistics = norm(x.to(mean.dtype), weight, bias, mean, *rest)
    return result.to(x.dtype), *statistics


@capture_patch(torch.native_batch_norm, native_batch_norm_legit)
def _native_batch_norm(*arguments: Any, **named: object) -> Any:
    """Out of training its two statistics are empty."""
    if named or len(arguments) != 8 or arguments[5]:
        return NotImplemented
    result = torch.batch_norm(*arguments, False)  # type: ignore[call-arg]
    return result, result.new_zeros(0), result.new_zeros(0)
