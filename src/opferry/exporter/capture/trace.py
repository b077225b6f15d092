"""Capture a module with ``torch.export``, noting the reader's line for every node."""

import contextlib
import functools
import io
import logging
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch.export.dynamic_shapes import refine_dynamic_shapes_from_suggested_fixes

from opferry.compat import messages
from opferry.compat.tracing import UserError, as_onnx_export, symbolic_sizes, without_names
from opferry.exporter.capture.control_flow.tracing.capturing import with_flow
from opferry.exporter.capture.control_flow.tracing.plan import Plan, Refusal
from opferry.exporter.capture.failures import explain_capture
from opferry.exporter.capture.gradients import with_gradients
from opferry.exporter.capture.patches import patches_applied
from opferry.exporter.capture.sizes import relaxed
from opferry.exporter.capture.stateful.writes import writes_watched
from opferry.exporter.diagnostics import advice, origin
from opferry.exporter.registry import Unsupported, load_rules
from opferry.exporter.request.options import Inputs
from opferry.exporter.state.snapshot import preserved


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
    with preserved(model), writes_watched(model, strict), _quiet_on_failure():
        return origin.call_model(
            torch.export.export,
            model,
            *inputs,
            dynamic_shapes=dynamic_shapes,
            strict=strict,
            prefer_deferred_runtime_asserts_over_guards=True,
        )


def _are_sizes_narrowed(error: BaseException) -> bool:
    return isinstance(error, UserError) and messages.says(error, messages.SIZES_REFINED)


def _as_traced(attempt: Callable[[Any], Any], dynamic_shapes: Any) -> Any:
    """Take the sizes as traced. The pipeline reports a frozen one, and checks a narrowed one."""
    try:
        return attempt(relaxed(dynamic_shapes))
    except UserError as error:
        if not _are_sizes_narrowed(error):
            raise
        return attempt(
            relaxed(refine_dynamic_shapes_from_suggested_fixes(error.msg, dynamic_shapes))
        )


@as_onnx_export
@with_gradients
def capture(
    model: torch.nn.Module,
    inputs: Inputs,
    dynamic_shapes: Any = None,
    translated: Collection[Any] = (),
    plan: Plan | None = None,
) -> torch.export.ExportedProgram:
    """Capture ``model``. Operators in ``translated`` are the reader's, and are not patched."""
    load_rules()
    dynamic_shapes, _ = without_names(dynamic_shapes)
    plan = plan or Plan()

    def attempt(shapes: Any) -> torch.export.ExportedProgram:
        def export() -> Any:
            with patches_applied(model, translated):
                return _export(model, inputs, shapes, strict=False)

        return with_flow(model, plan, export, _are_sizes_narrowed)

    with symbolic_sizes(dynamic_shapes):
        try:
            return _as_traced(attempt, dynamic_shapes)
        except Refusal as refusal:
            raise Unsupported(str(refusal), refusal.advice) from refusal
        except Exception as error:
            # Strict mode reads bytecode, and so gets through some NumPy. Its errors say less.
            if plan.blockers is not None:
                raise
            program = None
            with contextlib.suppress(Exception):
                strictly = functools.partial(_export, model, inputs, strict=True)
                program = _as_traced(strictly, dynamic_shapes)
            if program is None:
                raise
            if (finding := explain_capture(error)).advice is advice.OUR_BUG:
                warnings.warn(str(finding), stacklevel=2)  # Strict mode went without the patches.
            return program


def blockers(
    model: torch.nn.Module,
    inputs: Inputs,
    dynamic_shapes: Any,
    translated: Collection[Any],
    failed: Plan,
) -> list[BaseException]:
    """All that stops capture, from one that goes on with made-up results."""
    plan = failed.for_survey()
    found: list[BaseException] = []
    plan.blockers = found
    try:
        with warnings.catch_warnings(action="ignore"):
            capture(model, inputs, dynamic_shapes, translated, plan)
    except Exception as error:
        # Any other failure may come from what was made up.
        found += [error] * isinstance(error.__cause__, Refusal)
    return found
