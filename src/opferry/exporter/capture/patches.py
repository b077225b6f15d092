"""Apply the capture patches, and note the call and the line that each new node comes from."""

import contextlib
import inspect
import itertools
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode

from opferry.exporter.capture.control_flow.tracing.capturing import traced_call
from opferry.exporter.diagnostics import origin
from opferry.exporter.registry import CAPTURE_CONTEXTS, CAPTURE_PATCHES


@contextlib.contextmanager
def patches_applied(model: torch.nn.Module, translated: Collection[Any]) -> Iterator[None]:
    """Operators in ``translated`` are the reader's, and are not patched."""
    with contextlib.ExitStack() as stack:
        for context in CAPTURE_CONTEXTS:
            stack.enter_context(context(model))
        stack.enter_context(_Watcher(translated))
        for name, patch in CAPTURE_PATCHES.items():
            if original := _python_function(name):
                stack.enter_context(_replaced(original, patch))
        yield


class _Watcher(TorchFunctionMode):
    def __init__(self, translated: Collection[Any]) -> None:
        self.translated = {origin.name_of(operator) for operator in translated}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, origin.name_of(func)
        proxy_mode: Any = get_proxy_mode()
        nodes = proxy_mode.tracer.graph.nodes if proxy_mode else ()
        before = len(nodes)
        patch = CAPTURE_PATCHES.get(name) or CAPTURE_PATCHES.get(func)

        def run() -> Any:
            is_patched = patch and name not in self.translated
            result = patch(*args, **kwargs) if patch and is_patched else NotImplemented
            return func(*args, **kwargs) if result is NotImplemented else result

        result = traced_call(name, func, args, kwargs, run)
        if len(nodes) > before:
            called = origin.Origin(name, origin.source_of_frame(sys._getframe()))
            for node in itertools.islice(reversed(nodes), len(nodes) - before):
                origin.tag(node, called)
        return result


def _python_function(target: Any) -> Any:
    """The plain function that a target names, which no torch function mode can see."""
    package, _, attribute = target.rpartition(".") if isinstance(target, str) else ("", "", "")
    found: Any = getattr(sys.modules.get(package), attribute, None)
    original = inspect.unwrap(found)  # A decorator's own function is a closure.
    return original if inspect.isfunction(original) and not original.__closure__ else None


def _trampoline(*args: Any, opferry_call: Callable[..., Any], **kwargs: Any) -> Any:
    return opferry_call(*args, **kwargs)


@contextlib.contextmanager
def _replaced(original: Any, patch: Callable[..., Any]) -> Iterator[None]:
    """Swap the function's body, not its name: the model has long since imported that name."""
    saved, signature = (original.__code__, original.__kwdefaults__), inspect.signature(original)

    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return patch(**bound.arguments)

    original.__code__, original.__kwdefaults__ = _trampoline.__code__, {"opferry_call": call}
    try:
        yield
    finally:
        original.__code__, original.__kwdefaults__ = saved
