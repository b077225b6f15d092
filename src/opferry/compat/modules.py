"""The insides of PyTorch's recurrent, quantised and mixture-of-experts layers."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.ao.quantization import _learnable_fake_quantize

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
