"""What rewritten code calls in the place of Python's operators. On plain values, they are those."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from opferry.compat.shapes import SYMBOLIC
from opferry.exporter.capture.control_flow.operators import calls, emptiness
from opferry.exporter.capture.control_flow.operators.choices import (
    Split,
    evaluate,
    leave,
    once,
    one,
)
from opferry.exporter.capture.control_flow.operators.names import Name, joined
from opferry.exporter.capture.control_flow.operators.scalars import (
    both,
    either,
    is_traced,
    not_,
    number,
    truth,
)
from opferry.exporter.capture.control_flow.operators.statements import Frame, for_each
from opferry.exporter.capture.control_flow.syntax import sources, swapping
from opferry.exporter.capture.control_flow.tracing import branches, lists
from opferry.exporter.capture.control_flow.tracing.plan import Refusal, Restart
from opferry.exporter.capture.control_flow.tracing.recording import CURRENT
from opferry.exporter.capture.control_flow.tracing.values import (
    Choice,
    Condition,
    Range,
    Run,
    Steps,
    has_run,
    negation,
    varies_in_length,
)

__all__ = ["Frame", "evaluate", "joined", "leave", "not_", "one", "truth"]

Thunk = Callable[[], Any]
#: What a bare ``except`` of the model must let through.
CONTROL = (Restart, Refusal, Split)


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if CURRENT.get(None) is None:
        return function(*args, **kwargs)
    if function is getattr and len(args) == 2 and type(args[1]) is Name:
        return once(lambda: _named(args[1], dir(args[0]), functools.partial(getattr, args[0])))
    if replacement := calls.replacement_of(function, args):
        if function in (list, tuple) and type(args[0]) is Steps:
            return function(gather(args[0], lambda item: [item]))
        if (result := once(lambda: replacement(*args, **kwargs))) is not NotImplemented:
            return result
    given = (*args, *kwargs.values())
    if any(map(varies_in_length, given)):
        swapping.rewrite_now(CURRENT.get().plan, function)
    if any(isinstance(each, torch.SymBool) for each in given) and not _takes_conditions(function):
        args, kwargs = tuple(map(_decided, args)), {k: _decided(v) for k, v in kwargs.items()}
    return once(lambda: function(*args, **kwargs))


def _takes_conditions(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    return name.startswith(("_check", "sym_", "guard_", "statically_")) or name in (
        "append",
        "print",
    )


def _decided(value: Any) -> Any:
    """Code that is not rewritten may ask ``flag is True``, so it gets each answer in turn."""
    if not isinstance(value, torch.SymBool):
        return value
    if isinstance(value := branches.settled(value), bool):
        return value
    raise Split(value, sources.here())


def choose(condition: Condition, then: Thunk, otherwise: Thunk, is_written: bool = False) -> Any:
    sides = lambda: evaluate(then), lambda: evaluate(otherwise)
    return once(lambda: branches.choose(condition, *sides, is_written))


def and_(first: Any, rest: Thunk) -> Any:
    condition = truth(first)
    return choose(condition, rest, lambda: False if isinstance(first, torch.SymBool) else first)


def or_(first: Any, rest: Thunk) -> Any:
    condition = truth(first)
    return choose(condition, lambda: True if isinstance(first, torch.SymBool) else first, rest)


def _equal(a: Any, b: Any) -> Any:
    if has_run(a) or has_run(b):
        return False if a is None or b is None else _equal_lengths(a, b)
    for kind in (tuple, list):
        if isinstance(a, kind) and isinstance(b, kind) and any(map(is_traced, (*a, *b))):
            answers = (x is y or truth(_equal(x, y)) for x, y in zip(a, b, strict=True))
            return len(a) == len(b) and functools.reduce(both, answers, True)
    return emptiness.compare(operator.eq, a, b)


def _equal_lengths(a: Any, b: Any) -> Any:
    if len(a) and len(b):
        raise TypeError("A list whose length varies can only be compared with an empty one.")
    return lists.length_of(a or b) == 0


def _unequal(a: Any, b: Any) -> Any:
    return (
        not_(_equal(a, b))
        if isinstance(a, tuple | list) and isinstance(b, tuple | list)
        else emptiness.compare(operator.ne, a, b)
    )


def _contains(item: Any, items: Any) -> Any:
    if is_traced(items) or (has_run(items) and all(type(x) is not Run or x.number for x in items)):
        return truth(((items if is_traced(items) else lists.stack(items)) == item).any())
    if isinstance(items, tuple | list | set | frozenset | range | dict):
        if is_traced(item) and not (isinstance(item, Tensor) and isinstance(items, set | dict)):
            return functools.reduce(either, (x is item or truth(item == x) for x in items), False)
        if isinstance(items, tuple | list) and any(isinstance(x, SYMBOLIC) for x in items):
            return functools.reduce(either, (truth(x == item) for x in items), False)
    return item in items


def _same(a: Any, b: Any) -> Any:
    if isinstance(a, torch.SymBool) and isinstance(b, bool):
        return a if b else negation(a)
    return a is b


_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Eq": _equal,
    "NotEq": _unequal,
    "Lt": functools.partial(emptiness.compare, operator.lt),
    "LtE": functools.partial(emptiness.compare, operator.le),
    "Gt": functools.partial(emptiness.compare, operator.gt),
    "GtE": functools.partial(emptiness.compare, operator.ge),
    "In": _contains,
    "NotIn": lambda a, b: negation(_contains(a, b)),
    "Is": _same,
    "IsNot": lambda a, b: negation(_same(a, b)),
}


def compare(left: Any, name: str, right: Any, *rest: Any) -> Any:
    """``rest`` has the name of each further comparison in a chain, and a thunk of its operand."""
    result = _COMPARISONS[name](left, right)
    if not rest:
        return result
    return and_(truth(result), lambda: truth(compare(right, rest[0], rest[1](), *rest[2:])))


def item(owner: Any, key: Any) -> Any:
    if isinstance(owner, Tensor):
        return owner[key]
    if has_run(owner) or type(owner) is Range:
        return once(lambda: lists.item_in(owner, key))
    if type(key) is Name and hasattr(owner, "keys"):
        return once(lambda: _named(key, list(owner.keys()), owner.__getitem__))
    is_index = isinstance(key, torch.SymInt) or (is_traced(key) and not isinstance(owner, Mapping))
    if is_index and hasattr(owner, "__len__") and not hasattr(owner, "shape"):
        return once(lambda: _picked(owner, number(key)))
    return owner[key]


def _named(name: Name, known: list[Any], look_up: Callable[[str], Any]) -> Any:
    if name in known or not (found := name.among(known)):
        return look_up(name)
    return _picked({number: look_up(each) for number, each in found.items()}, name.number)


def _picked(owner: Any, index: Any) -> Any:
    """An item of a Python container, such as one of several experts."""
    if not isinstance(index, torch.SymInt):
        return owner[index]
    recording, site = CURRENT.get(), sources.here()
    if recording.unrollable & recording.merged_at(index):
        raise IndexError("Its index picks one of several Python objects.")
    if isinstance(owner, Mapping):
        options = [(index == key, value) for key, value in owner.items()]
    else:
        count = len(owner)
        options = [(either(index == k, index == k - count), owner[k]) for k in range(count)]
        if recording.known(index >= 0):
            options = [(index == k, owner[k]) for k in range(count)]
    branches.demand(functools.reduce(either, (each for each, _ in options), False), site, True)
    return Choice(options, site)


def unpack(value: Any, count: int) -> Any:
    """For ``a, b = value``, which raises unless there are that many."""
    if not (steps := lists.steps_of(value)):
        return value
    if (known := CURRENT.get().known(steps.count == count)) is None:
        branches.demand(steps.count == count, sources.here(), is_kept=True)
    return [steps.item(place) for place in range(count if known is not False else 0)]


def gather(items: Iterable[Any], make: Callable[[Any], list[Any]]) -> list[Any]:
    """A list comprehension. ``make`` gives the results for one item."""
    steps, site = lists.steps_of(items), sources.here()
    if steps is None or CURRENT.get().plan.has(site, "unroll"):
        return [x for each in steps or items for x in once(functools.partial(_made, make, each))]
    results: list[Any] = []

    def run(each: Any) -> None:
        results.extend(one(_made(make, each)))

    def loop() -> list[Any]:
        for_each(steps, run, lambda step: step < steps.count, site)
        return results

    return once(loop)


def _made(make: Callable[[Any], list[Any]], each: Any) -> Any:
    return evaluate(lambda: make(each))


def generate(items: Iterable[Any], make: Callable[[Any], list[Any]]) -> Any:
    """A generator expression. It stays lazy unless the number of its items varies."""
    if lists.steps_of(items):
        return gather(items, make)

    def results(iterator: Iterator[Any]) -> Iterator[Any]:
        for each in iterator:
            yield from one(_made(make, each))

    return results(iter(items))
