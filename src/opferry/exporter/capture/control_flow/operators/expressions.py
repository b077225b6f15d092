"""Conditional expressions and comparisons. On plain values, they are Python's own."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opferry.compat.shapes import SYMBOLIC
from opferry.exporter.capture.control_flow.operators import keys, lookups
from opferry.exporter.capture.control_flow.operators.choices import (
    Thunk,
    decided,
    evaluate,
    once,
    one,
)
from opferry.exporter.capture.control_flow.operators.scalars import not_, truth
from opferry.exporter.capture.control_flow.syntax import sources
from opferry.exporter.capture.control_flow.syntax.converting import provided
from opferry.exporter.capture.control_flow.tracing import branches, lists
from opferry.exporter.capture.control_flow.tracing.recording import CURRENT
from opferry.exporter.capture.control_flow.values import (
    Condition,
    Range,
    Run,
    Value,
    all_of,
    any_of,
    has_run,
    is_traced,
    negation,
    number_type,
)


@provided
def choose(condition: Condition, then: Thunk, otherwise: Thunk, is_written: bool = False) -> Value:
    """``then() if condition else otherwise()``."""
    sides = lambda: evaluate(then), lambda: evaluate(otherwise)
    return once(lambda: branches.choose(condition, *sides, is_written))


@provided
def and_(first: Value, rest: Thunk) -> Value:
    return choose(truth(first), rest, lambda: False if type(first) is torch.SymBool else first)


@provided
def or_(first: Value, rest: Thunk) -> Value:
    return choose(truth(first), lambda: True if type(first) is torch.SymBool else first, rest)


@provided
def subject(value: Value) -> Value:
    """What a ``match`` statement looks at. Its patterns ask for the types of plain values."""
    if type(value) in (tuple, list, torch.Size) and not has_run(value):
        items = [subject(each) for each in value]
        return value if all(map(operator.is_, items, value)) else tuple(items)
    if type(value) is torch.SymBool:
        return decided(value)
    if has_run(value) or keys.is_traced_text(value):
        keys.refuse_text()
    return number_type(value)(value) if isinstance(value, SYMBOLIC) else one(value)  # type: ignore[misc]


def _relation(relation: Callable[..., Any], a: Value, b: Value) -> Value:
    if keys.is_traced_text(a) or keys.is_traced_text(b):
        keys.refuse_text()
    return sources.as_model(relation, a, b)


def _equal(a: Value, b: Value) -> Value:
    if has_run(a) or has_run(b):
        return False if a is None or b is None else _equal_lengths(a, b)
    for kind in (tuple, list):
        if isinstance(a, kind) and isinstance(b, kind) and any(map(_is_or_holds_traced, (a, b))):
            answers = (x is y or truth(_equal(x, y)) for x, y in zip(a, b, strict=True))
            return len(a) == len(b) and all_of(answers)
    if keys.is_traced_text(a) or keys.is_traced_text(b):
        return isinstance(a, str) and isinstance(b, str) and keys.equal_texts(a, b)
    return sources.as_model(operator.eq, a, b)


def _is_or_holds_traced(value: Value) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_is_or_holds_traced, value))
    return is_traced(value) or keys.is_traced_text(value)


def _equal_lengths(a: Value, b: Value) -> Condition:
    if len(a) and len(b):
        raise TypeError("A list whose length varies can only be compared with an empty one.")
    return not_(a or b)


def _unequal(a: Value, b: Value) -> Value:
    are_items = all(isinstance(x, tuple | list | str) for x in (a, b))
    return not_(_equal(a, b)) if are_items else sources.as_model(operator.ne, a, b)


def _contains(item: Value, items: Value) -> Condition:
    if is_traced(items) or (has_run(items) and all(type(x) is not Run or x.number for x in items)):
        return truth(((items if is_traced(items) else lists.stack(items)) == item).any())
    if lookups.is_keyed(items):
        if isinstance(item, Tensor):
            return any(_same(item, each) for each in items)
        if not keys.needs_search(item, items):
            return item in items
        return any_of(keys.equal_keys(item, each) for each in items)
    if type(items) is Range:
        return truth((items.tensor() == item).any())
    if isinstance(items, tuple | list | range) and any(map(_is_or_holds_traced, (item, items))):
        return any_of(x is item or truth(_equal(item, x)) for x in items)
    return _relation(operator.contains, items, item)


def _same(a: Value, b: Value) -> Condition:
    if a is b or (recording := CURRENT.get(None)) is None:
        return a is b
    if torch.SymBool in (type(a), type(b)):
        flag, other = (a, b) if type(a) is torch.SymBool else (b, a)
        if type(other) is bool:
            return flag if other else negation(flag)
    if number_type(a) is number_type(b) is not None and (is_traced(a) or is_traced(b)):
        return _equal(a, b)  # As for the small integers, of which Python has one each.
    for twin in recording.twins.get(id(a), ()):
        if twin.value is b:
            how = f"are one object on some paths only, and {sources.here()} asks whether they are"
            recording.keep_aliases(twin.site, how)
    return False


_COMPARISONS: dict[str, Callable[[Value, Value], Value]] = {
    "Eq": _equal,
    "NotEq": _unequal,
    **{
        name: functools.partial(_relation, getattr(operator, short))
        for name, short in (("Lt", "lt"), ("LtE", "le"), ("Gt", "gt"), ("GtE", "ge"))
    },
    "In": _contains,
    "NotIn": lambda a, b: negation(_contains(a, b)),
    "Is": _same,
    "IsNot": lambda a, b: negation(_same(a, b)),
}


@provided
def compare(left: Value, name: str, right: Value, *rest: Value) -> Value:
    """``rest`` has the name of each further comparison in a chain, and a thunk of its operand."""
    left, right = one(left), one(right)
    result = once(lambda: _COMPARISONS[name](left, right))
    if not rest:
        return result
    return and_(truth(result), lambda: truth(compare(right, rest[0], rest[1](), *rest[2:])))
