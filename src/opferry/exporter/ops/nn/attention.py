"""Scaled dot-product attention."""

import contextvars
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from opferry.exporter.registry import aten, decomposition, primitive
from opferry.graph.builder import FLOAT, Traced, constant, op, widened

_MASK_IS_SAFE = contextvars.ContextVar("mask_is_safe", default=False)


@primitive(
    "(Tensor mask) -> (Tensor, Tensor)",
    lambda mask: (
        torch.empty_like(mask, dtype=torch.promote_types(mask.dtype, torch.float32)),
        mask.new_empty(*mask.shape[:-1], 1, dtype=torch.float32),
    ),
)
def _open_empty_rows(mask: Traced) -> tuple[Traced, Traced]:
    """The mask as a bias, with zeros in each row that hides every key; and 1 for each other row.

    ONNX Runtime's tools infer no shape past a ``ReduceMax``, so it counts the keys. Their
    quantiser makes NaN of an infinity, so flags become the least float32.
    """
    is_flag = mask.dtype == ir.DataType.BOOL
    shown = (mask if is_flag else widened(mask) > -np.inf).to(FLOAT)
    sees = op.Sign(op.ReduceSum(shown, [mask.rank - 1]))
    if is_flag:
        return op.Where(shown < sees, constant(np.finfo(np.float32).min, FLOAT), 0), sees
    floor = op.Where(sees > 0, constant(-np.inf, FLOAT), 0)
    return op.Max(wide := widened(mask), floor.to(wide.dtype)), sees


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
    arguments = (query, key, value)
    if not is_usual or mask is None:
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, query.new_zeros(()), -torch.inf)
        math = aten._scaled_dot_product_attention_math
        return math(*arguments, mask, dropout, is_causal, **options)[0]
    bias, sees = _open_empty_rows(mask)
    token = _MASK_IS_SAFE.set(True)
    try:
        heads = aten.scaled_dot_product_attention(
            *arguments, bias.to(query.dtype), 0.0, is_causal, **options
        )
    finally:
        _MASK_IS_SAFE.reset(token)
    return heads * sees[(None,) * (4 - sees.dim())].to(query.dtype)
