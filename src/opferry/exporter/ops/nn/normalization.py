"""Batch normalisation."""

from typing import Any

import torch

from opferry.compat.decomposing import pytorch_decompositions
from opferry.compat.operators import native_batch_norm_legit
from opferry.exporter.registry import capture_patch, decomposition

aten = torch.ops.aten


@decomposition(aten._native_batch_norm_legit_functional.default)
def batch_norm_in_training(*arguments: Any) -> Any:
    """The stock translation uses the running statistics, even where the batch's are asked for."""
    training = arguments[5]
    decompose = pytorch_decompositions[aten._native_batch_norm_legit_functional.default]
    return decompose(*arguments) if training else NotImplemented


@decomposition(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(*arguments: Any) -> Any:
    return pytorch_decompositions[aten._native_batch_norm_legit.no_stats](*arguments)


@capture_patch(torch.native_batch_norm, native_batch_norm_legit)
def _native_batch_norm(*arguments: Any, **named: Any) -> Any:
    """Out of training its two statistics are empty."""
    if named or len(arguments) != 8 or arguments[5]:
        return NotImplemented
    result = torch.batch_norm(*arguments, False)  # type: ignore[call-arg]
    return result, result.new_zeros(0), result.new_zeros(0)
