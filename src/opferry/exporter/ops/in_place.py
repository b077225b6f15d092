"""``tensor.data`` and ``module.to``, through which a write would otherwise pass capture unseen."""

import contextlib

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from opferry.compat.modules import without_idle_conversions
from opferry.exporter.registry import capture_patch, during_capture


@capture_patch(Tensor.data.__get__)  # type: ignore[attr-defined]
def read_data(tensor: Tensor) -> Tensor:
    return tensor.detach()


@capture_patch(Tensor.data.__set__)  # type: ignore[attr-defined]
def write_data(tensor: Tensor, new: Tensor) -> None:
    if tensor.dim() == new.dim() and statically_known_true(sym_eq(tensor.shape, new.shape)):
        tensor.detach().copy_(new.detach())
    else:
        with torch.no_grad():
            tensor.set_(new.detach())  # type: ignore[call-overload]


@during_capture
def _to_the_same_type(model: torch.nn.Module, stack: contextlib.ExitStack) -> None:
    """A layer that is converted in ``forward``, as in ``self.router.to(self.dtype)``."""
    stack.enter_context(without_idle_conversions())
