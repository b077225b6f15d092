"""The values that converted code holds in the place of Python's own."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from opferry.compat.shapes import SYMBOLIC
from opferry.compat.tracing import FakeTensor
from opferry.exporter.diagnostics.origin import Site
from opferry.exporter.state.snapshot import Transparent

Condition = bool | torch.SymBool
#: A Python number, or one that is traced.
Number = Any
#: Whatever a variable of the model holds.
Value = Any
Function = Callable[..., Any]
NUMBERS: dict[type, Any] = {
    bool: bool | torch.SymBool,
    int: int | torch.SymInt,
    float: float | torch.SymFloat,
}
DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


def is_traced(value: object) -> bool:
    """Whether it is a tensor or a number whose value capture does not have."""
    return issubclass(type(value), (FakeTensor, *SYMBOLIC))


def number_type(value: object) -> type | None:
    """``bool``, ``int`` or ``float``, if the value is one or stands for one."""
    return next((kind for kind, types in NUMBERS.items() if isinstance(value, types)), None)


def negation(condition: Condition) -> Condition:
    return not condition if isinstance(condition, bool) else torch.sym_not(condition)


def both(a: Condition, b: Condition) -> Condition:
    if isinstance(a, bool) or isinstance(b, bool):
        return b if a is True else a if b is True else False
    return a & b  # type: ignore[operator]


def either(a: Condition, b: Condition) -> Condition:
    if isinstance(a, bool) or isinstance(b, bool):
        return b if a is False else a if b is False else True
    return a | b  # type: ignore[operator]


def all_of(conditions: Iterable[Condition]) -> Condition:
    return functools.reduce(both, conditions, cast(Condition, True))


def any_of(conditions: Iterable[Condition]) -> Condition:
    return functools.reduce(either, conditions, cast(Condition, False))


def condition_in(flag: Tensor) -> Condition:
    """The one element of a boolean tensor."""
    return cast(Condition, flag.item())


@dataclass(eq=False)
class Choice(Transparent):
    """One of several values that a graph cannot hold in one, such as ``None`` and a tensor.

    A statement that reads it is traced once for each. Exactly one of the conditions holds.
    """

    options: list[tuple[Condition, Value]]
    site: Site

    def parts(self) -> Iterable[object]:
        return [value for _, value in self.options]


@dataclass(eq=False)
class Lost:
    """A value that a graph cannot carry. The export is refused if the model reads it."""

    site: Site
    reason: str = ""
    advice: str = ""


class Steps(Transparent):
    """A sequence whose length is only known when the model runs."""

    def __init__(self, count: Number, item: Callable[[Number], Value]) -> None:
        self.count, self.item = count, item  # No count if it never ends.

    def parts(self) -> Iterable[object]:
        return [self.item]

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return int(self.count)

    def __iter__(self) -> Iterator[Value]:
        return map(self.item, range(self.count))


class Range(Steps):
    """A ``range`` with traced bounds."""

    def __init__(self, start: Number, stop: Number, step: Number) -> None:
        sign = 1 if step > 0 else -1
        count = torch.sym_max(((stop - start) * sign + step * sign - 1) // (step * sign), 0)
        super().__init__(count, lambda index: start + index * step)

    def tensor(self) -> Tensor:
        return self.item(torch.arange(self.count))


class Cursor(Transparent):
    """An iterator over a sequence, whose place a branch or loop can carry."""

    def __init__(self, items: Value) -> None:
        self.items, self.state = items, {"place": 0}

    def parts(self) -> Iterable[object]:
        return self.items, self.state

    def __iter__(self) -> "Cursor":
        return self

    def __next__(self) -> Value:
        if (place := self.state["place"]) >= len(self.items):
            raise StopIteration
        self.state["place"] = place + 1
        return self.items[place]


@dataclass(eq=False, repr=False)
class Run:
    """Stands in a list or tuple for any number of its items, all tensors or all numbers.

    They are stacked in ``data``. Or, if they differ in length, they are concatenated along
    ``axis``, and ``lengths`` has the length of each. In a list of lists, each inner list is such a
    piece along axis 0, and ``inner`` is its type.
    """

    data: Tensor
    number: type | None = None
    axis: int | None = None
    lengths: Tensor | None = None
    inner: type | None = None

    def __repr__(self) -> str:
        return "<as many items as the input makes, which a file cannot have as outputs>"

    @classmethod
    def __torch_function__(cls, *args: object, **kwargs: object) -> Any:
        return NotImplemented  # With it, PyTorch lets a run pass for a tensor, as far as us.

    @property
    def count(self) -> Any:
        return (self.data if self.lengths is None else self.lengths).shape[0]

    def item_shape(self) -> list[Any]:
        """``None`` for the length that differs."""
        if self.axis is None:
            return list(self.data.shape[1:])
        return [None if axis == self.axis else n for axis, n in enumerate(self.data.shape)]


def has_run(value: Value) -> bool:
    return type(value) in (list, tuple) and any(type(item) is Run for item in value)


def has_varying_length(value: Value) -> bool:
    """Whether it is a sequence whose length is only known when the model runs."""
    if isinstance(value, Tensor):
        return bool(value.dim()) and isinstance(value.shape[0], torch.SymInt)
    return has_run(value) or isinstance(value, Steps)
