"""The parts of a Python object that can change, and how to read and write each."""

import array
import collections
import contextvars
import functools
import io
import operator
import pickle
import random
from collections.abc import Callable
from types import CellType, MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np
import torch

from opferry.compat.modules import MODULE_BOOKKEEPING, TENSOR_BOOKKEEPING
from opferry.compat.tracing import untraced

#: What a holder holds: the items of a sequence, or values by their keys.
Content = Any
#: The content of a place that has no value.
UNBOUND: Any = type("Unbound", (), {})()
CachedFunction = type(functools.cache(len))


class Attributes(NamedTuple):
    """All attributes of an object."""

    owner: object


class Variable(NamedTuple):
    """One name in a dict of globals, or in a class."""

    namespace: Any
    name: str


class DefaultType:
    """Stands for PyTorch's default type of floating-point numbers."""


class Packed(bytes):
    """The state of an array or a generator of random numbers, which is compared by value."""


def _refill(target: Any, items: object) -> None:
    target[:] = items


def _set_state(target: Any, state: object) -> None:
    target.__setstate__(state)


def _torch_state(generator: torch.Generator) -> np.ndarray:
    with untraced():
        return generator.get_state().numpy()


def _set_torch_state(generator: torch.Generator, state: np.ndarray) -> None:
    with untraced():
        generator.set_state(torch.from_numpy(state))


#: How to get and set the state of the types that hide it.
_HIDDEN: dict[Any, tuple[Callable[..., object], Callable[..., object]]] = {
    np.ndarray: (np.asarray, np.copyto),
    bytearray: (bytes, _refill),
    array.array: (lambda items: items, _refill),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (
        lambda generator: generator.bit_generator.state,
        lambda generator, state: setattr(generator.bit_generator, "state", state),
    ),
    torch.Generator: (_torch_state, _set_torch_state),
    **dict.fromkeys((io.StringIO, io.BytesIO), (lambda f: f.__getstate__(), _set_state)),
    DefaultType: (lambda _: torch.get_default_dtype(), lambda _, to: torch.set_default_dtype(to)),
    CachedFunction: (lambda f: f.cache_info().misses, lambda f, _: f.cache_clear()),
}
_CONTAINERS = (list, collections.deque, dict, set, CellType, contextvars.ContextVar)
#: A container, a cell, one of the two kinds above, or an object with a hidden state.
Holder = Any


def holders_of(value: object) -> list[Holder]:
    """The parts of one object that can change."""
    kind = type(value)
    if kind in _HIDDEN:
        is_fixed = isinstance(value, np.ndarray) and value.dtype.hasobject
        return [] if is_fixed else [value]
    own = [value] if issubclass(kind, _CONTAINERS) else []
    has_attributes = kind.__dictoffset__ or _slots_of(kind) or kind.__module__ == "_thread"
    return [*own, Attributes(value)] if has_attributes else own


def _find_slots(kind: type) -> tuple[str, ...]:
    members = (item for parent in kind.__mro__ for item in vars(parent).items())
    is_written_in_python = hasattr(kind, "__slots__")
    return tuple(n for n, m in members if is_written_in_python and type(m) is MemberDescriptorType)


_slots_of: Callable[[type], tuple[str, ...]] = functools.lru_cache(maxsize=1024)(_find_slots)


def _table_of(owner: object) -> dict[str, Any]:
    """Read past ``__getattribute__``, which may compute or import what it returns."""
    try:
        is_local = type(owner).__module__ == "_thread"
        return owner.__dict__ if is_local else object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return {}


def read(holder: Holder) -> Content:
    """A new list or dict of what the holder holds."""
    kind = type(holder)
    if kind is Attributes:
        owner = holder.owner
        is_tensor = issubclass(type(owner), torch.Tensor)
        ignored = TENSOR_BOOKKEEPING if is_tensor else MODULE_BOOKKEEPING
        slots = {n: getattr(owner, n) for n in _slots_of(type(owner)) if hasattr(owner, n)}
        return {k: v for k, v in (slots | _table_of(owner)).items() if k not in ignored}
    if kind is Variable:
        table = holder.namespace if isinstance(holder.namespace, dict) else vars(holder.namespace)
        return {holder.name: table[holder.name]} if holder.name in table else {}
    if kind is CellType or kind is contextvars.ContextVar:
        try:
            return {"": holder.cell_contents if kind is CellType else holder.get()}
        except (ValueError, LookupError):
            return {}
    if kind in _HIDDEN:
        return {"": Packed(pickle.dumps(_HIDDEN[kind][0](holder)))}
    if issubclass(kind, dict):
        return dict(_plain_type(holder).items(holder))
    return dict.fromkeys(holder) if issubclass(kind, set) else list(holder)


def _plain_type(table: dict[Any, Any]) -> Any:
    """A subclass, such as a model's output, may compute its items or forbid changes."""
    return collections.OrderedDict if isinstance(table, collections.OrderedDict) else dict


def write(holder: Holder, content: Content) -> None:
    """Make the holder hold the content, and nothing else."""
    kind = type(holder)
    if kind is Attributes or kind is Variable:
        now = read(holder)
        for name in {*now, *content}:
            if (value := content.get(name, UNBOUND)) is not now.get(name, UNBOUND):
                _store(holder[0], name, value, is_table=kind is Variable)
    elif kind is CellType:
        holder.cell_contents = content.get("")
        if not content:
            del holder.cell_contents
    elif kind is contextvars.ContextVar:
        holder.set(content.get(""))
    elif kind in _HIDDEN:
        _HIDDEN[kind][1](holder, pickle.loads(content[""]))  # We pickled it ourselves.
    elif issubclass(kind, dict):
        _plain_type(holder).clear(holder)
        for key, value in content.items():
            _plain_type(holder).__setitem__(holder, key, value)
    else:
        holder.clear()
        (holder.update if issubclass(kind, set) else holder.extend)(content)


def _store(owner: Any, name: str, value: object, is_table: bool) -> None:
    if isinstance(owner, type) or name in _slots_of(type(owner)):
        base: Any = type if isinstance(owner, type) else object
        base.__delattr__(owner, name) if value is UNBOUND else base.__setattr__(owner, name, value)
    elif value is UNBOUND:
        del (owner if is_table else _table_of(owner))[name]
    else:
        (owner if is_table else _table_of(owner))[name] = value


def is_same(a: Content, b: Content) -> bool:
    """Whether two contents are the very same objects, in the same order."""
    if len(a) != len(b):
        return False
    if isinstance(a, list):
        return all(map(operator.is_, a, b))
    pairs = ((x, b.get(key, UNBOUND)) for key, x in a.items())
    is_in_order = all(map(operator.is_, a, b)) or list(a) == list(b)
    return is_in_order and all(x is y or (type(x) is Packed and x == y) for x, y in pairs)


def items_of(content: Content) -> list[tuple[Any, Any]]:
    """The values of a content, each with its key or place."""
    return list(content.items() if isinstance(content, dict) else enumerate(content))
