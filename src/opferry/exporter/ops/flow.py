"""Conditions that make a run fail, for control flow and for rules; and questions of size."""

from collections.abc import Sequence
from typing import Any

import torch

from opferry.exporter.program import markers
from opferry.exporter.registry import capture_patch, primitive, translation
from opferry.graph.builder import Traced, checked, failing_unless, op


@translation(markers.require)
def _require(token: Traced, condition: Traced | bool, message: str) -> Traced:
    return op.Identity(failing_unless(condition, token, message))


@translation(markers.checked, takes_complex=True)
def _checked(value: Traced, condition: Traced | bool, message: str) -> Traced:
    return op.Squeeze(failing_unless(condition, op.Unsqueeze(value, [0]), message), [0])


@translation(markers.keep)
def _keep(token: Traced) -> Traced:
    return op.Identity(token)


@translation(torch.ops.aten.sym_numel.default)
def _numel(x: Traced) -> Traced:
    return op.Size(x)


@capture_patch(torch.squeeze, torch.Tensor.squeeze)
def _squeeze(input: torch.Tensor, dim: int | Sequence[int] | None = None, **aliases: object) -> Any:
    """Tracing takes a dynamic length to be other than 1 without asking, and ONNX to be 1."""
    axes = [dim] if isinstance(dim, int) else dim or ()
    if not input.dim() or all(isinstance(input.shape[axis], int) for axis in axes):
        return NotImplemented
    ones = [axis for axis in axes if input.shape[axis] == 1]
    return torch.ops.aten.squeeze.dims(input, ones) if ones else torch.ops.aten.alias(input)


@capture_patch("torch.nn.modules.transformer._detect_is_causal_mask")
def _is_causal(mask: object, is_causal: bool | None, size: object) -> bool:
    """The original compares the mask with a causal one, for a hint that changes no result."""
    return is_causal is True


@primitive(
    "(Tensor x, Tensor condition, str message) -> Tensor",
    lambda x, *_: torch.empty_like(x),
    lambda x, *_: x.clone(),
)
def only_if(x: Traced, condition: Traced, message: str) -> Traced:
    """For a rule to make a run fail on the inputs for which it has no right answer."""
    return checked(x, condition, message)
