"""``x[index]`` and ``x[index] = value``, where PyTorch would ask for the value of a number in the index."""

from typing import Any

import torch
from torch import Tensor

from opferry.exporter.flow.scalars import number


def _axes_taken(entry: Any) -> int:
    if isinstance(entry, Tensor) and entry.dtype in (torch.bool, torch.uint8):
        return entry.dim()
    return int(entry is not None and entry is not ... and not isinstance(entry, bool))


def _with_numbers(entry: Any) -> Any:
    if isinstance(entry, slice):
        return slice(*map(number, (entry.start, entry.stop, entry.step)))
    return entry


def simplified(target: Tensor, index: Any) -> tuple[Tensor, tuple[Any, ...]]:
    """An integer selects before any tensor in the index is applied, as it does in PyTorch."""
    entries = index if isinstance(index, tuple) else (index,)
    skipped = target.dim() - sum(map(_axes_taken, entries))
    axis, rest = 0, []
    for entry in entries:
        if isinstance(entry, torch.SymInt):
            target = target.select(axis, entry)
        else:
            rest.append(_with_numbers(entry))
            axis += skipped if entry is ... else _axes_taken(entry)
    return target, tuple(rest)


def needs_a_value(index: Any) -> bool:
    if isinstance(index, slice):
        return any(map(torch.is_tensor, (index.start, index.stop, index.step)))
    entries = index if isinstance(index, tuple) else ()
    return any(isinstance(entry, torch.SymInt) or needs_a_value(entry) for entry in entries)
