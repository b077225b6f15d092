"""Evenly spaced numbers, and the window functions on them, of any dynamic length."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opferry.exporter.registry import aten, capture_patch, decomposition


@decomposition(aten.arange.start_step)
def arange(start: float, end: float, step: float, **options: Any) -> Any:
    """Stock counts in float32, which can add an element, and adds up the rounding of each step."""
    whole = all(isinstance(number, int | torch.SymInt) for number in (start, end, step))
    dtype = options["dtype"] or (torch.int64 if whole else torch.get_default_dtype())
    if not dtype.is_floating_point or (whole and dtype != torch.float64):
        return NotImplemented
    if whole:
        return torch.arange(start, end, step, device=options["device"]).to(dtype)
    steps = torch.arange(math.ceil((end - start) / step), device=options["device"])
    return (steps.double() * step + start).to(dtype)


@decomposition(aten.arange.default, aten.arange.start)
def arange_in_steps_of_one(*bounds: float, **options: Any) -> Any:
    start, end = (0, *bounds)[-2:]
    return arange(start, end, 1, **options)


@capture_patch(torch.arange)
def _arange_of_dynamic_floats(*bounds: float, **options: Any) -> Any:
    """PyTorch's tracing loses the result, and its algebra fails on a step such as ``1 / n``."""
    bounds += tuple(options.pop(name) for name in ("start", "end", "step") if name in options)
    dtype = options.get("dtype") or torch.get_default_dtype()
    is_dynamic = any(isinstance(each, torch.SymFloat) for each in bounds)
    if not is_dynamic or not dtype.is_floating_point:
        return NotImplemented
    start, end, step = (*(0, *bounds)[len(bounds) > 1 :], 1)[:3]
    count = torch.scalar_tensor(end - start, dtype=torch.float64) / step
    return (counter(count.ceil().long().item(), options.get("device")) * step + start).to(dtype)


def counter(length: Any, device: torch.device | None) -> Tensor:
    return torch.arange(length, dtype=torch.float64, device=device)


@capture_patch(torch.linspace)
def _linspace(start: float, end: float, steps: int | torch.SymInt, **options: Any) -> Any:
    """PyTorch takes ``steps`` as a plain integer, which freezes a dynamic size."""
    dtype = options.get("dtype") or torch.get_default_dtype()
    if not isinstance(steps, torch.SymInt) or not dtype.is_floating_point:
        return NotImplemented
    place = counter(steps, options.get("device"))
    gaps = place[-1:].clamp_min(1)
    step = (end - start) / gaps
    # From the nearer end, so that both ends are exact.
    values = torch.where(2 * place < gaps, start + step * place, end - step * (gaps - place))
    return values.to(dtype)


@capture_patch(torch.logspace)
def _logspace(start: float, end: float, steps: int, base: float = 10.0, **options: Any) -> Any:
    dtype = options.pop("dtype", None) or torch.get_default_dtype()
    exponents = _linspace(start, end, steps, dtype=torch.float64, **options)
    if exponents is NotImplemented or not dtype.is_floating_point:
        return NotImplemented
    return torch.pow(exponents.new_full((), base), exponents).to(dtype)


def _window(target: Callable[..., Tensor]) -> Callable[[Callable[..., Tensor]], Any]:
    """Patch a window function, given its shape on positions from -1 to 1."""

    def decorate(shape: Callable[..., Tensor]) -> Any:
        @capture_patch(target)
        def window(window_length: int, periodic: bool = True, *args: float, **options: Any) -> Any:
            settings = {name: options[name] for name in options.keys() & {"alpha", "beta"}}
            place = counter(window_length, options.get("device"))
            length = place.new_full((), window_length)
            position = 2 * place / (length - int(not periodic)) - 1
            values = torch.where(length == 1, 1, shape(position, *args, **settings))
            return values.to(options.get("dtype") or torch.get_default_dtype())

        return shape

    return decorate


@_window(torch.hamming_window)
def _hamming(x: Tensor, alpha: float = 0.54, beta: float = 0.46) -> Tensor:
    return alpha + beta * (math.pi * x).cos()


_window(torch.hann_window)(functools.partial(_hamming, alpha=0.5, beta=0.5))


@_window(torch.blackman_window)
def _blackman(x: Tensor) -> Tensor:
    return _hamming(x, 0.42, 0.5) + 0.08 * (2 * math.pi * x).cos()


@_window(torch.bartlett_window)
def _bartlett(x: Tensor) -> Tensor:
    return 1 - x.abs()


@_window(torch.kaiser_window)
def _kaiser(x: Tensor, beta: float = 12.0) -> Tensor:
    return (beta * (1 - x * x).sqrt()).i0() / x.new_full((), beta).i0()
