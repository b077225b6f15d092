"""Capture a module with ``torch.export``, noting the reader's line for every node."""

import contextlib
import io
import itertools
import logging
import sys
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.export.dynamic_shapes import refine_dynamic_shapes_from_suggested_fixes
from torch.fx.experimental import _config as fx_config
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.onnx._internal.exporter import _capture_strategies, _dynamic_shapes, _flags
from torch.overrides import TorchFunctionMode

from opferry.exporter import origin
from opferry.exporter.lowerings._registry import AROUND_CAPTURE, STAND_INS, load_families
from opferry.exporter.request import Inputs
from opferry.exporter.state import preserved
from opferry.exporter.wrappers import wrappers_replaced


class _Watcher(TorchFunctionMode):
    """Redirects calls to their stand-ins, and tags the nodes that each call adds."""

    def __init__(self, translated: Collection[Any]) -> None:
        self.translated = {origin.name_of(operator) for operator in translated}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, origin.name_of(func)
        proxy_mode: Any = get_proxy_mode()
        nodes = proxy_mode.tracer.graph.nodes if proxy_mode else ()
        before = len(nodes)
        stand_in = STAND_INS.get(name) or STAND_INS.get(func)
        result = NotImplemented
        try:
            if stand_in and name not in self.translated:
                result = stand_in(*args, **kwargs)
            if result is NotImplemented:
                result = func(*args, **kwargs)
        except Exception as error:
            error.__dict__.setdefault("opferry_operator", name)
            raise
        if len(nodes) > before:
            called = origin.Origin(name, origin.source_of_frame(sys._getframe()))
            for node in itertools.islice(reversed(nodes), len(nodes) - before):
                origin.tag(node, called)
        return result


@contextlib.contextmanager
def symbolic_sizes(dynamic_shapes: Any) -> Iterator[None]:
    """Trace as ``torch.onnx.export`` does: sizes 0 and 1 stay dynamic, and RNNs become loops."""
    config: Any = fx_config
    with (
        config.patch(backed_size_oblivious=True),
        _capture_strategies._patch_dynamic_shape_rnn_decompositions(dynamic_shapes),
        warnings.catch_warnings(),
    ):
        # PyTorch trips over its own deprecations when it copies a program or traces a loop.
        warnings.filterwarnings("ignore", ".*(LeafSpec|_check_is_size)", FutureWarning)
        yield


@contextlib.contextmanager
def _quiet_on_failure() -> Iterator[None]:
    """PyTorch prints and logs pages about a failed capture; the finding says it in five lines."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            yield
    finally:
        logging.disable(level)
    sys.stderr.write(printed.getvalue())


def _export(model: torch.nn.Module, inputs: Inputs, dynamic_shapes: Any, strict: bool) -> Any:
    def attempt(shapes: Any) -> torch.export.ExportedProgram:
        with preserved(model), _quiet_on_failure():
            return origin.call_model(
                torch.export.export,
                model,
                *inputs,
                dynamic_shapes=shapes,
                strict=strict,
                prefer_deferred_runtime_asserts_over_guards=True,
            )

    try:
        return attempt(dynamic_shapes)
    except torch._dynamo.exc.UserError as error:
        # Take the sizes as traced. The pipeline reports a frozen one, and checks a narrowed one.
        if "Suggested fixes" not in error.msg:
            raise
        return attempt(refine_dynamic_shapes_from_suggested_fixes(error.msg, dynamic_shapes))


@_flags.set_onnx_exporting_flag
def capture(
    model: torch.nn.Module,
    inputs: Inputs,
    dynamic_shapes: Any = None,
    translated: Collection[Any] = (),
) -> torch.export.ExportedProgram:
    """Capture ``model``. Operators in ``translated`` are the reader's, and get no stand-in."""
    load_families()
    dynamic_shapes, _ = _dynamic_shapes.convert_str_to_export_dim(dynamic_shapes)
    with symbolic_sizes(dynamic_shapes):
        try:
            with contextlib.ExitStack() as stack:
                for context in AROUND_CAPTURE:
                    stack.enter_context(context(model))
                stack.enter_context(_Watcher(translated))
                stack.enter_context(wrappers_replaced())
                return _export(model, inputs, dynamic_shapes, strict=False)
        except Exception:
            # Strict mode reads bytecode, and so gets through some NumPy. Its errors say less.
            with contextlib.suppress(Exception):
                return _export(model, inputs, dynamic_shapes, strict=True)
            raise
