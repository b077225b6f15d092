"""Average pooling with a divisor of its own, and adaptive average pooling over any length."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from opferry.exporter.ops.nn.windows import along, column, dims, scalar, windows
from opferry.exporter.registry import decomposition, translation
from opferry.graph.builder import DOUBLE, FLOAT, INT64, Traced, constant, op, widened

aten = torch.ops.aten


def _each_axis(values: Sequence[int], count: int) -> list[int]:
    return list(values) * (count // len(values))


def _average_pool(
    count: int,
    x: Traced,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None = None,
) -> Any:
    settings = [_each_axis(each, count) for each in (kernel, stride or kernel, padding)]
    # Where rounding up can start a window in the padding, ONNX and PyTorch disagree on the size.
    overhangs = ceil_mode and any(p + s > k for k, s, p in zip(*settings, strict=True))
    spelled_out = len(kernel) == count and len(stride) in (0, count)
    if x.dtype not in (DOUBLE, INT64) and spelled_out and not (divisor_override or overhangs):
        return NotImplemented
    total = x if x.dtype in (DOUBLE, INT64) else x.to(FLOAT)
    divisor = constant(divisor_override or 1)
    for axis, width, step, pad in zip(range(-count, 0), *settings, strict=True):
        length = x.size(axis)
        last = (length + (2 * pad - width + (step - 1 if ceil_mode else 0))) / step
        start = column(op.Min(last, (length + (pad - 1)) / step) + 1) * step - pad
        stop = op.Min(start + width, length)
        total = op.ReduceSum(windows(total, axis, start, stop, width)[0], [axis], keepdims=0)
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
        cells, _ = windows(result, axis, start, stop, op.ReduceMax(stop - start, keepdims=0))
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
