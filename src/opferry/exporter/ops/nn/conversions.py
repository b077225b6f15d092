"""A layer that is converted in ``forward``, as in ``self.router.to(self.dtype)``."""

import contextlib

import torch

from opferry.compat.modules import without_idle_conversions
from opferry.exporter.registry import WHOLE_CAPTURE, capture_patch


@capture_patch(WHOLE_CAPTURE)
def _to_the_same_type(model: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
    return without_idle_conversions()
