"""What ``torch.export`` does about a model that changes itself, and a view of every operator."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import _trace
from torch.utils._python_dispatch import TorchDispatchMode

from opferry.compat.patching import patched

__all__ = ["TorchDispatchMode"]


@contextlib.contextmanager
def around_forward(context: Callable[[torch.nn.Module], Any]) -> Iterator[None]:
    """Enter ``context(model)`` while the model holds its stand-in tensors.

    It replaces PyTorch's own handling of assigned attributes, which warns of each, and fails on a
    buffer that changes its shape.
    """
    with (
        patched(_trace, "_detect_attribute_assignment", context),
        patched(_trace, "register_buffer_assignment_hook", lambda *_: None),
    ):
        yield


def write_counts(values: dict[str, Any]) -> dict[str, int]:
    """How often each tensor has been written to."""
    with torch._C.DisableTorchFunction():
        tensors = {name: x for name, x in values.items() if isinstance(x, torch.Tensor)}
        return {name: x._version for name, x in tensors.items() if not x.is_inference()}


def share_tensors(model: torch.nn.Module, wrapper: torch.nn.Module) -> None:
    """Give a wrapper the model's own tables, so that the weights keep their names."""
    for name in ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"):
        vars(wrapper)[name] = vars(model)[name]
