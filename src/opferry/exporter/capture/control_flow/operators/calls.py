"""The functions that need a value or a length, written so that they need neither.

Each is tried only if an argument is traced, and may return ``NotImplemented``.
"""

import builtins
import functools
import math
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opferry.compat.shapes import SYMBOLIC
from opferry.exporter.capture.control_flow.operators import emptiness, names, scalars
from opferry.exporter.capture.control_flow.syntax import sources
from opferry.exporter.capture.control_flow.tracing import branches, lists
from opferry.exporter.capture.control_flow.tracing.plan import Refusal
from opferry.exporter.capture.control_flow.tracing.recording import CURRENT
from opferry.exporter.capture.control_flow.tracing.values import (
    DTYPES,
    Range,
    Run,
    Steps,
    has_run,
    number_type,
)
from opferry.exporter.diagnostics import advice


def _len(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dim():
        return value.shape[0]
    if has_run(value):
        return lists.length_of(value)
    return value.count if isinstance(value, Steps) else NotImplemented


def _range(*bounds: Any) -> Any:
    numbers = [scalars.number(bound) for bound in bounds]
    if not any(isinstance(each, torch.SymInt) for each in numbers):
        return range(*numbers)
    return Range(*([0, *numbers] if len(numbers) == 1 else numbers), *[1] * (len(numbers) < 3))


def _enumerate(items: Any, start: Any = 0) -> Any:
    if steps := lists.steps_of(items):
        return Steps(steps.count, lambda index: (index + start, steps.item(index)))
    return NotImplemented


def _zip(*sequences: Any, strict: bool = False) -> Any:
    found = [lists.steps_of(each) for each in sequences]
    if not any(found):
        return NotImplemented
    if all(found):
        count = functools.reduce(torch.sym_min, [each.count for each in found if each])
        return Steps(count, lambda index: tuple(each.item(index) for each in found if each))
    return NotImplemented


def _reversed(items: Any) -> Any:
    if steps := lists.steps_of(items):
        return Steps(steps.count, lambda index: steps.item(steps.count - 1 - index))
    return NotImplemented


def _sequence(kind: type, items: Any) -> Any:
    if type(items) is Range:
        return kind([Run(items.tensor(), int)])
    return (
        kind([Run(items)])
        if isinstance(items, Tensor) and lists.steps_of(items)
        else NotImplemented
    )


def _reduced(items: Any, reduce: Callable[[Tensor], Tensor]) -> list[Any]:
    """The items, with each run reduced to one."""
    if isinstance(items, Tensor) and lists.steps_of(items):
        items = [Run(items)]

    def single(run: Run) -> Any:
        result = reduce(lists.stack([run]))
        return result.item() if run.number else result

    items = [Run(items.tensor(), int)] if type(items) is Range else items
    return [single(item) if type(item) is Run else item for item in items]


def _sum(items: Any, start: Any = 0) -> Any:
    terms = _reduced(items, lambda stacked: stacked.sum(0))
    return sum((scalars.number(x) if isinstance(x, torch.SymBool) else x for x in terms), start)


def _any(items: Any) -> Any:
    found: Any = False
    for item in items if isinstance(items, Iterator) else _reduced(items, torch.any):
        item = _reduced([item], torch.any)[0]
        if (found := scalars.either(found, scalars.truth(item))) is True:
            break
    return found


def _all(items: Any) -> Any:
    holds: Any = True
    for item in items if isinstance(items, Iterator) else _reduced(items, torch.all):
        item = _reduced([item], torch.all)[0]
        if (holds := scalars.both(holds, scalars.truth(item))) is False:
            break
    return holds


def _extreme(is_max: bool, *values: Any, **options: Any) -> Any:
    if options:
        return NotImplemented
    items = _reduced(values[0] if len(values) == 1 else values, torch.max if is_max else torch.min)
    if not any(map(scalars.is_traced, items)):
        return (max if is_max else min)(items)

    def better(a: Any, b: Any) -> Any:
        if isinstance(a, Tensor) or isinstance(b, Tensor):
            return torch.where(b > a if is_max else b < a, b, a)
        return torch.sym_max(a, b) if is_max else emptiness.least(a, b)

    return functools.reduce(better, items)


def _isinstance(value: Any, kinds: Any) -> Any:
    kind = number_type(value) if isinstance(value, SYMBOLIC) else None
    return NotImplemented if kind is None else isinstance(value, kinds) or isinstance(kind(), kinds)


def _tolist(tensor: Tensor) -> Any:
    if tensor.dim() == 1 and lists.steps_of(tensor):
        kind = bool if tensor.dtype == torch.bool else float if tensor.is_floating_point() else int
        return [Run(tensor.to(DTYPES[kind]), kind)]
    return NotImplemented


def _unbind(tensor: Tensor, dim: int = 0) -> Any:
    is_dynamic = isinstance(tensor.shape[dim], torch.SymInt)
    return (Run(tensor.movedim(dim, 0)),) if is_dynamic else NotImplemented


def _split(tensor: Tensor, split_size_or_sections: Any = None, dim: int = 0, **named: Any) -> Any:
    size = named.get("split_size", split_size_or_sections)
    length, axis = tensor.shape[dim], dim % tensor.dim()
    if has_run(size):
        return (Run(tensor, None, axis, lists.stack(size)),)
    if number_type(size) is not int or not any(map(scalars.is_traced, (size, length))):
        return NotImplemented
    count = torch.sym_max((length + size - 1) // size, 1)
    if (fixed := CURRENT.get().fixed(count)) is not None:
        return tuple(
            tensor.narrow(axis, k * size, torch.sym_min(size, length - k * size))
            for k in range(fixed)
        )
    lengths = (length - torch.arange(count) * size).clamp(max=size)
    return (Run(tensor, None, axis, lengths),)


def _equal(a: Tensor, b: Tensor) -> Any:
    if a.dim() != b.dim():
        return False
    same = functools.reduce(
        scalars.both, (m == n for m, n in zip(a.shape, b.shape, strict=True)), True
    )
    return branches.choose(same, lambda: (a == b).all().item(), lambda: False)


def _squeeze(tensor: Tensor, dim: Any = None) -> Any:
    if not isinstance(dim, int) or not tensor.dim() or isinstance(tensor.shape[dim], int):
        return NotImplemented
    return branches.choose(tensor.shape[dim] == 1, lambda: tensor.select(dim, 0), lambda: tensor)


def _list_method(items: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    method = lists.METHODS.get(name)
    result = method(items, *args, **kwargs) if method else NotImplemented
    if result is NotImplemented:
        site = sources.here()
        reason = f"Line {site} calls {name} on a list whose length depends on the input."
        raise Refusal(reason, advice.LIST_IN_LOOP, site)
    return result


def _numpy(function: Callable[..., Any], value: Any, *more: Any, **options: Any) -> Any:
    is_number = isinstance(value, SYMBOLIC) and not more and not options
    return scalars.as_float(function(value)) if is_number else NotImplemented


_TENSOR_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "tolist": _tolist,
    "unbind": _unbind,
    "split": _split,
    "squeeze": _squeeze,
    "equal": _equal,
    "allclose": lambda *args, **kwargs: torch.isclose(*args, **kwargs).all().item(),
    "is_nonzero": scalars.truth,
}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **scalars.MATH,
    **{
        getattr(np, name): functools.partial(_numpy, scalars.MATH[getattr(math, name)])
        for name in ("sqrt", "floor", "ceil", "log", "log2", "exp")
    },
    **{getattr(torch, name): f for name, f in _TENSOR_FUNCTIONS.items() if hasattr(torch, name)},
    int: scalars.as_int,
    float: scalars.as_float,
    bool: scalars.truth,
    str: lambda x: names.joined(x) if isinstance(x, torch.SymInt) else NotImplemented,
    round: lambda x, *digits: (
        x if isinstance(x, torch.SymInt) else round(scalars.number(x), *digits)
    ),
    divmod: lambda a, b: (a // b, a % b),
    len: _len,
    range: _range,
    enumerate: _enumerate,
    zip: _zip,
    reversed: _reversed,
    list: functools.partial(_sequence, list),
    tuple: functools.partial(_sequence, tuple),
    isinstance: _isinstance,
}
#: These are tried on any iterable, which may yield traced values.
_REDUCTIONS: dict[Any, Callable[..., Any]] = {sum: _sum, any: _any, all: _all}
_BY_ID = {id(function): replacement for function, replacement in _FUNCTIONS.items()}


def replacement_of(function: Any, args: tuple[Any, ...]) -> Callable[..., Any] | None:
    # torch.export puts its own min and max among the builtins.
    if function is builtins.max or function is builtins.min:
        return functools.partial(_extreme, function is builtins.max)
    if reduction := next((f for each, f in _REDUCTIONS.items() if each is function), None):
        return reduction
    owner = getattr(function, "__self__", None) if type(function) in _METHODS else None
    if scalars.is_traced(owner) and function.__name__ in _TENSOR_FUNCTIONS:
        return functools.partial(_TENSOR_FUNCTIONS[function.__name__], owner)
    if has_run(owner):
        return functools.partial(_list_method, owner, function.__name__)
    is_traced = any(scalars.is_traced(x) or has_run(x) or isinstance(x, Steps) for x in args)
    return _BY_ID.get(id(function)) if is_traced else None


_METHODS: tuple[type, ...] = (types.BuiltinMethodType, types.MethodType)
