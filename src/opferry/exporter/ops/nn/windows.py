"""Windows along one axis, of which pooling and resizing are made, an axis at a time.

A window is a row of positions. Gathering them puts the window's own axis after the pooled one.
"""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from opferry.graph.builder import INT64, Traced, constant, op


def scalar(size: int | Traced) -> Traced:
    """A fixed or run-time size as an int64 scalar."""
    return op.Reshape(size, []) if isinstance(size, ir.Value) else constant(size, INT64)


def each_axis(setting: int | Sequence[int], count: int) -> list[Any]:
    """A setting that is given once stands for all ``count`` axes."""
    given = list(setting) if isinstance(setting, Sequence) else [setting]
    return given * (count // len(given))


def column(count: int | Traced) -> Traced:
    """The numbers of ``count`` windows, one to a row."""
    return op.Unsqueeze(op.Range(0, scalar(count), 1), [1])


def along(table: Traced, axis: int) -> Traced:
    """A table with axes appended, so that its last lies on ``axis``, counted from the end."""
    return table if axis == -1 else op.Unsqueeze(table, list(range(axis + 1, 0)))


def windows(x: Traced, axis: int, start: Traced, stop: Traced, width: int | Traced) -> Traced:
    """The windows ``[start, stop)`` of ``x``, filled with zeros to one width."""
    positions = start + op.Range(0, scalar(width), 1)
    inside = (positions >= 0) & (positions < stop)
    gathered = op.Gather(x, op.Where(inside, positions, 0), axis=axis)
    return op.Where(along(inside, axis), gathered, 0)
