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

from opferry.compat.patching import holding, patched
from opferry.compat.proxies import keep_tracked
from opferry.exporter.capture.control_flow.capturing import traced_call
from opferry.exporter.capture.control_flow.operators.entries import enter
from opferry.exporter.capture.control_flow.tracing.recording import Recording
from opferry.exporter.diagnostics import origin
from opferry.exporter.registry import CAPTURE_CONTEXTS, CAPTURE_PATCHES, ENTER


@contextlib.contextmanager
def patches_applied(
    recording: Recording, model: torch.nn.Module, translated: Collection[object]
) -> Iterator[None]:
    """Operators in ``translated`` are the reader's, and are not patched."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(holding(ENTER, enter))
        for prepare in CAPTURE_CONTEXTS:
            prepare(model, stack)
        stack.enter_context(_Watcher(translated))
        for target, patch in CAPTURE_PATCHES.items():
            # No torch function mode sees a plain function.
            package, _, name = target.rpartition(".") if isinstance(target, str) else ("", "", "")
            if inspect.isfunction(found := getattr(sys.modules.get(package), name, None)):
                original = inspect.unwrap(found)
                ours = _by_name(original, patch)
                recording.patches |= dict.fromkeys((found, original), ours)
                stack.enter_context(patched(sys.modules[original.__module__], name, ours))
        yield


def _by_name(original: Callable[..., Any], patch: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)

    def call(*args: object, **kwargs: object) -> object:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return patch(**bound.arguments)

    return call


class _Watcher(TorchFunctionMode):
    def __init__(self, translated: Collection[object]) -> None:
        self.translated = {origin.name_of(operator) for operator in translated}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():  # As for the function that ``scan`` is given.
            return func(*args, **(kwargs or {}))
        kwargs, name = kwargs or {}, origin.name_of(func)
        proxy_mode: Any = get_proxy_mode()
        nodes = proxy_mode.tracer.graph.nodes if proxy_mode else ()
        before = len(nodes)
        patch = CAPTURE_PATCHES.get(name) or CAPTURE_PATCHES.get(func)
        is_patched = name not in self.translated and kwargs.get("out") is None

        def run() -> Any:
            named = {key: value for key, value in kwargs.items() if key != "out"}
            result = patch(*args, **named) if patch and is_patched else NotImplemented
            return func(*args, **kwargs) if result is NotImplemented else result

        result = traced_call(name, func, args, kwargs, run)
        if len(nodes) > before:
            keep_tracked(proxy_mode.tracer, result, next(iter(reversed(nodes))))
            called = origin.Origin(name, origin.present_source())
            for node in itertools.islice(reversed(nodes), len(nodes) - before):
                origin.tag(node, called)
        return result
