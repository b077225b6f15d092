"""Python's conversions and ``math`` on tensors and traced numbers, without their values."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opferry.compat.operators import sym_sqrt
from opferry.compat.shapes import SYMBOLIC
from opferry.compat.tracing import FakeTensor, TracedArray
from opferry.exporter.capture.control_flow.operators import python_numbers
from opferry.exporter.capture.control_flow.operators.choices import once, one
from opferry.exporter.capture.control_flow.syntax.converting import provided
from opferry.exporter.capture.control_flow.syntax.sources import as_model
from opferry.exporter.capture.control_flow.tracing import lists
from opferry.exporter.capture.control_flow.tracing.recording import CURRENT
from opferry.exporter.capture.control_flow.values import (
    Condition,
    Number,
    Steps,
    Value,
    has_run,
    negation,
)


@provided
def truth(value: Value) -> Condition:
    """``bool(value)``."""
    if value is True or value is False or type(value) is torch.SymBool:
        return value
    value = value.tensor if type(value) is TracedArray else one(value)
    if isinstance(value, FakeTensor):
        return once(lambda: (value if value.dtype == torch.bool else value != 0).item())
    if has_run(value) or isinstance(value, Steps):
        value = value.count if isinstance(value, Steps) else lists.length_of(value)
    if isinstance(value, SYMBOLIC):
        return once(lambda: as_model(operator.ne, value, 0))
    return bool(value)


@provided
def not_(value: Value) -> Condition:
    return negation(truth(value))


def number(value: Value) -> Number:
    """A tensor's one element. A truth value becomes 0 or 1."""
    if isinstance(value, torch.SymBool):
        return python_numbers.as_integer(value)
    if isinstance(value, Tensor):
        return (value.long() if value.dtype == torch.bool else value).item()
    return value


def _whole(function: Callable[..., Any], on_tensor: Callable[..., Tensor], value: Value) -> Number:
    """Round to an integer, for which Python takes any finite float."""
    value = number(value)
    if not isinstance(value, torch.SymFloat):
        return function(value) if isinstance(value, float) else value
    if CURRENT.get().is_of_sizes(value):
        return function(value)
    rounded = on_tensor(torch.scalar_tensor(value, dtype=torch.float64))  # type: ignore[arg-type]
    python_numbers.require_int64(rounded)
    return rounded.long().item()  # As an integer from the start, it can be a size.


def as_float(value: Value) -> Number:
    """``float(value)``."""
    return torch.sym_float(number(value))


def rounded(value: Value, digits: int | None = None) -> Number:
    """``round(value, digits)``, which takes a half to the even neighbour."""
    if digits is None:
        return _whole(round, torch.round, value)
    if not isinstance(value := number(value), torch.SymInt):
        return NotImplemented  # Python rounds the decimal digits of a float exactly.
    unit = 10 ** max(-digits, 0)
    return value if unit == 1 else (value + unit // 2 - 1 + value // unit % 2) // unit * unit


def _through_tensor(function: Callable[..., Tensor], *values: Value) -> Number:
    return python_numbers.partial_function(function, *map(number, values))


def _log(x: Tensor, base: Tensor | None = None) -> Tensor:
    return x.log() if base is None else x.log() / base.log()


def _log2(x: Tensor) -> Tensor:
    """Exact for a power of two, whose logarithm is often rounded up or down next."""
    rough = x.log2()
    return torch.where(torch.exp2(rough.round()) == x, rough.round(), rough)


def _sqrt(value: Value) -> Number:
    is_count = isinstance(value, torch.SymInt) and CURRENT.get().known(value >= 0)
    is_plain = is_count or (isinstance(value, SYMBOLIC) and CURRENT.get().is_of_sizes(value))
    return sym_sqrt(as_float(value)) if is_plain else _through_tensor(torch.sqrt, value)


as_int = functools.partial(_whole, torch.sym_int, torch.trunc)
_SAME_NAME = "exp expm1 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh erf"
_SAME_NAME += " isnan isinf isfinite"
MATH: dict[object, Callable[..., Any]] = {
    **{
        getattr(math, name): functools.partial(_through_tensor, getattr(torch, name))
        for name in _SAME_NAME.split()
    },
    **{
        getattr(math, name): functools.partial(_whole, getattr(math, name), getattr(torch, name))
        for name in ("floor", "ceil", "trunc")
    },
    math.log: functools.partial(_through_tensor, _log),
    math.log2: functools.partial(_through_tensor, _log2),
    math.sqrt: _sqrt,
    math.fabs: lambda x: abs(as_float(x)),
}
