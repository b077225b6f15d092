"""Models that return a dataclass, whose type is known only once ``forward`` has run."""

import contextlib
from collections.abc import Iterator

import torch

from opferry.exporter.registry import WHOLE_CAPTURE, capture_patch
from opferry.exporter.request.structures import register_dataclasses


@capture_patch(WHOLE_CAPTURE)
@contextlib.contextmanager
def registering_results(model: torch.nn.Module) -> Iterator[None]:
    # The method of the base class, as a scripted module refuses its own.
    add_hook = torch.nn.Module.register_forward_hook
    with add_hook(model, lambda module, args, results: register_dataclasses(results)):
        yield
