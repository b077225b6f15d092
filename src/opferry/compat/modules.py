"""The insides of PyTorch's modules, and of its recurrent, quantised and expert layers."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.ao.quantization import _learnable_fake_quantize

from opferry.compat.patching import patched

LearnableFakeQuantize = _learnable_fake_quantize._LearnableFakeQuantize
grouped_mm = torch._grouped_mm  # What torch.nn.functional.grouped_mm calls.
pack_padded = torch._pack_padded_sequence


@contextlib.contextmanager
def flat_weights(layer: Any) -> Iterator[list[torch.Tensor]]:
    """A recurrent layer's weights. Its cached list of them is left as it was: it is no state."""
    cached = layer._flat_weights, layer._flat_weight_refs
    layer._update_flat_weights()
    try:
        yield layer._flat_weights
    finally:
        layer._flat_weights, layer._flat_weight_refs = cached


def without_idle_conversions() -> contextlib.AbstractContextManager[None]:
    """``layer.to(dtype)`` swaps the weights even if it changes none, which capture cannot do."""
    apply = torch.nn.Module._apply

    def unless_idle(module: torch.nn.Module, convert: Any, recurse: bool = True) -> Any:
        pairs = ((x, convert(x)) for x in (*module.parameters(), *module.buffers()))
        is_idle = all((x.dtype, x.device) == (y.dtype, y.device) for x, y in pairs)
        return module if is_idle else apply(module, convert, recurse)

    return patched(torch.nn.Module, "_apply", unless_idle)
