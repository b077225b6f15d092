"""Scaled dot-product attention, and ``flex_attention`` as the plain attention it stands for."""

import contextvars
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from opferry.compat.patching import holding
from opferry.compat.tracing import TransformGetItemToIndex
from opferry.exporter.diagnostics import advice
from opferry.exporter.registry import (
    ENTER,
    Unsupported,
    aten,
    capture_patch,
    decomposition,
    primitive,
)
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
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *rest: Any, **options: Any
) -> Any:
    """The stock translation needs four axes, and loses the dropout.

    A query that may see no key gives zeros in PyTorch. In the stock translation it gives NaN or a
    mean of the values, and the next layer hands a NaN on to every token.
    """
    dropout, is_causal = rest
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
    inputs = (*arguments, bias.to(query.dtype))
    with holding(_MASK_IS_SAFE, True):
        heads = aten.scaled_dot_product_attention(*inputs, *rest, **options)
    return heads * sees[(None,) * (4 - sees.dim())].to(query.dtype)


def _for_each_score(function: Callable[..., Tensor], scores: Tensor) -> Tensor:
    """``function(score, batch, head, row, column)``, which is written for one score."""
    mapped = lambda *args: ENTER.get()(function, *args)  # noqa: E731
    for axis in reversed(range(4)):
        mapped = torch.vmap(mapped, (0, *(0 if each == axis else None for each in range(4))))
    with TransformGetItemToIndex():  # Or an index would be taken for a number.
        return mapped(scores, *map(torch.arange, scores.shape))


@capture_patch("torch.nn.attention.flex_attention.flex_attention")
def _flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None,
    block_mask: Any,
    scale: float | None,
    return_lse: bool,
    return_aux: object,
    **options: object,
) -> Any:
    if return_aux:
        raise Unsupported("flex_attention cannot be exported with return_aux.", advice.BAD_CALL)
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    wide = torch.promote_types(query.dtype, torch.float32)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = query.to(wide) @ key.to(wide).mT * scale
    if score_mod:
        scores = _for_each_score(score_mod, scores)
    if block_mask is not None:
        is_seen = _for_each_score(lambda _, *at: ENTER.get()(block_mask.mask_mod, *at), scores)
        scores = scores.masked_fill(~is_seen, -torch.inf)
    is_hidden = (scores == -torch.inf).all(-1, keepdim=True)
    result = scores.softmax(-1).masked_fill(is_hidden, 0).to(query.dtype) @ value
    return (result, scores.logsumexp(-1)) if return_lse else result
