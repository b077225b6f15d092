"""The conditions that a model sets, as nodes that fail unless they hold."""

import torch

from opferry.exporter.flow import markers
from opferry.exporter.registry import capture_patch, translation
from opferry.graph.builder import Traced, failing_unless, op


@translation(markers.require)
def _require(token: Traced, condition: Traced | bool, message: str) -> Traced:
    return op.Identity(failing_unless(condition, token, message))


@translation(markers.keep)
def _keep(token: Traced) -> Traced:
    return op.Identity(token)


@translation(torch.ops.aten.sym_numel.default)
def _numel(x: Traced) -> Traced:
    return op.Size(x)


@capture_patch("torch.nn.modules.transformer._detect_is_causal_mask")
def _is_causal(mask: object, is_causal: bool | None, size: object) -> bool:
    """The original compares the mask with a causal one, for a hint that changes no result."""
    return is_causal is True
