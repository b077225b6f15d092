"""Scaled dot-product attention."""

from typing import Any

import torch
from torch import Tensor

from opferry.exporter.registry import decomposition

aten = torch.ops.aten


@decomposition(aten.scaled_dot_product_attention.default)
def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *rest: Any, **options: Any
) -> Any:
    if query.dim() == key.dim() == value.dim() == 4:
        return NotImplemented
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
    return aten._scaled_dot_product_attention_math(query, key, value, mask, *rest, **options)[0]
