"""The ways into converted code that are no call of it: modules, properties and special methods."""

import contextlib
import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from opferry.compat.patching import patched
from opferry.exporter.capture.control_flow.operators import calls, expressions
from opferry.exporter.capture.control_flow.tracing.recording import Recording
from opferry.exporter.capture.control_flow.values import Value
from opferry.exporter.diagnostics.origin import is_model

__all__ = ["expressions"]  # Converted code needs its operators.

# Python and our own walker call these on any object, at any time.
_LEFT_ALONE = {"__getattribute__", "__repr__", "__hash__", "__del__", "__new__", "__dir__"}
_LEFT_ALONE |= {"__init_subclass__", "__class_getitem__", "__deepcopy__", "__reduce__"}


def enter(function: Callable[..., Any], /, *args: Value, **kwargs: Value) -> Value:
    """Call the function as converted code, from code that is not."""
    return (calls.callee(function) or function)(*args, **kwargs)


def _entry(function: object) -> Callable[..., Any] | None:
    if not isinstance(function, FunctionType) or not is_model(function.__code__.co_filename):
        return None

    @functools.wraps(function)
    def entry(*args: Value, **kwargs: Value) -> Value:
        return enter(function, *args, **kwargs)

    vars(entry)[calls.STANDS_FOR] = function
    return entry


def convert_special_methods(recording: Recording, kind: type) -> None:
    """Until the capture ends, convert the methods of the class that Python calls by itself."""
    is_function = issubclass(kind, torch.autograd.Function)
    for name, member in list(vars(kind).items()) if not issubclass(kind, torch.Tensor) else ():
        ours: object = None
        if type(member) is property and (getter := _entry(member.fget)):
            ours = member.getter(getter)
        elif type(member) is staticmethod and is_function and (static := _entry(member.__func__)):
            ours = staticmethod(static)
        elif name.startswith("__") and name not in _LEFT_ALONE:
            ours = _entry(member)
        if ours:
            with contextlib.suppress(TypeError, AttributeError):  # Its metaclass may refuse.
                recording.cleanup.enter_context(patched(kind, name, ours))
