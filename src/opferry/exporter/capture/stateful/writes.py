"""Notice whether a capture writes to the model, and take back what it leaves outside the model."""

import contextlib
import contextvars
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch

from opferry.compat.state import around_forward, write_counts
from opferry.compat.tracing import FakeTensor
from opferry.exporter.state.snapshot import contents, entries, holders, holds, refill

_WRITTEN: contextvars.ContextVar[set[str]] = contextvars.ContextVar("written")
_TRACED = (FakeTensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_CachedFunction = type(functools.cache(len))


@contextlib.contextmanager
def noting_writes() -> Iterator[set[str]]:
    """The names of the tensors and numbers that the captures in this block change."""
    token = _WRITTEN.set(set())
    try:
        yield _WRITTEN.get()
    finally:
        _WRITTEN.reset(token)


@contextlib.contextmanager
def _noted(model: torch.nn.Module) -> Iterator[None]:
    before = contents(model)
    versions = write_counts(before)
    try:
        yield
    finally:
        after = contents(model)
        counts, weights = write_counts(after), set(map(id, model.parameters()))
        _WRITTEN.get(set()).update(
            name
            for name, x in after.items()
            # An RNN puts its weights in a list of its own, which is no change.
            if (x is not before.get(name) and id(x) not in weights)
            or (x is before.get(name) and counts.get(name) != versions.get(name))
        )


def _is_traced(value: Any) -> bool:
    held = (item for _, holder in holders([value]) for _, item in entries(holder))
    items = (x for item in held for x in (item if isinstance(item, tuple) else (item,)))
    return any(isinstance(item, _TRACED) for item in items)


def _namespaces(model: torch.nn.Module) -> list[Any]:
    """The classes of the model's own code, and the Python modules that define them."""
    kinds = {parent for each in model.modules() for parent in type(each).__mro__[:-1]}
    own = [kind for kind in kinds if not kind.__module__.startswith(("torch.", "opferry."))]
    return [*own, *filter(None, {sys.modules.get(kind.__module__) for kind in own})]


@contextlib.contextmanager
def _without_leaks(model: torch.nn.Module) -> Iterator[None]:
    """A cache may also be a global, a class attribute or a ``functools.lru_cache``."""
    spaces = [(space, dict(vars(space))) for space in _namespaces(model)]
    held = [x for _, saved in spaces for name, x in saved.items() if not name.startswith("__")]
    held += [x.__func__ for x in held if type(x) is staticmethod]
    tables = [(x, entries(x)) for x in held if issubclass(type(x), dict | list)]
    functions = [(x, x.cache_info().misses) for x in held if type(x) is _CachedFunction]
    try:
        yield
    finally:
        for space, saved in spaces:
            for name, value in list(vars(space).items()):
                if value is not saved.get(name) and _is_traced(value):
                    _WRITTEN.get(set()).add(f"{space.__name__}.{name}")
                    setattr(space, name, saved[name]) if name in saved else delattr(space, name)
        for table, items in tables:
            if not holds(table, items) and _is_traced(table):
                _WRITTEN.get(set()).add("a global container")
                refill(table, items)
        for function, misses in functions:
            if function.cache_info().misses != misses:
                function.cache_clear()


@contextlib.contextmanager
def writes_watched(model: torch.nn.Module, strict: bool) -> Iterator[None]:
    with _without_leaks(model), around_forward(_noted):
        yield
    if strict:  # That capture shows no writes, so the model has to be run.
        _WRITTEN.get(set()).add("its attributes")
