"""Pooling calls in which PyTorch takes a dynamic size for a plain integer, and so freezes it."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from opferry.exporter.ops.nn.windows import each_axis
from opferry.exporter.registry import aten, capture_patch

_REST: dict[str, dict[str, Any]] = {
    "max": {"padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False},
    "avg": {"padding": 0, "ceil_mode": False, "count_include_pad": True, "divisor_override": None},
}


def _is_dynamic(sizes: Iterable[object]) -> bool:
    return any(isinstance(size, SymInt) for size in sizes)


def _pool(kind: str, count: int, input: Tensor, kernel_size: Any, *args: Any, **kw: Any) -> Any:
    """A window of a dynamic width, as in ``avg_pool2d(x, x.shape[2:])``."""
    defaults = {"stride": None} | _REST[kind]
    rest: dict[str, Any] = defaults | dict(zip(defaults, args, strict=False)) | kw
    widths, stride = each_axis(kernel_size, count), rest.pop("stride")
    steps = widths if stride is None or stride in ((), []) else each_axis(stride, count)
    if not _is_dynamic(widths + steps):
        is_max_1d = (kind, count) == ("max", 1)
        return _max_pool1d(input, widths, steps, **rest) if is_max_1d else NotImplemented
    ceil_mode = rest.pop("ceil_mode")
    rest.pop("count_include_pad", None)
    if ceil_mode or any(set(each_axis(rest[name], count)) != {_REST[kind][name]} for name in rest):
        return NotImplemented
    x, reduce = input, torch.amax if kind == "max" else torch.mean
    for axis, width, step in zip(range(-count, 0), widths, steps, strict=True):
        if statically_known_true(width == x.shape[axis]):
            x = reduce(x, axis, keepdim=True)
        else:
            places = torch.arange((x.shape[axis] - width) // step + 1)[:, None] * step
            x = reduce(x.movedim(axis, -1)[..., places + torch.arange(width)], -1).movedim(-1, axis)
    return x


def _max_pool1d(x: Tensor, width: Sequence[int], step: Sequence[int], **rest: Any) -> Any:
    if rest["return_indices"] or not _is_dynamic(x.shape):
        return NotImplemented
    padding, dilation = [0, *each_axis(rest["padding"], 1)], [1, *each_axis(rest["dilation"], 1)]
    settings = [1, *width], [1, *step], padding, dilation, rest["ceil_mode"]
    return aten.max_pool2d(x.unsqueeze(-2), *settings).squeeze(-2)


def _adaptive_max_pool(
    count: int, input: Tensor, output_size: int | Sequence[int], return_indices: bool = False
) -> Any:
    """``None`` leaves an axis as it is."""
    sizes = each_axis(output_size, count)
    kept = [input.shape[axis] for axis, size in enumerate(sizes, -count) if size is None]
    if return_indices or not _is_dynamic(kept):
        return NotImplemented
    x = input
    for axis, size in enumerate(sizes, -count):
        if size is not None:
            rows = x.movedim(axis, -1)
            pooled = functional.adaptive_max_pool1d(rows.flatten(0, -2), size)
            x = pooled.unflatten(0, rows.shape[:-1]).movedim(-1, axis)
    return x


@capture_patch(functional.adaptive_avg_pool1d)
def _adaptive_avg_pool1d(input: Tensor, output_size: int | Sequence[int]) -> Any:
    sizes = each_axis(output_size, 1)
    if not _is_dynamic(sizes):
        return NotImplemented
    return aten._adaptive_avg_pool2d(input.unsqueeze(-2), [1, *sizes]).squeeze(-2)


for _count in (1, 2, 3):
    for _kind in _REST:
        _name = f"{_kind}_pool{_count}d"
        _targets = {getattr(space, _name) for space in (functional, torch) if hasattr(space, _name)}
        capture_patch(*_targets, f"aten::{_name}")(functools.partial(_pool, _kind, _count))
    _adaptive = getattr(functional, f"adaptive_max_pool{_count}d")
    capture_patch(_adaptive)(functools.partial(_adaptive_max_pool, _count))
