"""Trace ``view`` and ``reshape`` where the algebra of sizes is too weak or too slow for them."""

import math
from collections.abc import Callable, Sequence

import sympy
import torch

from opferry.compat import messages, shapes
from opferry.exporter.capture.control_flow.syntax import sources
from opferry.exporter.capture.control_flow.tracing.recording import Recording
from opferry.exporter.capture.control_flow.values import Value
from opferry.exporter.program.assumptions import USUAL_PATH
from opferry.exporter.program.solving import usual_value


def call(recording: Recording, function: Callable[..., Value], x: Value, *shape: Value) -> Value:
    """``function(x, *shape)``. Tracing may not see that the strides allow a view; a copy's do."""
    shape = _with_plain_size(recording, x, shape)
    try:
        return function(x, *shape)
    except (ValueError, RuntimeError) as error:
        if not messages.says(error, messages.NO_VIEW) or not shapes.symbols_in([x]):
            raise
    copy = function(x.clone(memory_format=torch.contiguous_format), *shape)
    recording.note_copy(copy, [x], sources.here())
    return copy


def _with_plain_size(recording: Recording, x: Value, shape: tuple[Value, ...]) -> tuple[Value, ...]:
    """A long formula for ``-1`` is often a constant. The file enforces that guess."""
    sizes = list(shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape)
    given = [n for n in sizes if isinstance(n, torch.SymInt) or (type(n) is int and n > 0)]
    is_open = [n for n in sizes if type(n) is int and n < 0] == [-1]
    if not is_open or len(given) != len(sizes) - 1:
        return shape
    total, part = (sympy.Mul(*map(shapes.expression, each)) for each in (x.shape, given))
    if not shapes.is_long(total / part) or not (size := usual_value(total / part)):
        return shape
    recording.require(x.numel() == math.prod(given) * size, f"{sources.here()} {USUAL_PATH}")
    return ([size if type(n) is int and n < 0 else n for n in sizes],)
