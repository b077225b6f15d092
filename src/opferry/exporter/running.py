"""Call a model on real tensors."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from opferry.compat.operators import pytree
from opferry.exporter.diagnostics import origin
from opferry.exporter.request import Inputs


def copied(tree: Any, keep_gradients: bool = False) -> Any:
    def copy(tensor: Tensor) -> Tensor:
        return tensor.detach().clone().requires_grad_(keep_gradients and tensor.requires_grad)

    return pytree.tree_map_only(Tensor, copy, tree)


def call(model: torch.nn.Module, inputs: Inputs, mode: Any = None) -> Any:
    """Without a ``mode`` that has seen the inputs already, on copies of them."""
    args, kwargs = inputs if mode else copied(tuple(inputs), keep_gradients=True)
    with torch.no_grad(), mode or contextlib.nullcontext():
        return origin.call_model(model, *args, **kwargs)
