"""Turn a failure of capture into a finding."""

import torch

from opferry.compat import messages
from opferry.compat.tracing import VALUE_NEEDED, UnsupportedOperatorException
from opferry.exporter.diagnostics import advice, origin
from opferry.exporter.diagnostics.report import Finding, one_line, root_cause
from opferry.exporter.registry import Unsupported


def explain_capture(error: Exception) -> Finding:
    operator: str = getattr(error, "opferry_operator", "")
    is_extension = "::" in operator and not operator.startswith("aten::")
    if isinstance(error, Unsupported) and len(error.args) == 2:
        message, fix = error.args
    elif operator.endswith((".numpy", ".__array__")):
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
