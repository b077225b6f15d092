"""Pooling: adaptive over any length, with a divisor or indices, and what ONNX's nodes get wrong."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from opferry.exporter.ops.nn.windows import along, column, each_axis, scalar, windows
from opferry.exporter.registry import aten, decomposition, translation
from opferry.graph.builder import DOUBLE, FLOAT, INT32, INT64, Traced, constant, dims, op, widened


def _starts(length: Traced, span: int, step: int, pad: int, ceil_mode: bool) -> Traced:
    """Where each window starts, as a column. None does in the padding at the end."""
    last = (length + (2 * pad - span + (step - 1 if ceil_mode else 0))) / step
    return column(op.Min(last, (length + (pad - 1)) / step) + 1) * step - pad


def _average_pool(count: int, x: Traced, *arguments: Any) -> Any:
    kernel, stride, padding, ceil_mode, count_include_pad = arguments[:5]
    divisor_override = arguments[5] if arguments[5:] else None
    settings = [each_axis(each, count) for each in (kernel, stride or kernel, padding)]
    # Where rounding up can start a window in the padding, ONNX and PyTorch disagree on the size.
    overhangs = ceil_mode and any(p + s > k for k, s, p in zip(*settings, strict=True))
    spelled_out = len(kernel) == count and len(stride) in (0, count)
    if x.dtype not in (DOUBLE, INT64) and spelled_out and not (divisor_override or overhangs):
        return NotImplemented
    total = x if x.dtype in (DOUBLE, INT64) else x.to(FLOAT)
    divisor = constant(divisor_override or 1)
    for axis, width, step, pad in zip(range(-count, 0), *settings, strict=True):
        length = x.size(axis)
        start = _starts(length, width, step, pad, ceil_mode)
        stop = op.Min(start + width, length)
        total = op.ReduceSum(windows(total, axis, start, stop, width), [axis], keepdims=0)
        if not divisor_override:
            padded = op.Min(start + width, length + pad) - start
            sizes = padded if count_include_pad else stop - op.Max(start, 0)
            divisor = divisor * along(op.Squeeze(sizes, [1]), axis)
    return (total / divisor.to(total.dtype)).to(x.dtype)


for _count, _operator in enumerate((aten.avg_pool1d, aten.avg_pool2d, aten.avg_pool3d), 1):
    translation(_operator.default)(functools.partial(_average_pool, _count))


@translation(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_average_pool(x: Traced, output_size: Sequence[Any]) -> Traced:
    """Pooling to one cell does not come here: PyTorch makes it a mean."""
    lengths, result = dims(x), widened(x)
    for axis, size in enumerate(output_size, -len(output_size)):
        if isinstance(size, int) and size in (lengths[axis], 0):
            result = result if size else result.slice(axis, 0, 0)
            continue
        length, size = x.size(axis), scalar(size)
        start, stop = column(size) * length / size, (column(size) * length + length - 1) / size + 1
        cells = windows(result, axis, start, stop, op.ReduceMax(stop - start, keepdims=0))
        counts = along(op.Squeeze(stop - start, [1]), axis).to(result.dtype)
        result = op.ReduceSum(cells, [axis], keepdims=0) / counts
    return result.to(x.dtype)


@decomposition(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def even_adaptive_average_pool(x: torch.Tensor, output_size: Sequence[Any]) -> Any:
    """Fixed sizes that divide evenly make an ordinary pooling, which has a fast kernel."""
    pairs = list(zip(x.shape[-len(output_size) :], output_size, strict=True))
    if all(type(n) is int and type(size) is int and size and not n % size for n, size in pairs):
        pool = aten.avg_pool2d if len(pairs) == 2 else aten.avg_pool3d
        return pool(x, [n // size for n, size in pairs])
    return NotImplemented


def _maxima(x: Traced, tables: Sequence[Traced | None]) -> tuple[Traced, Traced]:
    """The maxima and their flat positions. Each last axis has its windows' positions, or None
    for one window that is the whole axis.

    Going from the last axis to the first finds PyTorch's winner: the first maximum in row-major
    order, or the last NaN. The optimiser drops the work on positions that nobody reads.
    """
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
    values, places = _maxima(
        x, [_adaptive_windows(x.size(axis), size) if size > 1 else None for axis, size in sizes]
    )
    for axis, size in sizes:
        if size == 0:
            values, places = values.slice(axis, 0, 0), places.slice(axis, 0, 0)
    return values, places


def _max_pool(count: int, with_indices: bool, x: Traced, *arguments: Any) -> Any:
    kernel, stride, padding, dilation, ceil_mode = arguments
    given = (kernel, stride or kernel, padding, dilation)
    settings = list(zip(*(each_axis(each, count) for each in given), strict=True))
    # Where rounding up can start a window in the padding, ONNX and PyTorch disagree on the size.
    overhangs = ceil_mode and any(p + s > (k - 1) * d + 1 for k, s, p, d in settings)
    spelled_out = all(len(each) == count for each in (kernel, stride or kernel, dilation))
    has_kernel = x.dtype.is_floating_point() or x.dtype.itemsize == 1
    if has_kernel and spelled_out and not overhangs:
        return NotImplemented
    tables = []
    for axis, (width, step, pad, gap) in enumerate(settings, -count):
        length, span = x.size(axis), (width - 1) * gap + 1
        start = _starts(length, span, step, pad, ceil_mode)
        first = op.Where(start < 0, op.Mod(start, gap), start)
        last = start + (length - 1 - start) / gap * gap
        tables.append(op.Min(op.Max(start + list(range(0, span, gap)), first), last))
    values, places = _maxima(x, tables)
    return (values, places) if with_indices else values


for _count in (1, 2, 3):
    for _suffix in ("", "_with_indices"):
        _operator = getattr(aten, f"max_pool{_count}d{_suffix}").default
        translation(_operator)(functools.partial(_max_pool, _count, bool(_suffix)))
