"""Turn a failure of capture into a finding."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from opferry.compat import messages
from opferry.compat.patching import patched
from opferry.compat.tracing import VALUE_NEEDED, UnsupportedOperatorException
from opferry.exporter.diagnostics import advice, origin
from opferry.exporter.diagnostics.report import Finding, one_line, root_cause


def explain_capture(error: Exception) -> Finding:
    operator: str = getattr(error, "opferry_operator", "")
    is_extension = "::" in operator and not operator.startswith("aten::")
    if operator.endswith((".numpy", ".__array__")):
        message = "The model hands a tensor to NumPy or SciPy, but capture runs it without data."
        fix = advice.OPAQUE_CALL
    elif (
        isinstance(error, UnsupportedOperatorException)
        or messages.says(error, messages.NO_DATA)
        or (is_extension and isinstance(error, VALUE_NEEDED))
    ):
        message = (
            "This extension has no fake kernel, so capture cannot tell the shape of its result."
        )
        fix = advice.NO_FAKE_KERNEL
    elif isinstance(error, VALUE_NEEDED):
        use = "a Python if or while" if operator.endswith("__bool__") else "Python code"
        message = (
            f"Data-dependent control flow: {use} needs a tensor's value, and capture has none."
        )
        fix = advice.VALUE_IN_PYTHON
    elif origin.is_from_a_rule(error):
        message = f"opferry's own capture patch raised {type(error).__name__}: {one_line(error)}"
        fix = advice.OUR_BUG
    else:
        message, fix = f"{type(error).__name__}: {one_line(error)}", advice.NOT_CAPTURED
    source = origin.source_of_error(error) or origin.source_of_error(root_cause(error))
    if not source and fix is advice.NOT_CAPTURED:
        # After forward has run, only the conditions on sizes are still being traced.
        is_algebra = isinstance(error, torch.fx.proxy.TraceError)
        fix = advice.SIZE_ALGEBRA if is_algebra else advice.BAD_CALL
    return Finding("capture", operator, source, message, fix, error)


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
            patches.enter_context(patched(function, "forward", forward))
        yield found
