"""The Python state that a branch or loop can reach, to compare it and to put it back."""

import collections
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator
from types import BuiltinMethodType, CellType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from opferry.compat.shapes import SYMBOLIC
from opferry.exporter.capture.control_flow.syntax import sources
from opferry.exporter.capture.control_flow.tracing.values import UNBOUND, Choice, Run, Steps
from opferry.exporter.diagnostics.origin import is_installed

_SEQUENCES = list | collections.deque
_LEAVES = (torch.Tensor, str, bytes, int, float, type(None), ModuleType, Run, *SYMBOLIC)
# Every module has these, and no forward method changes what they mean.
_BOOKKEEPING = {*vars(torch.nn.Module()), "_flat_weights", "_flat_weight_refs"} - {
    "_parameters",
    "_buffers",
    "_modules",
    "training",
}
_LARGEST_ARRAY = 1 << 20
#: Among the constants of each code object that rewriting made.
REWRITTEN = "opferry: rewritten"


class Attributes:
    """The attributes of an object or class, or some globals, as one holder."""

    def __init__(self, owner: Any, names: Iterable[str] | None = None) -> None:
        self.owner, self.names = owner, names


def read(holder: Any) -> Any:
    """A list or a dict of what it holds."""
    if isinstance(holder, CellType):
        try:
            return {"": holder.cell_contents}
        except ValueError:
            return {}
    if isinstance(holder, Attributes):
        owner, names = holder.owner, holder.names
        if names is not None:
            return {name: owner[name] for name in names if name in owner}
        slots = (getattr(kind, "__slots__", ()) for kind in type(owner).__mro__)
        filled = (n for each in slots for n in each if n[:2] != "__" and hasattr(owner, n))
        found = {name: getattr(owner, name) for name in filled} | dict(
            getattr(owner, "__dict__", {})
        )
        ignored = _BOOKKEEPING if isinstance(owner, torch.nn.Module) else ()
        return {k: v for k, v in found.items() if k not in ignored and k[:2] != "__"}
    if isinstance(holder, set):
        return dict.fromkeys(holder)
    return dict(holder.items()) if isinstance(holder, dict) else list(holder)


def write(holder: Any, content: Any) -> None:
    if isinstance(holder, CellType):
        holder.cell_contents = content.get("")
        if not content:
            del holder.cell_contents
    elif isinstance(holder, Attributes):
        owner, now = holder.owner, read(holder)
        for name in {*now, *content}:
            value = content.get(name, UNBOUND)
            if value is now.get(name, UNBOUND):
                continue
            table = owner if holder.names is not None else getattr(owner, "__dict__", None)
            if not isinstance(table, dict):
                delattr(owner, name) if value is UNBOUND else setattr(owner, name, value)
            elif value is UNBOUND:
                del table[name]
            else:
                table[name] = value
    elif isinstance(holder, dict):
        # A subclass, such as a model's output, may forbid these.
        base: Any = collections.OrderedDict if isinstance(holder, collections.OrderedDict) else dict
        base.clear(holder)
        for key, value in content.items():
            base.__setitem__(holder, key, value)
    else:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(content)


def is_same(a: Any, b: Any) -> bool:
    if len(a) != len(b):
        return False
    if isinstance(a, dict):
        return all(b.get(key, UNBOUND) is value for key, value in a.items())
    return all(map(operator.is_, a, b))


def holders_of(value: Any) -> list[Any]:
    """The parts of one object that can change."""
    own = [value] if isinstance(value, _SEQUENCES | dict | set | CellType) else []
    has_attributes = hasattr(value, "__dict__") or getattr(type(value), "__slots__", None)
    return [*own, Attributes(value)] if has_attributes else own


def _progress(value: Any) -> Any:
    """Of an object that cannot be put back: something that changes when it does."""
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.nbytes < _LARGEST_ARRAY else None
    if isinstance(value, GeneratorType):
        frame = value.gi_frame
        return frame and (frame.f_lasti, [id(each) for each in frame.f_locals.values()])
    try:
        return repr(value.__reduce__()) if isinstance(value, itertools.count) else _left(value)
    except TypeError:
        return None


def _left(iterator: Any) -> Any:
    inner = iterator.__reduce__()[1:] if isinstance(iterator, enumerate | zip | map) else ()
    nested = [_left(each) for each in itertools.chain(*inner[:1]) if isinstance(each, Iterator)]
    return operator.length_hint(iterator), nested


class World:
    """Every holder that the roots lead to, with what it holds now."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.holders: dict[Any, Any] = {}
        self.before: dict[Any, Any] = {}
        #: The names of the variables of rewritten functions, which alone may hold a ``Choice``.
        self.variables: dict[Any, str] = {}
        self.seen: dict[int, Any] = {}
        self._unrestorable: list[tuple[Any, Any]] = []
        pending = list(roots)
        while pending:
            value = pending.pop()
            if not isinstance(value, _LEAVES) and id(value) not in self.seen:
                self.seen[id(value)] = value
                pending += self._visit(value)

    def _visit(self, value: Any) -> Iterator[Any]:
        if isinstance(value, FunctionType):
            yield from self._visit_function(value)
        elif isinstance(value, MethodType):
            yield from (value.__self__, value.__func__)
        elif isinstance(value, BuiltinMethodType):
            yield value.__self__
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, tuple | frozenset):
            yield from value
        elif isinstance(value, Choice):
            yield from (option for _, option in value.options)
        elif isinstance(value, np.ndarray | Iterator):
            self._unrestorable.append((value, _progress(value)))
        elif isinstance(value, type):
            if _is_readers(value):
                yield from self._hold((id(value), 0), Attributes(value))
                yield from value.__bases__
        elif isinstance(value, Steps) or not _is_machinery(value):
            yield type(value)
            for place, holder in enumerate(holders_of(value)):
                yield from self._hold((id(value), place), holder)

    def _visit_function(self, function: FunctionType) -> Iterator[Any]:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if REWRITTEN in code.co_consts:
                self.variables[id(cell), 0] = name
            yield cell
        is_readers = sources.is_model(code.co_filename) and not is_installed(code.co_filename)
        if is_readers or REWRITTEN in code.co_consts:
            yield from (function.__defaults__, function.__dict__ or None)
            codes = [code]
            for each in codes:
                codes += [inner for inner in each.co_consts if isinstance(inner, type(code))]
                for name in each.co_names:
                    key = id(function.__globals__), name
                    if key not in self.holders and name in function.__globals__:
                        yield from self._hold(key, Attributes(function.__globals__, [name]))

    def _hold(self, key: Any, holder: Any) -> Iterable[Any]:
        self.holders[key] = holder
        content = self.before[key] = read(holder)
        return content.values() if isinstance(content, dict) else content

    def changes(self) -> dict[Any, Any]:
        """What each holder that has changed holds now."""
        now = ((key, read(holder)) for key, holder in self.holders.items())
        return {key: content for key, content in now if not is_same(self.before[key], content)}

    def restore(self) -> dict[Any, Any]:
        """Put everything back, and return the changes."""
        changes = self.changes()
        for key in changes:
            write(self.holders[key], self.before[key])
        return changes

    def spent(self) -> Any:
        """An iterator or array that has changed, if there is one."""
        return next((each for each, then in self._unrestorable if _progress(each) != then), None)


def _is_machinery(value: Any) -> bool:
    package = str(type(value).__module__)
    return package.startswith(("opferry.", "logging", "threading", "torch.fx", "torch._", "sympy"))


def _is_readers(kind: type) -> bool:
    functions = (each for each in vars(kind).values() if isinstance(each, FunctionType))
    paths = [function.__code__.co_filename for function in functions]
    return any(sources.is_model(path) and not is_installed(path) for path in paths)
