"""Scaled dot-product attention."""

import contextvars
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opferry.exporter.registry import decomposition, primitive
from opferry.graph.builder import FLOAT, Traced, constant, op

aten = torch.ops.aten

_MASK_IS_SAFE = contextvars.ContextVar("mask_is_safe", default=False)


@primitive(
    "(Tensor bias) -> (Tensor, Tensor)",
    lambda bias: (torch.empty_like(bias), bias.new_empty(*bias.shape[:-1], 1)),
)
def _open_empty_rows(bias: Traced) -> tuple[Traced, Traced]:
    """The bias with zeros in each row that hides every key, and a factor of 0 for such rows."""
    is_empty = op.Equal(op.ReduceMax(bias, [-1]), -np.inf)
    floor = op.Where(is_empty, 0, constant(-np.inf, FLOAT)).to(bias.dtype)
    return op.Max(bias, floor), (~is_empty).to(bias.dtype)


@decomposition(aten.scaled_dot_product_attention.default)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    **options: Any,
) -> Any:
    """The stock translation needs four axes, and loses the dropout.

    A query that may see no key gives zeros in PyTorch. In the stock translation it gives NaN or a
    mean of the values, and the next layer hands a NaN on to every token.
    """
    is_usual = query.dim() == key.dim() == value.dim() == 4 and not dropout
    is_usual = is_usual and (options["scale"] or 0) >= 0
    if is_usual and (mask is None or _MASK_IS_SAFE.get()):
        return NotImplemented
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -torch.inf)
    arguments = (query, key, value)
    if not is_usual or mask is None:
        math = aten._scaled_dot_product_attention_math
        return math(*arguments, mask, dropout, is_causal, **options)[0]
    bias, factor = _open_empty_rows(mask.to(query.dtype))
    token = _MASK_IS_SAFE.set(True)
    try:
        return (
            aten.scaled_dot_product_attention(*arguments, bias, 0.0, is_causal, **options) * factor
        )
    finally:
        _MASK_IS_SAFE.reset(token)
