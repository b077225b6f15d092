"""Evenly spaced numbers, of any dynamic length."""

import math
from typing import Any

import torch
from torch import Tensor

from opferry.exporter.registry import capture_patch, decomposition

aten = torch.ops.aten


@decomposition(aten.arange.start_step)
def arange(start: Any, end: Any, step: Any, **options: Any) -> Any:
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
def arange_in_steps_of_one(*bounds: Any, **options: Any) -> Any:
    start, end = (0, *bounds)[-2:]
    return arange(start, end, 1, **options)


@capture_patch(torch.arange)
def _arange_of_dynamic_floats(*bounds: float, **options: Any) -> Any:
    """PyTorch's tracing loses the result, and its algebra fails on a step such as ``1 / n``."""
    bounds += tuple(options.pop(name) for name in ("start", "end", "step") if name in options)
    dtype = options.get("dtype") or torch.get_default_dtype()
    is_dynamic = any(isinstance(each, torch.SymFloat) for each in bounds)
    if not is_dynamic or not dtype.is_floating_point or "out" in options:
        return NotImplemented
    start, end, step = (*(0, *bounds)[len(bounds) > 1 :], 1)[:3]
    count = torch.scalar_tensor(end - start, dtype=torch.float64) / step
    return (counter(count.ceil().long().item(), options.get("device")) * step + start).to(dtype)


def counter(length: Any, device: Any) -> Tensor:
    return torch.arange(length, dtype=torch.float64, device=device)


@capture_patch(torch.linspace)
def _linspace(start: Any, end: Any, steps: Any, **options: Any) -> Any:
    """PyTorch takes ``steps`` as a plain integer, which freezes a dynamic size."""
    dtype = options.get("dtype") or torch.get_default_dtype()
    if not isinstance(steps, torch.SymInt) or not dtype.is_floating_point or "out" in options:
        return NotImplemented
    place = counter(steps, options.get("device"))
    gaps = place[-1:].clamp_min(1)
    step = (end - start) / gaps
    # From the nearer end, so that both ends are exact.
    values = torch.where(2 * place < gaps, start + step * place, end - step * (gaps - place))
    return values.to(dtype)


@capture_patch(torch.logspace)
def _logspace(start: Any, end: Any, steps: Any, base: float = 10.0, **options: Any) -> Any:
    dtype = options.pop("dtype", None) or torch.get_default_dtype()
    exponents = _linspace(start, end, steps, dtype=torch.float64, **options)
    if exponents is NotImplemented or not dtype.is_floating_point:
        return NotImplemented
    return torch.pow(exponents.new_full((), base), exponents).to(dtype)
