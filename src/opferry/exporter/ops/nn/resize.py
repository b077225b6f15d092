"""``interpolate`` where ONNX's ``Resize`` places its samples otherwise, and 3-D grid sampling.

Each axis is resampled in turn, with PyTorch's own coordinates in PyTorch's own precision: a last
bit decides which neighbour is the nearest.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from opferry.exporter.ops.elementwise.formulas import any_of
from opferry.exporter.ops.nn.windows import along, column, scalar
from opferry.exporter.registry import aten, capture_patch, primitive, translation
from opferry.graph.builder import (
    DOUBLE,
    FLOAT,
    INT32,
    INT64,
    Traced,
    constant,
    dims,
    guarded,
    op,
    widened,
)

UINT8 = ir.DataType.UINT8


class _Axis(NamedTuple):
    number: int  # Counted from the end.
    length: Any  # Of the input, and
    size: Any  # of the result: each an int if it is fixed.
    factor: float | None
    #: The inverse of a factor that is computed when the model runs.
    step: Traced | None = None

    def scale(self, dtype: ir.DataType, align_corners: bool = False) -> Traced:
        """The distance between two results, in input samples."""
        length, size = scalar(self.length).to(dtype), scalar(self.size).to(dtype)
        if align_corners:
            return op.Where(size > 1, (length - 1) / op.Max(size - 1, 1), 0)
        if self.step is not None:
            return self.step.to(dtype)
        return constant(1 / self.factor, dtype) if self.factor else length / size

    def picks_of_resize(self) -> Traced:
        ratio = scalar(self.size).to(FLOAT) / scalar(self.length).to(FLOAT)
        return (op.Range(0, scalar(self.size), 1).to(FLOAT) / ratio).to(INT64)

    def is_times(self, multiple: int) -> Traced:
        return op.Equal(scalar(self.length) * multiple, scalar(self.size))


def _axes(x: Traced, sizes: Sequence[Any] | None, rest: Sequence[Any]) -> list[_Axis]:
    """``rest`` is the tail of either overload: one list of factors, or one factor an axis."""
    count = len(dims(x)) - 2
    factors: Any = rest[0] if isinstance(rest[0], list | tuple) else [*rest, None, None][:count]
    axes = []
    for number in range(-count, 0):
        length, factor = dims(x)[number], factors[number]
        length = length if isinstance(length, int) else x.size(number)
        if sizes:
            size = sizes[number]
        elif isinstance(length, int):
            size = int(length * factor)
        else:
            size = (length.to(DOUBLE) * factor).to(INT64)
        axes.append(_Axis(number, length, size, factor))
    return axes


def _resize_picks_alike(axis: _Axis) -> bool:
    """Whether ``Resize``, which divides where PyTorch multiplies, finds the same neighbours."""
    if axis.factor is not None and (axis.factor % 1 == 0 or math.log2(axis.factor) % 1 == 0):
        ratio, scale, count = np.float32(axis.factor), np.float32(1 / axis.factor), 2**16
    elif axis.factor is None and isinstance(axis.length, int) and isinstance(axis.size, int):
        length, size = np.float32(axis.length), np.float32(axis.size)
        ratio, scale, count = size / length, length / size, axis.size
    else:
        return False
    results = np.arange(count, dtype=np.float32)
    return np.array_equal(np.floor(results / ratio), np.floor(results * scale))


def _nearest(exact: bool, x: Traced, sizes: Sequence[Any] | None, *rest: object) -> Any:
    axes = _axes(x, sizes, rest)
    is_plain = not exact and x.dtype != DOUBLE and not (sizes and any(a.factor for a in axes))
    if is_plain and all(map(_resize_picks_alike, axes)):
        return NotImplemented
    # PyTorch has a kernel of its own for small images, in float32 and with two short cuts.
    is_small = constant(False)
    if len(axes) == 2:
        is_small = scalar(axes[0].size) + scalar(axes[1].size) <= 128
    sources = {}
    for axis in reversed(axes):
        results = op.Range(0, scalar(axis.size), 1)
        single, wide = (
            ((results.to(dtype) + 0.5 * exact) * axis.scale(dtype)).to(FLOAT).to(INT64)
            for dtype in (FLOAT, DOUBLE)
        )
        source = op.Where(is_small, single, wide) if x.dtype == DOUBLE else single
        for multiple in (1, 2) if axis.factor and not exact else ():
            source = op.Where(is_small & axis.is_times(multiple), results / multiple, source)
        sources[axis.number] = op.Min(source, scalar(axis.length) - 1)

    def gathered() -> Traced:
        return functools.reduce(lambda y, n: op.Gather(y, sources[n], axis=n), sources, x)

    def resized() -> Traced:
        shape = [op.Shape(x, end=2), *(axis.size for axis in axes)]
        modes = {"nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
        return op.Resize(x, None, None, shape, **modes)

    is_fixed = all(isinstance(n, int) for axis in axes for n in (axis.length, axis.size))
    if not (is_plain and sizes and x.dtype == FLOAT) or is_fixed:
        return gathered()
    # One Resize is much faster, for the sizes at which it picks the same neighbours.
    unlike = (~op.Equal(axis.picks_of_resize(), sources[axis.number]) for axis in axes)
    return guarded(any_of(op.Concat(*unlike, axis=0)), gathered, resized)


def _triangle(distance: Traced) -> Traced:
    return op.Max(1 - distance, 0)


def _cubic(distance: Traced, a: float) -> Traced:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return op.Where(distance < 1, near, op.Where(distance < 2, far, 0))


def _lanczos(distance: Traced) -> Traced:
    angle = distance * math.pi
    wave = op.Where(distance > 0, op.Sin(angle) * op.Sin(angle / 3) * 3 / (angle * angle), 1)
    return op.Where(distance < 3, wave, 0)


class _Filter(NamedTuple):
    weight: Callable[[Traced], Traced]
    radius: int
    antialias: bool


def _taps(
    dtype: ir.DataType, axis: _Axis, kernel: _Filter, align_corners: bool
) -> tuple[Traced, Traced]:
    """The places of the samples that each result reads, and their weights. -1 is no place."""
    length, results = scalar(axis.length), column(axis.size).to(dtype)
    scale = axis.scale(dtype, align_corners)
    if kernel.antialias or kernel.radius == 1:  # These copy an axis that keeps its length.
        scale = op.Where(axis.is_times(1), 1, scale)
    if kernel.antialias:
        stretch, centre = op.Max(scale, 1), scale * (results + 0.5)
        reach = stretch * kernel.radius
        start = op.Max((centre - reach + 0.5).to(INT64), 0)
        stop = op.Min((centre + reach + 0.5).to(INT64), length)
        positions = start + op.Range(0, op.ReduceMax(stop - start, keepdims=0), 1)
        weights = kernel.weight(abs((positions.to(dtype) - centre + 0.5) / stretch))
        weights = op.Where(positions < stop, weights, 0)
        return op.Where(positions < stop, positions, -1), weights / op.ReduceSum(weights, [1])
    centre = scale * results if align_corners else scale * (results + 0.5) - 0.5
    if kernel.radius == 1:
        centre = op.Max(centre, 0)
    positions = op.Floor(centre) + list(range(1 - kernel.radius, 1 + kernel.radius))
    inside = op.Min(op.Max(positions.to(INT64), 0), length - 1)
    return inside, kernel.weight(abs(positions - centre))


def _weighted_bytes(rows: Traced, places: Traced, weights: Traced) -> Traced:
    """Mix the rows of a uint8 matrix. PyTorch rounds the weights to 16 bits, and sums to bytes."""
    units = constant(2.0 ** np.arange(23))
    fits = op.ReduceMax(weights, keepdims=0) * units + 0.5 < 2**15
    unit = op.ReduceMax(op.Where(fits, units, 1), keepdims=0)
    weights = op.Unsqueeze(op.Sign(weights) * op.Floor(abs(weights) * unit + 0.5), [1])
    # The fast product is that of bytes, so each weight becomes two digits from -64 to 191.
    high = op.Floor((weights + 64) / 256)
    digits = (op.Concat(high, weights - high * 256, axis=1) + 64).to(UINT8)
    sums = op.MatMulInteger(digits, op.Gather(rows, places), constant(64, UINT8))
    total = op.Gather(sums, 0, axis=1) * 256 + op.Gather(sums, 1, axis=1)
    return op.Clip((total + (unit / 2).to(INT32)) / unit.to(INT32), 0, 255).to(UINT8)


def _resize(x: Traced, axes: list[_Axis], kernel: _Filter, align_corners: bool) -> Traced:
    if axes[0].factor:
        target: list[Any] = [constant([1, 1, *(axis.factor for axis in axes)], FLOAT)]
    else:
        target = [None, op.Concat(op.Shape(x, end=2), [axis.size for axis in axes], axis=0)]
    return op.Resize(
        x.to(FLOAT),
        None,
        *target,
        mode="linear" if kernel.radius == 1 else "cubic",
        coordinate_transformation_mode="align_corners" if align_corners else "half_pixel",
        antialias=int(kernel.antialias),
        exclude_outside=int(kernel.antialias),
        cubic_coeff_a=-0.5 if kernel.antialias else -0.75,
    ).to(x.dtype)


def _filtered(
    kernel: _Filter, x: Traced, sizes: Sequence[Any] | None, align_corners: bool, *rest: object
) -> Any:
    axes = _axes(x, sizes, rest)
    factors = [axis.factor for axis in axes if axis.factor]
    if x.dtype not in (DOUBLE, UINT8):
        # Resize holds its factors in float32, and does not copy an axis that keeps its length.
        is_round = not sizes and all(f * 8 % 1 == 0 and not 1 < f < 1.5 for f in factors)
        smooths_alike = kernel.radius < 3 and not (factors or align_corners)
        if smooths_alike if kernel.antialias else (not factors or is_round):
            return _resize(x, axes, kernel, align_corners)
    return _by_taps(x, axes, kernel, align_corners)


def _by_taps(x: Traced, axes: list[_Axis], kernel: _Filter, align_corners: bool) -> Traced:
    if x.dtype == UINT8:
        return _bytes_by_taps(x, axes, kernel, align_corners)
    result = widened(x)
    for axis in reversed(axes):
        places, weights = _taps(result.dtype, axis, kernel, align_corners)
        cells = op.Gather(result, places, axis=axis.number)
        if kernel.antialias:  # A weight of zero would not hide an infinity.
            cells = op.Where(along(places >= 0, axis.number), cells, 0)
        result = op.ReduceSum(cells * along(weights, axis.number), [axis.number], keepdims=0)
    return result.to(x.dtype)


def _bytes_by_taps(x: Traced, axes: list[_Axis], kernel: _Filter, align_corners: bool) -> Traced:
    """Each axis in turn is moved to the front, where its samples are whole rows."""
    result, sizes = x, constant([axis.size for axis in axes])
    for axis in reversed(axes):
        rows = op.Transpose(op.Reshape(result, [-1, axis.length]), perm=[1, 0])
        result = _weighted_bytes(rows, *_taps(DOUBLE, axis, kernel, align_corners))
    planes = op.Transpose(op.Reshape(result, [op.ReduceProd(sizes), -1]), perm=[1, 0])
    return op.Reshape(planes, op.Concat(op.Shape(x, end=2), sizes, axis=0), allowzero=1)


_FILTERS = {
    "upsample_linear1d": _Filter(_triangle, 1, False),
    "upsample_bilinear2d": _Filter(_triangle, 1, False),
    "upsample_trilinear3d": _Filter(_triangle, 1, False),
    "upsample_bicubic2d": _Filter(functools.partial(_cubic, a=-0.75), 2, False),
    "_upsample_bilinear2d_aa": _Filter(_triangle, 1, True),
    "_upsample_bicubic2d_aa": _Filter(functools.partial(_cubic, a=-0.5), 2, True),
    "_upsample_lanczos2d_aa": _Filter(_lanczos, 3, True),
}
for _name, _kernel in _FILTERS.items():
    translation(getattr(aten, _name))(functools.partial(_filtered, _kernel))
for _count in (1, 2, 3):
    for _name, _exact in (("upsample_nearest", False), ("_upsample_nearest_exact", True)):
        translation(getattr(aten, f"{_name}{_count}d"))(functools.partial(_nearest, _exact))


@primitive(
    "(Tensor x, Tensor factors, SymInt[] sizes, str name, bool align_corners) -> Tensor",
    lambda x, _, sizes, *rest: x.new_empty(*x.shape[:2], *sizes),
    lambda x, by, sizes, name, corners: getattr(aten, name)(x, sizes, corners, *by.tolist()),
)
def _scaled(x: Traced, factors: Traced, sizes: list[Any], name: str, align_corners: bool) -> Traced:
    axes = _axes(x, sizes, [None])
    axes = [each._replace(step=1 / op.Gather(factors, each.number)) for each in axes]
    return _by_taps(x, axes, _FILTERS[name], align_corners)


@capture_patch(torch.nn.functional.interpolate)
def _interpolate(input: Tensor, scale_factor: Any = None, mode: str = "", **rest: Any) -> Any:
    """PyTorch's operators take only plain factors, and so would freeze one made from a size."""
    count = input.dim() - 2
    factors = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor] * count
    name = f"_upsample_{mode}{count}d_aa" if rest["antialias"] else f"upsample_{mode}{count}d"
    is_dynamic = any(isinstance(each, torch.SymFloat | torch.SymInt) for each in factors)
    if not is_dynamic or name not in _FILTERS or rest["recompute_scale_factor"]:
        return NotImplemented
    sizes = [torch.sym_int(n * each) for n, each in zip(input.shape[2:], factors, strict=True)]
    stacked = torch.stack([torch.scalar_tensor(each, dtype=torch.float64) for each in factors])
    return _scaled(input, stacked, sizes, name, bool(rest["align_corners"]))


@translation(aten.grid_sampler_3d.default)
def grid_sampler_3d(
    x: Traced, grid: Traced, mode: int, padding: int, align_corners: bool
) -> Traced:
    return op.GridSample(
        x,
        grid,
        align_corners=int(align_corners),
        mode=("bilinear", "nearest")[mode],
        padding_mode=("zeros", "border", "reflection")[padding],
    )
