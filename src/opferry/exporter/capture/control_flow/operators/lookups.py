"""Items and attributes, by an index or a key that may depend on the input."""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from opferry.exporter.capture.control_flow.operators import keys
from opferry.exporter.capture.control_flow.operators.choices import once, one
from opferry.exporter.capture.control_flow.operators.scalars import number
from opferry.exporter.capture.control_flow.syntax import sources
from opferry.exporter.capture.control_flow.syntax.converting import provided
from opferry.exporter.capture.control_flow.tracing import branches, lists
from opferry.exporter.capture.control_flow.tracing.recording import CURRENT
from opferry.exporter.capture.control_flow.values import (
    Choice,
    Condition,
    Number,
    Range,
    Value,
    any_of,
    either,
    has_run,
    is_traced,
    number_type,
)

_WITH_KEY = {"get", "pop", "setdefault", "add", "remove", "discard", "__contains__", "__getitem__"}
_WITH_NAME = (getattr, hasattr, setattr, delattr)


def is_keyed(owner: object) -> bool:
    """Whether the object finds its items by hash."""
    kinds = Mapping | set | frozenset | torch.nn.ModuleDict | torch.nn.ParameterDict
    return issubclass(type(owner), kinds)


def is_lookup(function: object) -> bool:
    """Whether the call looks for a key or a name."""
    is_method = is_keyed(getattr(function, "__self__", None))
    is_by_name = any(function is each for each in _WITH_NAME)
    return is_by_name or (is_method and getattr(function, "__name__", "") in _WITH_KEY)


def call_with_key(function: Value, args: Sequence[Value]) -> Any:
    """The function and arguments of a look-up, with a key that Python can find."""
    if not args or not is_lookup(function):
        return NotImplemented
    if is_keyed(owner := function.__self__):
        return function, (keys.resolved(args[0], owner), *args[1:])
    owner, name, *rest = args
    if not keys.is_traced_text(name):
        return function, (owner_of(owner, name) if function is not hasattr else owner, name, *rest)
    if function is getattr and not rest:
        return (lambda: _picked_by_key(name, dir(owner), functools.partial(getattr, owner))), ()
    return function, (owner, keys.resolved(name, dir(owner)), *rest)


@provided
def owner_of(owner: Value, name: str) -> Value:
    """The object whose attribute is about to be set. Of a module or class, that is watched."""
    recording = CURRENT.get(None)
    if recording and issubclass(type(owner), ModuleType | type) and isinstance(name, str):
        for snapshot in recording.snapshots if not name.startswith("__") else ():
            snapshot.hold(owner, name)
    return one(owner)


@provided
def item(owner: Value, key: Value) -> Value:
    """``owner[key]``."""
    if isinstance(owner, Tensor) or CURRENT.get(None) is None:
        return owner[key]
    if has_run(one(owner)) or type(owner) is Range:
        return once(lambda: lists.item_in(owner, key))
    if keys.is_traced_text(owner):
        keys.refuse_text()
    if is_keyed(owner) and keys.needs_search(key, owner):
        if hasattr(owner, "__missing__"):
            return owner[keys.resolved(key, owner)]
        return once(lambda: _picked_by_key(key, list(owner), owner.__getitem__))
    is_sequence = not is_keyed(owner) and is_traced(key) and hasattr(owner, "__len__")
    if is_sequence and not hasattr(owner, "shape"):
        return once(lambda: _picked_by_index(owner, number(key)))
    return owner[key]


def _choice(options: list[tuple[Condition, Value]]) -> Choice:
    branches.demand(any_of(each for each, _ in options), sources.here())
    return Choice(options, sources.here())


def _picked_by_key(key: Value, known: Sequence[Value], look_up: Callable[[Value], Value]) -> Value:
    matches = [(keys.equal_keys(key, each), each) for each in known]
    options = [(c, look_up(each)) for c, each in matches if CURRENT.get().known(c) is not False]
    if not options:
        raise KeyError(key)
    return _choice(options)


def _picked_by_index(owner: Sequence[Value], index: Number) -> Value:
    """An item of a Python sequence, such as one of several experts."""
    if not isinstance(index, torch.SymInt):
        return owner[index]
    recording, count = CURRENT.get(), len(owner)
    if recording.unrollable & recording.merged_at(index):
        if set(map(number_type, owner)) in ({int}, {float}):
            return lists.item_in(owner, index)
        raise IndexError("Its index picks one of several Python objects.")
    is_from_start = recording.known(index >= 0)
    places = ((index == k, not is_from_start and index == k - count) for k in range(count))
    return _choice([(either(*each), owner[k]) for k, each in enumerate(places)])


class _Items:
    """Stands for a container in an assignment to one of its items."""

    def __init__(self, owner: Value) -> None:
        self.owner = owner

    def _key(self, key: Value) -> Value:
        if has_run(self.owner):
            lists.refuse_use("changes an item of")
        return keys.resolved(key, self.owner) if is_keyed(self.owner) else key

    def __getitem__(self, key: Value) -> Value:
        return one(self.owner[self._key(key)])

    def __setitem__(self, key: Value, value: Value) -> None:
        if type(self.owner) is list and has_run(self.owner) and not isinstance(key, slice):
            return lists.set_item(self.owner, number(key), value)
        self.owner[self._key(key)] = value

    def __delitem__(self, key: Value) -> None:
        del self.owner[self._key(key)]


@provided
def items_of(owner: Value) -> Value:
    """For ``owner[key] = value`` and ``del owner[key]``."""
    return owner if isinstance(owner, Tensor) or CURRENT.get(None) is None else _Items(one(owner))
