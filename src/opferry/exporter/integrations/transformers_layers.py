"""The layers of transformers that change their own settings when they are called."""

import contextlib
import functools
from collections.abc import Iterator

import torch

from opferry.exporter.registry import WHOLE_CAPTURE, capture_patch


@capture_patch(WHOLE_CAPTURE)
@contextlib.contextmanager
def _windows_shrink_for_one_call(model: torch.nn.Module) -> Iterator[None]:
    """Swin keeps the window that a small image needed. The file starts from the present one."""

    def put_back(settings: dict[str, int], layer: torch.nn.Module, *call: object) -> None:
        vars(layer).update(settings)

    with contextlib.ExitStack() as stack:
        for layer in model.modules():
            is_theirs = type(layer).__module__.startswith("transformers.")
            if is_theirs and hasattr(layer, "set_shift_and_window_size"):
                settings = {name: vars(layer)[name] for name in ("window_size", "shift_size")}
                stack.enter_context(
                    layer.register_forward_hook(functools.partial(put_back, settings))
                )
        yield
