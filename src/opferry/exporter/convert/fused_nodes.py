"""The calls for which the stock exporter's single node of a new opset is right in ONNX Runtime."""

from typing import Any

import torch
from torch import Tensor

from opferry.exporter.registry import aten, with_defaults
from opferry.exporter.request.options import Request

_LAST_WITHOUT_THEM = 20


def opset_of_translation(node: torch.fx.Node, target: Any, request: Request) -> int:
    """The opset whose stock translation serves the call. A pass converts older nodes."""
    fits = True
    if target is aten.group_norm.default:
        fits = not request.exact  # GroupNormalization subtracts squares, which cancel.
    elif target is aten.scaled_dot_product_attention.default:
        given = torch.fx.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
        args, options = with_defaults(target, *given)
        fits = _fits_attention(*args[:4], **options)
    return request.opset if fits else min(request.opset, _LAST_WITHOUT_THEM)


def _fits_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: Any, enable_gqa: bool
) -> bool:
    """``Attention`` computes in float32, and broadcasts only the first two axes of a mask."""
    pairs = [(query.shape[axis], x.shape[axis]) for x in (key, value) for axis in (0, 1)]
    if enable_gqa:
        pairs = pairs[::2]
    if mask is not None:
        pairs += zip((query.shape[2], key.shape[2]), (1, *mask.shape)[-2:], strict=True)
    broadcasts = any(_is(ours, 1) != _is(theirs, 1) for ours, theirs in pairs)
    has_no_groups = enable_gqa and _is(query.shape[1] - key.shape[1], 0)
    is_narrow = query.dtype in (torch.float32, torch.float16)
    return is_narrow and not (broadcasts or has_no_groups or _is(scale, 0))


def _is(size: Any, number: int) -> bool:
    """Asking a dynamic size would add an assumption."""
    return isinstance(size, int | float) and size == number
