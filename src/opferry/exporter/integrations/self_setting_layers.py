"""The layers of other packages that change their own settings to fit the sizes of a call.

The file computes the settings for each call anew, starting from those that the layer has now.
"""

import contextlib
import functools

import torch

from opferry.exporter.registry import during_capture

#: By the layer's package and an attribute that marks it.
_SETTINGS = {
    ("transformers", "set_shift_and_window_size"): ("window_size", "shift_size"),  # Swin
    ("torchvision", "map_levels"): ("scales", "map_levels"),  # MultiScaleRoIAlign
}


def _put_back(settings: dict[str, object], layer: torch.nn.Module, *call: object) -> None:
    vars(layer).update(settings)


@during_capture
def _settings_last_one_call(model: torch.nn.Module, stack: contextlib.ExitStack) -> None:
    for layer in model.modules():
        for (package, mark), names in _SETTINGS.items():
            if type(layer).__module__.startswith(f"{package}.") and hasattr(layer, mark):
                hook = functools.partial(_put_back, {name: vars(layer)[name] for name in names})
                stack.enter_context(layer.register_forward_hook(hook))
