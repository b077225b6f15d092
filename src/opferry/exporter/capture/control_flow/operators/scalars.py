"""Python's numbers and truth values, of tensors and sizes, without their values."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opferry.compat.operators import sym_sqrt
from opferry.compat.shapes import SYMBOLIC
from opferry.compat.tracing import FakeTensor
from opferry.exporter.capture.control_flow.operators import emptiness
from opferry.exporter.capture.control_flow.operators.choices import once
from opferry.exporter.capture.control_flow.tracing import lists
from opferry.exporter.capture.control_flow.tracing.values import Condition, Steps, has_run, negation


def is_traced(value: Any) -> bool:
    return isinstance(value, (FakeTensor, *SYMBOLIC))


def truth(value: Any) -> Condition:
    if isinstance(value, FakeTensor):
        return once(lambda: (value if value.dtype == torch.bool else value != 0).item())
    if isinstance(value, SYMBOLIC):
        return (
            value if isinstance(value, torch.SymBool) else emptiness.compare(operator.ne, value, 0)
        )
    if has_run(value) or isinstance(value, Steps):
        count = value.count if isinstance(value, Steps) else lists.length_of(value)
        return emptiness.compare(operator.gt, count, 0)
    return bool(value)


def not_(value: Any) -> Condition:
    return negation(truth(value))


def both(a: Any, b: Any) -> Any:
    if isinstance(a, bool) or isinstance(b, bool):
        return b if a is True else a if b is True else False
    return a & b


def either(a: Any, b: Any) -> Any:
    if isinstance(a, bool) or isinstance(b, bool):
        return b if a is False else a if b is False else True
    return a | b


def number(value: Any) -> Any:
    """A tensor's one element. A truth value becomes 0 or 1."""
    if isinstance(value, torch.SymBool):
        value = torch.scalar_tensor(value, dtype=torch.bool)  # type: ignore[arg-type]
    if isinstance(value, Tensor):
        return (value.long() if value.dtype == torch.bool else value).item()
    return value


def as_int(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.long().item()  # As an integer from the start, it can be a size.
    return torch.sym_int(number(value))


def as_float(value: Any) -> Any:
    return torch.sym_float(number(value))


def rounded(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def apply(value: Any) -> Any:
        value = number(value)
        return value if isinstance(value, torch.SymInt) else function(value)

    return apply


def through_tensor(function: Callable[..., Tensor]) -> Callable[..., Any]:
    def apply(*values: Any) -> Any:
        tensors = [torch.scalar_tensor(as_float(x), dtype=torch.float64) for x in values]
        return function(*tensors).item()

    return apply


def _log(x: Tensor, base: Tensor | None = None) -> Tensor:
    return x.log() if base is None else x.log() / base.log()


def _log2(x: Tensor) -> Tensor:
    """Exact for a power of two, whose logarithm is often rounded up or down next."""
    rough = x.log2()
    return torch.where(torch.exp2(rough.round()) == x, rough.round(), rough)


_SAME_NAME = "exp expm1 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh erf isnan isinf"
MATH: dict[Any, Callable[..., Any]] = {
    **{getattr(math, name): through_tensor(getattr(torch, name)) for name in _SAME_NAME.split()},
    **{function: rounded(function) for function in (math.floor, math.ceil, math.trunc)},
    math.isfinite: through_tensor(torch.isfinite),
    math.log: through_tensor(_log),
    math.log2: through_tensor(_log2),
    math.sqrt: lambda x: sym_sqrt(as_float(x)),
    math.fabs: lambda x: abs(as_float(x)),
}
