"""Indexing and reshaping, where tracing would ask for a value or find its algebra too weak."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from opferry.compat import messages, shapes
from opferry.exporter.capture.control_flow.operators.scalars import number
from opferry.exporter.capture.control_flow.syntax import sources
from opferry.exporter.capture.control_flow.tracing.recording import CURRENT, Recording
from opferry.exporter.capture.control_flow.values import Value, is_traced
from opferry.exporter.program.assumptions import USUAL_PATH
from opferry.exporter.program.solving import usual_value
from opferry.exporter.registry import Function

_BASIC = (int, slice, type(None), type(...))


def _axes_taken(entry: Value) -> int:
    if isinstance(entry, Tensor) and entry.dtype in (torch.bool, torch.uint8):
        return entry.dim()
    return int(entry is not None and entry is not ... and not isinstance(entry, bool))


def _simplified(target: Tensor, entries: tuple[Value, ...]) -> tuple[Tensor, tuple[Any, ...]]:
    """An integer selects before any tensor in the index is applied, as it does in PyTorch."""
    skipped = target.dim() - sum(map(_axes_taken, entries))
    axis, rest = 0, []
    for entry in entries:
        if isinstance(entry, torch.SymInt):
            target = target.select(axis, entry)
        else:
            rest.append(slice(*map(number, _bounds(entry))) if _bounds(entry) else entry)
            axis += skipped if entry is ... else _axes_taken(entry)
    return target, tuple(rest)


def _bounds(entry: Value) -> tuple[Value, ...]:
    return (entry.start, entry.stop, entry.step) if isinstance(entry, slice) else ()


def call_with_index(function: Function, target: Tensor, index: Value, *value: Value) -> Any:
    """``function`` reads or assigns. The result is ``NotImplemented`` for an ordinary index."""
    entries = index if isinstance(index, tuple) else (index,)
    if not any(isinstance(x, torch.SymInt) or any(map(is_traced, _bounds(x))) for x in entries):
        return NotImplemented
    target, rest = _simplified(target, entries)
    if not value or not all(isinstance(entry, _BASIC) for entry in rest):
        return function(target, rest, *value)
    view = target[rest]
    # Autograd takes the slices again after a write, and each makes up sizes that nothing uses.
    with CURRENT.get().env.ignore_fresh_unbacked_symbols():
        return function(view, ..., *value)


def call_reshaping(
    recording: Recording, function: Callable[..., Value], x: Value, *shape: Value
) -> Value:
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
