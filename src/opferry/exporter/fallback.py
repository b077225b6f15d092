"""Write an operator with no translation as a node that PyTorch runs."""

from typing import Any

import onnx_ir as ir
import torch


def fallback_node(
    node: torch.fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[ir.Node], ir.Value | list[ir.Value]]:
    """The new ONNX nodes for ``node``, and its result: one value, or a list for several.

    ``args`` and ``kwargs`` mirror the node's own, with an ``ir.Value`` for each FX node. Raises
    an error that names the cause if the operator cannot fall back. The caller sets the shapes.
    """
    raise NotImplementedError("the fallback is not available")
