"""``x[index]`` and ``x[index] = value``, where PyTorch would ask for the value of the index."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opferry.exporter.capture.control_flow.operators.scalars import number
from opferry.exporter.capture.control_flow.tracing.recording import CURRENT
from opferry.exporter.capture.control_flow.values import Value, is_traced

_BASIC = (int, slice, type(None), type(...))


def _axes_taken(entry: Value) -> int:
    if isinstance(entry, Tensor) and entry.dtype in (torch.bool, torch.uint8):
        return entry.dim()
    return int(entry is not None and entry is not ... and not isinstance(entry, bool))


def _with_numbers(entry: Value) -> Any:
    if isinstance(entry, slice):
        return slice(*map(number, (entry.start, entry.stop, entry.step)))
    return entry


def _simplified(target: Tensor, entries: tuple[Value, ...]) -> tuple[Tensor, tuple[Any, ...]]:
    """An integer selects before any tensor in the index is applied, as it does in PyTorch."""
    skipped = target.dim() - sum(map(_axes_taken, entries))
    axis, rest = 0, []
    for entry in entries:
        if isinstance(entry, torch.SymInt):
            target = target.select(axis, entry)
        else:
            rest.append(_with_numbers(entry))
            axis += skipped if entry is ... else _axes_taken(entry)
    return target, tuple(rest)


def _needs_a_value(entry: Value) -> bool:
    bounds = (entry.start, entry.stop, entry.step) if isinstance(entry, slice) else ()
    return isinstance(entry, torch.SymInt) or any(map(is_traced, bounds))


def call_with_index(
    function: Callable[..., Any], target: Tensor, index: Value, *value: Value
) -> Any:
    """``function`` reads or assigns. The result is ``NotImplemented`` for an ordinary index."""
    entries = index if isinstance(index, tuple) else (index,)
    if not any(map(_needs_a_value, entries)):
        return NotImplemented
    target, rest = _simplified(target, entries)
    if not value or not all(isinstance(entry, _BASIC) for entry in rest):
        return function(target, rest, *value)
    view = target[rest]
    # Autograd takes the slices again after a write, and each makes up sizes that nothing uses.
    with CURRENT.get().env.ignore_fresh_unbacked_symbols():
        return function(view, ..., *value)
