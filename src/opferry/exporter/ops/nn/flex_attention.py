"""``flex_attention``, as the plain attention that it stands for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opferry.compat.tracing import TransformGetItemToIndex
from opferry.exporter.diagnostics import advice
from opferry.exporter.registry import ENTER, Unsupported, capture_patch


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
    scores = (
        query.to(wide) @ key.to(wide).mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    )
    if score_mod:
        scores = _for_each_score(score_mod, scores)
    if block_mask is not None:
        is_seen = _for_each_score(lambda _, *at: ENTER.get()(block_mask.mask_mod, *at), scores)
        scores = scores.masked_fill(~is_seen, -torch.inf)
    is_hidden = (scores == -torch.inf).all(-1, keepdim=True)
    result = scores.softmax(-1).masked_fill(is_hidden, 0).to(query.dtype) @ value
    return (result, scores.logsumexp(-1)) if return_lse else result
