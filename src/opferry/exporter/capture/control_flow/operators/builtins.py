"""The functions that need a value or a length, written so that they need neither.

Each is tried only if an argument is traced, and may return ``NotImplemented``.
"""

import builtins
import functools
import math
import operator
import time
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opferry.compat.operators import assume
from opferry.compat.shapes import SYMBOLIC
from opferry.compat.tracing import FakeTensor
from opferry.exporter.capture.control_flow.operators import keys, python_numbers, scalars
from opferry.exporter.capture.control_flow.operators.comprehensions import gather
from opferry.exporter.capture.control_flow.syntax import sources
from opferry.exporter.capture.control_flow.syntax.converting import provided
from opferry.exporter.capture.control_flow.tracing import branches, lists
from opferry.exporter.capture.control_flow.tracing.recording import CURRENT
from opferry.exporter.capture.control_flow.values import (
    DTYPES,
    Range,
    Run,
    Steps,
    Value,
    all_of,
    both,
    condition_in,
    either,
    has_run,
    has_varying_length,
    is_traced,
    number_type,
)
from opferry.exporter.program.assumptions import EXPORTED_FOR


def _len(value: Value) -> Any:
    if isinstance(value, Tensor) and value.dim():
        return value.shape[0]
    if has_run(value):
        return lists.length_of(value)
    return value.count if isinstance(value, Steps) else NotImplemented


def _range(*bounds: Value) -> Any:
    numbers = [scalars.number(bound) for bound in bounds]
    if not any(isinstance(each, torch.SymInt) for each in numbers):
        return range(*numbers)
    return Range(*([0, *numbers] if len(numbers) == 1 else numbers), *[1] * (len(numbers) < 3))


def _enumerate(items: Value, start: Value = 0) -> Any:
    if steps := lists.steps_of(items):
        return Steps(steps.count, lambda index: (index + start, steps.item(index)))
    return NotImplemented


def _zip(*sequences: Value, strict: bool = False) -> Any:
    found = [*filter(None, map(lists.steps_of, sequences))]
    if len(found) < len(sequences):
        return NotImplemented
    count = functools.reduce(torch.sym_min, [each.count for each in found])
    for each in found if strict else ():
        branches.demand(each.count == count, sources.here())
    return Steps(count, lambda index: tuple(each.item(index) for each in found))


def _reversed(items: Value) -> Any:
    if steps := lists.steps_of(items):
        return Steps(steps.count, lambda index: steps.item(steps.count - 1 - index))
    return NotImplemented


def _sequence(kind: type, items: Value) -> Any:
    if type(items) is Range:
        return kind([Run(items.tensor(), int)])
    if type(items) is Steps:
        return kind(gather(items, lambda item: [item]))
    is_tensor = isinstance(items, Tensor) and has_varying_length(items)
    return kind([Run(items)]) if is_tensor else NotImplemented


def _reduced(items: Value, reduce: Callable[[Tensor], Tensor]) -> list[Any]:
    """The items, with each run reduced to one."""
    if isinstance(items, Tensor) and lists.steps_of(items):
        items = [Run(items)]

    def single(run: Run) -> Any:
        result = reduce(lists.stack([run]))
        return result.item() if run.number else result

    items = [Run(items.tensor(), int)] if type(items) is Range else items
    return [single(item) if type(item) is Run else item for item in items]


def _sum(items: Value, start: Value = 0) -> Any:
    terms = _reduced(items, lambda stacked: stacked.sum(0))
    return sources.as_model(sum, terms, start)


def _any_or_all(is_any: bool, items: Value) -> Any:
    join, reduce = (either, torch.any) if is_any else (both, torch.all)
    answer: Any = not is_any
    for item in items if isinstance(items, Iterator) else _reduced(items, reduce):
        if (answer := join(answer, scalars.truth(_reduced([item], reduce)[0]))) is is_any:
            break
    return answer


def _extreme(is_max: bool, *values: Value, **options: Value) -> Any:
    may_vary = is_traced(values[0]) or has_run(values[0])
    if options.keys() - {"default"} or (options and may_vary):
        return NotImplemented
    items = _reduced(values[0] if len(values) == 1 else values, torch.max if is_max else torch.min)
    if not any(map(is_traced, items)):
        return sources.as_model(max if is_max else min, items, **options)

    def better(a: Value, b: Value) -> Any:
        if isinstance(a, Tensor) or isinstance(b, Tensor):
            return torch.where(b > a if is_max else b < a, b, a)
        return python_numbers.extreme(is_max, scalars.number(a), scalars.number(b))

    return functools.reduce(better, items)


@provided
def class_of(value: Value) -> type:
    """``type(value)``, as it is when the model runs in PyTorch."""
    if isinstance(value, FakeTensor):
        return torch.nn.Parameter if isinstance(value, torch.nn.Parameter) else Tensor
    kind = range if type(value) is Range else isinstance(value, SYMBOLIC) and number_type(value)
    return kind or value.__class__


def _isinstance(value: Value, kinds: Value) -> Any:
    if not isinstance(value, (Range, *SYMBOLIC)):
        return NotImplemented
    return isinstance(value, kinds) or issubclass(class_of(value), kinds)


def _id(value: Value) -> Any:
    for twin in CURRENT.get().twins.get(id(value), ()):
        how = f"are one object on some paths only, and {sources.here()} takes its id"
        CURRENT.get().keep_aliases(twin.site, how)
    return NotImplemented


def _tolist(tensor: Tensor) -> Any:
    if tensor.dim() == 1 and lists.steps_of(tensor):
        kind = bool if tensor.dtype == torch.bool else float if tensor.is_floating_point() else int
        return [Run(tensor.to(DTYPES[kind]), kind)]
    return NotImplemented


def _unbind(tensor: Tensor, dim: int = 0) -> Any:
    is_dynamic = isinstance(tensor.shape[dim], torch.SymInt)
    return (Run(tensor.movedim(dim, 0)),) if is_dynamic else NotImplemented


def _split(
    tensor: Tensor, split_size_or_sections: Value = None, dim: int = 0, **named: Value
) -> Any:
    size: Value = named.get("split_size", split_size_or_sections)
    length, axis = tensor.shape[dim], dim % tensor.dim()
    if has_run(size):
        return (Run(tensor, None, axis, lists.stack(size)),)
    if number_type(size) is not int or not any(map(is_traced, (size, length))):
        return NotImplemented
    count = torch.sym_max((length + size - 1) // size, 1)
    if (fixed := CURRENT.get().fixed(count)) is not None:
        starts = (k * size for k in range(fixed))
        return tuple(tensor.narrow(axis, at, torch.sym_min(size, length - at)) for at in starts)
    if CURRENT.get().is_of_sizes(count):
        if not CURRENT.get().plan.may_branch_at(site := sources.here()):
            return NotImplemented  # The file enforces the example's number of pieces.
        CURRENT.get().plan.size_branches.add(site)
    lengths = (length - torch.arange(count) * size).clamp(max=size)
    return (Run(tensor, None, axis, lengths),)


def _chunk(tensor: Tensor, chunks: int, dim: int = 0) -> Any:
    """A short axis gives fewer pieces. If its length depends on data, the file then fails."""
    length, recording = tensor.shape[dim], CURRENT.get()
    size = (length + chunks - 1) // chunks
    if recording.is_of_sizes(length):
        # Two pieces are nearly always taken for granted, as are any that the line unpacks.
        is_list = isinstance(length, torch.SymInt) and chunks > 2 and not sources.unpacks()
        return _split(tensor, size, dim) if is_list else NotImplemented
    gives_all = torch.scalar_tensor((length - (chunks - 1) * size - 1) * length) >= 0
    message = f"{sources.here()} {EXPORTED_FOR} chunk gives {chunks} pieces"
    recording.require(condition_in(gives_all), message)
    last = length - (chunks - 1) * size
    assume(last >= 0)
    sizes = [size] * (chunks - 1) + [last]
    return tuple(tensor.narrow(dim, place * size, each) for place, each in enumerate(sizes))


def _equal(a: Tensor, b: Tensor) -> Any:
    if a.dim() != b.dim():
        return False
    same = all_of(m == n for m, n in zip(a.shape, b.shape, strict=True))
    return branches.choose(same, lambda: (a == b).all().item(), lambda: False)


def _squeeze(tensor: Tensor, dim: Value = None) -> Any:
    """Whether a dynamic axis goes decides the rank, so that is a branch."""
    named = range(tensor.dim()) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = sorted(axis % tensor.dim() for axis in named) if tensor.dim() else []
    site = sources.here()
    if all(isinstance(tensor.shape[axis], int) for axis in axes):
        return NotImplemented
    if dim is None and CURRENT.get().plan.has(site, "assume"):
        return NotImplemented  # ONNX's own Squeeze may still give a result of any rank.

    def without(x: Tensor, rest: list[int]) -> Value:
        if not rest:
            return x
        gone = lambda: without(x.select(rest[-1], 0), rest[:-1])  # noqa: E731
        return branches.choose(x.shape[rest[-1]] == 1, gone, lambda: without(x, rest[:-1]))

    return without(tensor, axes)


def _list_method(items: Value, name: str, *args: Value, **kwargs: Value) -> Any:
    method = lists.METHODS.get(name)
    result = method(items, *args, **kwargs) if method else NotImplemented
    return lists.refuse_use(f"calls {name} on") if result is NotImplemented else result


def _numpy(function: Callable[..., Any], value: Value, *more: Value, **options: Value) -> Any:
    is_number = isinstance(value, SYMBOLIC) and not more and not options
    return scalars.as_float(function(value)) if is_number else NotImplemented


def _time(clock: Callable[[], float]) -> float:
    """Tracing is slow, and must not run into a time limit that the model sets itself."""
    times = CURRENT.get().times
    times[clock] = times[clock] + _TICK if clock in times else clock()
    return times[clock]


_CLOCKS, _TICK = (time.time, time.monotonic, time.perf_counter, time.process_time), 1e-3
_TENSOR_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "tolist": _tolist,
    "unbind": _unbind,
    "split": _split,
    "chunk": _chunk,
    "squeeze": _squeeze,
    "equal": _equal,
    "is_nonzero": scalars.truth,
}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **scalars.MATH,
    **{
        getattr(np, name): functools.partial(_numpy, scalars.MATH[getattr(math, name)])
        for name in ("sqrt", "floor", "ceil", "log", "log2", "exp")
    },
    **{getattr(torch, name): f for name, f in _TENSOR_FUNCTIONS.items() if hasattr(torch, name)},
    torch.tensor: lambda *args, **kwargs: lists.call_with_lists(torch.tensor, args, kwargs),
    int: scalars.as_int,
    float: scalars.as_float,
    bool: scalars.truth,
    str: lambda x: keys.formatted(x) if isinstance(x, SYMBOLIC) else NotImplemented,
    round: scalars.rounded,
    divmod: lambda a, b: tuple(
        sources.as_model(f, a, b) for f in (operator.floordiv, operator.mod)
    ),
    type: lambda x, *more: NotImplemented if more else class_of(x),
    np.isscalar: lambda x: isinstance(x, SYMBOLIC),
    operator.index: lambda x: x if isinstance(x, torch.SymInt) else NotImplemented,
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
_REDUCTIONS: dict[Any, Callable[..., Any]] = {
    sum: _sum,
    any: functools.partial(_any_or_all, True),
    all: functools.partial(_any_or_all, False),
    id: _id,
    set: lambda *items: NotImplemented if not items or has_run(items[0]) else keys.set_of(*items),
}
_BY_ID = {id(function): replacement for function, replacement in _FUNCTIONS.items()}


def replacement_of(function: Value, args: Sequence[Value]) -> Callable[..., Any] | None:
    # torch.export puts its own min and max among the builtins.
    if function is builtins.max or function is builtins.min:
        return functools.partial(_extreme, function is builtins.max)
    if any(function is each for each in _CLOCKS):
        return functools.partial(_time, function)
    if reduction := next((f for each, f in _REDUCTIONS.items() if each is function), None):
        return reduction
    owner = getattr(function, "__self__", None) if type(function) in METHODS else None
    if is_traced(owner) and function.__name__ in _TENSOR_FUNCTIONS:
        return functools.partial(_TENSOR_FUNCTIONS[function.__name__], owner)
    if has_run(owner):
        return functools.partial(_list_method, owner, function.__name__)
    replacement = _BY_ID.get(id(function))
    varying = (is_traced(x) or has_run(x) or isinstance(x, Steps) for x in args)
    return replacement if replacement and any(varying) else None


METHODS: tuple[type, ...] = (types.BuiltinMethodType, types.MethodType)
