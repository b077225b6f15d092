"""Go on past whatever stops capture, with stand-ins for its results, to find the next blocker."""

import sys
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opferry.compat import shapes
from opferry.compat.operators import pytree
from opferry.compat.tracing import VALUE_NEEDED, untraced
from opferry.exporter.capture.control_flow.syntax import sources
from opferry.exporter.capture.control_flow.tracing.recording import Recording
from opferry.exporter.capture.control_flow.values import Value
from opferry.exporter.registry import Function


def goes_past(recording: Recording, error: BaseException) -> bool:
    """In a survey, note the blocker with the stack that it has not yet unwound."""
    blockers = recording.plan.blockers
    if blockers is None or sources.may_be_caught():
        return False
    error.__dict__.setdefault("opferry_stack", traceback.extract_stack(sys._getframe()))
    blockers.append(error)
    return True


def stand_in(function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
    """Results of the right types and shapes, from a call on made-up data."""

    def real(value: Value) -> Any:
        if not isinstance(value, Tensor):
            return shapes.example_value(value)
        make = torch.rand if value.is_floating_point() else torch.zeros
        return make([real(size) for size in value.shape], dtype=value.dtype)

    with untraced():
        args, kwargs = pytree.tree_map(real, (args, kwargs))
        results = function(*args, **kwargs)
    # It must not pass for a constant, or a branch on it would hide its other side.
    return pytree.tree_map_only(Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype), results)


def note_failure(recording: Recording, error: Exception, *call: Any) -> None:
    """If the model swallows the error, its handler is the model only where real data fail too."""

    def audit() -> None:
        try:
            stand_in(*call)
        except Exception as real:
            if isinstance(error, type(real)) and not isinstance(error, VALUE_NEEDED):
                return
        raise error

    error.__dict__.setdefault("opferry_stack", traceback.extract_stack(sys._getframe(1)))
    recording.audits.append(audit)
