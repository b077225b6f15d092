"""Capture a module with ``torch.export``, noting the reader's line for every node."""

import contextlib
import io
import logging
import sys
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.export.dynamic_shapes import refine_dynamic_shapes_from_suggested_fixes

from opferry.compat import messages
from opferry.compat.tracing import UserError, as_onnx_export, symbolic_sizes, without_names
from opferry.exporter.capture.failures import explain_capture
from opferry.exporter.capture.gradients import with_gradients
from opferry.exporter.capture.patches import patches_applied
from opferry.exporter.capture.sizes import relaxed
from opferry.exporter.capture.writes import writes_watched
from opferry.exporter.diagnostics import advice, origin
from opferry.exporter.registry import load_rules
from opferry.exporter.request import Inputs
from opferry.exporter.state import preserved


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
        with preserved(model), writes_watched(model), _quiet_on_failure():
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
    except UserError as error:
        # Take the sizes as traced. The pipeline reports a frozen one, and checks a narrowed one.
        if not messages.says(error, messages.SIZES_REFINED):
            raise
        return attempt(refine_dynamic_shapes_from_suggested_fixes(error.msg, dynamic_shapes))
    except ValueError as error:
        if not messages.says(error, messages.SIZE_FROZEN):
            raise
        return attempt(relaxed(dynamic_shapes))


@as_onnx_export
@with_gradients
def capture(
    model: torch.nn.Module,
    inputs: Inputs,
    dynamic_shapes: Any = None,
    translated: Collection[Any] = (),
) -> torch.export.ExportedProgram:
    """Capture ``model``. Operators in ``translated`` are the reader's, and are not patched."""
    load_rules()
    dynamic_shapes, _ = without_names(dynamic_shapes)
    with symbolic_sizes(dynamic_shapes):
        try:
            with patches_applied(model, translated):
                return _export(model, inputs, dynamic_shapes, strict=False)
        except Exception as error:
            # Strict mode reads bytecode, and so gets through some NumPy. Its errors say less.
            program = None
            with contextlib.suppress(Exception):
                program = _export(model, inputs, dynamic_shapes, strict=True)
            if program is None:
                raise
            if (finding := explain_capture(error)).advice is advice.OUR_BUG:
                warnings.warn(str(finding), stacklevel=2)  # Strict mode went without the patches.
            return program
