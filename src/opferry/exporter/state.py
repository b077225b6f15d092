"""Run a model and leave it as it was."""

import contextlib
import copy
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def preserved(model: torch.nn.Module, values: bool = False) -> Iterator[None]:
    """Restore the attributes of every module; with ``values``, the data in its tensors too."""
    attributes = [(module, dict(vars(module))) for module in model.modules()]
    held = [item for _, saved in attributes for item in saved.values()]
    containers = [(item, copy.copy(item)) for item in held if type(item) in (list, dict, set)]
    for container, _ in containers:
        held.extend(container.values() if isinstance(container, dict) else container)
    tensors = {item for item in held if values and isinstance(item, torch.Tensor)}
    snapshots = [(tensor, tensor.detach().clone()) for tensor in tensors]
    try:
        yield
    finally:
        for module, saved in attributes:
            vars(module).clear()
            vars(module).update(saved)
        for container, content in containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
        for tensor, snapshot in snapshots:
            if tensor.layout == torch.strided and not torch.equal(tensor, snapshot):
                tensor.data.copy_(snapshot)
