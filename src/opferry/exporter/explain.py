"""Turn a failure of capture or translation into a finding."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
)
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from opferry.exporter import advice, origin
from opferry.exporter.custom_op import DEFINED
from opferry.exporter.report import Finding, one_line, root_cause
from opferry.exporter.translate import Gap

_NO_DATA = ("no fake impl", "Cannot access data pointer", "its data is not allocated")
_VALUE_NEEDED = (
    GuardOnDataDependentSymNode,
    DataDependentOutputException,
    DynamicOutputShapeException,
)


def explain_capture(error: Exception) -> Finding:
    operator: str = getattr(error, "opferry_operator", "")
    is_extension = "::" in operator and not operator.startswith("aten::")
    if operator.endswith((".numpy", ".__array__")):
        message = "The model hands a tensor to NumPy or SciPy, but capture runs it without data."
        fix = advice.OPAQUE_CALL
    elif (
        isinstance(error, UnsupportedOperatorException)
        or any(text in str(error) for text in _NO_DATA)
        or (is_extension and isinstance(error, _VALUE_NEEDED))
    ):
        message = (
            "This extension has no fake kernel, so capture cannot tell the shape of its result."
        )
        fix = advice.NO_FAKE_KERNEL
    elif isinstance(error, _VALUE_NEEDED):
        use = "a Python if or while" if operator.endswith("__bool__") else "Python code"
        message = (
            f"Data-dependent control flow: {use} needs a tensor's value, and capture has none."
        )
        fix = advice.VALUE_IN_PYTHON
    else:
        message, fix = f"{type(error).__name__}: {one_line(error)}", advice.NOT_CAPTURED
    source = origin.source_of_error(error) or origin.source_of_error(root_cause(error))
    if not source and fix is advice.NOT_CAPTURED:
        # After forward has run, only the conditions on sizes are still being traced.
        is_algebra = isinstance(error, torch.fx.proxy.TraceError)
        fix = advice.SIZE_ALGEBRA if is_algebra else advice.BAD_CALL
    return Finding("capture", operator, source, message, fix, error)


def explain_gap(gap: Gap, lowering_error: Exception | None) -> Finding:
    target, called = gap.node.target, origin.origin_of(gap.node)
    error = gap.error or lowering_error
    name = f"torch.ops.{target}" if isinstance(target, OpOverload) else str(target)
    if error is None:
        message = f"No ONNX translation for {target}{' on complex values' * gap.is_complex}."
    else:
        message = f"Translating {target} failed: {one_line(root_cause(error))}"
    if gap.refusal is not None:
        message += f" It cannot fall back: {one_line(gap.refusal)}"
    fix = advice.no_translation(name, can_fall_back=gap.refusal is None)
    if target in DEFINED and gap.refusal is None:
        fix = advice.CUSTOM_OP_WITHOUT_ONNX
    return Finding("translate", *called, message, fix, error or gap.refusal)


def _subclasses(parent: Any) -> Iterator[Any]:
    for child in parent.__subclasses__():
        yield child
        yield from _subclasses(child)


@contextlib.contextmanager
def watch_symbolic_methods() -> Iterator[list[Finding]]:
    """Note each call of a ``torch.autograd.Function`` that has a ``symbolic`` method."""
    found: list[Finding] = []

    def watched(function: Any) -> Any:
        forward = function.forward

        def noting(*args: Any, **kwargs: Any) -> Any:
            message = (
                "This torch.autograd.Function has a symbolic method, which is ignored: its "
                "forward is exported instead."
            )
            source = origin.source_of_frame(sys._getframe())
            finding = Finding(
                "capture", function.__name__, source, message, advice.IGNORED_SYMBOLIC
            )
            if finding not in found:
                found.append(finding)
            return forward(*args, **kwargs)

        noting.__wrapped__ = forward  # type: ignore[attr-defined]
        return staticmethod(noting)

    with contextlib.ExitStack() as patches:
        functions = {f for f in _subclasses(torch.autograd.Function) if hasattr(f, "symbolic")}
        for function, forward in [(f, watched(f)) for f in functions]:
            patches.enter_context(mock.patch.object(function, "forward", forward))
        yield found
