"""Turn a failure of capture into a finding."""

import re

from opferry.comparing.report import Finding, one_line, root_cause, summary
from opferry.compat import messages
from opferry.compat.tracing import VALUE_NEEDED, UnsupportedOperatorException
from opferry.exporter.capture.control_flow.plan import Refusal
from opferry.exporter.diagnostics import advice, origin
from opferry.exporter.registry import Unsupported

#: Tracing's name for a size, which means nothing to the reader.
_SYMBOL = re.compile(r"\b[su]\d+\b")


def explain_capture(error: BaseException) -> Finding:
    if isinstance(error.__cause__, Refusal):
        error = error.__cause__
    operator: str = getattr(error, "opferry_operator", "")
    message, fix = _cause(error, operator)
    frames = origin.frames_of_error(error)
    if isinstance(error, Refusal) and error.site and error.site.path:
        frames.insert(0, error.site)
    source = origin.source_among(frames) or origin.source_of_error(root_cause(error))
    if not source and fix is advice.NOT_CAPTURED:
        fix = advice.BAD_CALL
    if (library := origin.library_line(frames)) and not library.endswith(source):
        message += f" It happens in {library}."
        fix = advice.IN_A_PACKAGE if fix in advice.EDITS else fix
    return Finding("capture", operator, source, message, fix, error)


def _cause(error: BaseException, operator: str) -> tuple[str, str]:
    is_extension = "::" in operator and not operator.startswith("aten::")
    needs_value = isinstance(error, VALUE_NEEDED)
    if isinstance(error, Refusal):
        return str(error), error.advice
    if isinstance(error, Unsupported) and len(error.args) == 2:
        return error.args[0], error.args[1]
    if operator.endswith((".numpy", ".__array__")):
        message = "The model hands a tensor to NumPy or SciPy, but capture runs it without data."
        return message, advice.OPAQUE_CALL
    needs_data = messages.says(error, messages.NO_DATA) or (is_extension and needs_value)
    if needs_data or isinstance(error, UnsupportedOperatorException):
        consequence = "so capture cannot tell the shape of its result"
        return f"This extension has no fake kernel, {consequence}.", advice.NO_FAKE_KERNEL
    if needs_value:
        message = "This call needs a tensor's value as a plain Python number, and capture has none."
        return message, advice.VALUE_IN_PYTHON
    if origin.is_from_a_rule(error):
        return f"opferry's own capture patch raised {summary(error)}", advice.OUR_BUG
    if origin.is_from_the_algebra(error) or _SYMBOL.search(one_line(error)):
        message = (
            "This line runs in PyTorch, but tracing cannot work out the sizes of its result from "
            "sizes that are only known when the model runs."
        )
        return message, advice.NOT_CAPTURED
    return summary(error), advice.NOT_CAPTURED
