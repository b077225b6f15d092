"""The values that rewritten code holds in the place of Python's own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opferry.exporter.capture.control_flow.tracing.plan import Site

Condition = bool | torch.SymBool
NUMBERS: dict[type, Any] = {
    bool: bool | torch.SymBool,
    int: int | torch.SymInt,
    float: float | torch.SymFloat,
}
DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
#: The content of a variable that has no value.
UNBOUND: Any = type("Unbound", (), {})()


def number_type(value: Any) -> type | None:
    return next((kind for kind, types in NUMBERS.items() if isinstance(value, types)), None)


def negation(condition: Condition) -> Condition:
    return not condition if isinstance(condition, bool) else torch.sym_not(condition)


@dataclass(eq=False)
class Choice:
    """One of several values that a graph cannot hold in one, such as ``None`` and a tensor.

    A statement that reads it is traced once for each. Exactly one of the conditions holds.
    """

    options: list[tuple[Condition, Any]]
    site: Site


@dataclass(eq=False)
class Lost:
    """A variable that a loop sets and does not carry, in the hope that nothing reads it."""

    site: Site


class Steps:
    """A sequence whose length is only known when the model runs."""

    def __init__(self, count: Any, item: Callable[[Any], Any]) -> None:
        self.count, self.item = count, item  # No count if it never ends.

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return int(self.count)

    def __iter__(self) -> Iterator[Any]:
        return map(self.item, range(self.count))


class Range(Steps):
    def __init__(self, start: Any, stop: Any, step: Any) -> None:
        sign = 1 if step > 0 else -1
        count = torch.sym_max(((stop - start) * sign + step * sign - 1) // (step * sign), 0)
        super().__init__(count, lambda index: start + index * step)

    def tensor(self) -> Tensor:
        return self.item(torch.arange(self.count))


@dataclass(eq=False, repr=False)
class Run:
    """Stands in a list or tuple for any number of its items, all tensors or all numbers.

    They are stacked in ``data``. Or, if they differ in length, they are concatenated along
    ``axis``, and ``lengths`` has the length of each.
    """

    data: Tensor
    number: type | None = None
    axis: int | None = None
    lengths: Tensor | None = None

    def __repr__(self) -> str:
        return "<as many items as the input makes, which a file cannot have as outputs>"

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented  # With it, PyTorch lets a run pass for a tensor, as far as us.

    @property
    def count(self) -> Any:
        return (self.data if self.lengths is None else self.lengths).shape[0]

    def item_shape(self) -> list[Any]:
        """``None`` for the length that differs."""
        if self.axis is None:
            return list(self.data.shape[1:])
        return [None if axis == self.axis else n for axis, n in enumerate(self.data.shape)]


def has_run(value: Any) -> bool:
    return type(value) in (list, tuple) and any(type(item) is Run for item in value)


def varies_in_length(value: Any) -> bool:
    """Whether it is a sequence that only rewritten code can read, or a tuple that holds one."""
    items = (value, *value) if type(value) is tuple else (value,)
    return any(isinstance(item, Steps) or has_run(item) for item in items)
