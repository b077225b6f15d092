"""Maximum pooling with indices: adaptive over any length, and what ``MaxPool`` gets wrong."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from opferry.exporter.ops.nn.windows import column
from opferry.exporter.registry import translation
from opferry.graph.builder import FLOAT, INT32, Traced, op

aten = torch.ops.aten


def _pool(x: Traced, tables: Sequence[Traced | None]) -> tuple[Traced, Traced]:
    """The maxima and their flat positions. Each last axis has its windows' positions, or None
    for one window that is the whole axis.

    Going from the last axis to the first finds PyTorch's winner: the first maximum in row-major
    order, or the last NaN. The optimiser drops the work on positions that nobody reads.
    """
    assert x.dtype is not None
    is_float = x.dtype.is_floating_point()
    values = x.to(FLOAT) if is_float and x.dtype.itemsize < 4 else x
    plane = op.Shape(x, start=-len(tables))
    places = op.Range(0, op.ReduceProd(plane, keepdims=0), 1)
    places = op.Expand(op.Reshape(places, plane), op.Shape(x))
    for axis in range(-1, -len(tables) - 1, -1):
        cells, places = (
            op.Unsqueeze(each, [axis - 1])
            if tables[axis] is None
            else op.Gather(each, tables[axis], axis=axis)
            for each in (values, places)
        )
        values, winner = op.ReduceMax(cells, [axis]), op.ArgMax(cells, axis=axis)
        if is_float:
            has_nan = op.IsNaN(op.ReduceL1(cells, [axis]))
            flags = op.IsNaN(cells).to(INT32)
            winner = op.Where(has_nan, op.ArgMax(flags, axis=axis, select_last_index=1), winner)
            values = op.Where(has_nan, math.nan, values)
        values = op.Squeeze(values, [axis])
        places = op.Squeeze(op.GatherElements(places, winner, axis=axis), [axis])
    return values.to(x.dtype), places


def _adaptive_windows(length: Traced, size: int) -> Traced:
    start, last = column(size) * length / size, (column(size) * length + length - 1) / size
    width = op.ReduceMax(last - start, keepdims=0) + 1
    return op.Min(start + op.Range(0, width, 1), last)  # A repeat changes no maximum.


@translation(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_pool(x: Traced, output_size: Sequence[int]) -> tuple[Traced, Traced]:
    sizes = list(enumerate(output_size, -len(output_size)))
    values, places = _pool(
        x, [_adaptive_windows(x.size(axis), size) if size > 1 else None for axis, size in sizes]
    )
    for axis, size in sizes:
        if size == 0:
            values, places = values.slice(axis, 0, 0), places.slice(axis, 0, 0)
    return values, places


def _max_pool(
    count: int,
    with_indices: bool,
    x: Traced,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> Any:
    given = (kernel, stride or kernel, padding, dilation)
    settings = list(zip(*(list(each) * (count // len(each)) for each in given), strict=True))
    # Where rounding up can start a window in the padding, ONNX and PyTorch disagree on the size.
    overhangs = ceil_mode and any(p + s > (k - 1) * d + 1 for k, s, p, d in settings)
    spelled_out = all(len(each) == count for each in (kernel, stride or kernel, dilation))
    has_kernel = x.dtype is not None and (x.dtype.is_floating_point() or x.dtype.itemsize == 1)
    if has_kernel and spelled_out and not overhangs:
        return NotImplemented
    tables = []
    for axis, (width, step, pad, gap) in enumerate(settings, -count):
        length, span = x.size(axis), (width - 1) * gap + 1
        final = (length + (2 * pad - span + (step - 1 if ceil_mode else 0))) / step
        start = column(op.Min(final, (length + (pad - 1)) / step) + 1) * step - pad
        first = op.Where(start < 0, op.Mod(start, gap), start)
        last = start + (length - 1 - start) / gap * gap
        tables.append(op.Min(op.Max(start + list(range(0, span, gap)), first), last))
    values, places = _pool(x, tables)
    return (values, places) if with_indices else values


for _count in (1, 2, 3):
    for _suffix in ("", "_with_indices"):
        _operator = getattr(aten, f"max_pool{_count}d{_suffix}").default
        translation(_operator)(functools.partial(_max_pool, _count, bool(_suffix)))
