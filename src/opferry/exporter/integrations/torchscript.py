"""Scripted, traced and loaded TorchScript functions and modules, run as Python during capture."""

import functools
from contextlib import ExitStack, suppress
from typing import Any

import torch

from opferry.compat.modules import own_tables
from opferry.compat.patching import patched
from opferry.compat.torchscript import ScriptFunction, ScriptMethod, owner_of, python_original
from opferry.exporter.integrations.torchscript_source import as_python
from opferry.exporter.registry import ENTER, during_capture


class _StandIn(torch.nn.Module):
    """An ordinary module with a script module's tensors, under the same names."""

    def __init__(self, script: torch.nn.Module) -> None:
        super().__init__()
        self.training, self.look_up = script.training, functools.partial(getattr, script)
        for ours, theirs in zip(own_tables(self), own_tables(script), strict=True):
            for name, value in theirs.items():
                ours[name] = _StandIn(value) if isinstance(value, torch.nn.Module) else value
        weights = own_tables(self)[0]
        for name, weight in weights.items():
            if type(weight) is torch.Tensor:  # As torch.jit.load leaves it.
                weights[name] = torch.nn.Parameter(weight, weight.requires_grad)

    def __getattr__(self, name: str) -> Any:
        with suppress(AttributeError):
            return super().__getattr__(name)
        if name.startswith("__") or "look_up" not in vars(self):
            raise AttributeError(name)
        return self._attribute(name)

    def _attribute(self, name: str) -> Any:
        found = self.look_up(name)
        is_method = isinstance(found, ScriptMethod)
        return functools.partial(as_python(found), self) if is_method else found

    def forward(self, *args: object, **kwargs: object) -> Any:
        return self._attribute("forward")(*args, **kwargs)


def _call_function(function: Any, /, *args: object, **kwargs: object) -> Any:
    # The reader's own source gives findings their lines, unless it runs otherwise when scripted.
    original: Any = python_original(function)
    is_alike = original and "is_scripting" not in original.__code__.co_names
    return ENTER.get()(original if is_alike else as_python(function), *args, **kwargs)


def _call_method(method: Any, /, *args: object, **kwargs: object) -> Any:
    """Of a script module that is no submodule of the model."""
    return as_python(method)(owner_of(method), *args, **kwargs)


@during_capture
def _without_torchscript(model: torch.nn.Module, stack: ExitStack) -> None:
    stack.enter_context(patched(ScriptFunction, "__call__", _call_function))
    stack.enter_context(patched(ScriptMethod, "__call__", _call_method))
    for parent in list(model.modules()):
        children = {} if isinstance(parent, torch.jit.ScriptModule) else own_tables(parent)[2]
        for name, child in children.items():
            if isinstance(child, torch.jit.ScriptModule):
                stack.callback(children.__setitem__, name, child)
                children[name] = _StandIn(child)
