"""The one walker over Python objects: what they hold now, to compare it and to put it back."""

import collections
import dis
import functools
import inspect
import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from opferry.compat.shapes import SYMBOLIC
from opferry.exporter.diagnostics.origin import is_model
from opferry.exporter.state.holders import (
    Attributes,
    CachedFunction,
    Content,
    Holder,
    Variable,
    holders_of,
    is_same,
    items_of,
    read,
    write,
)

#: The id of an object and the place of a holder in it, or the id of a namespace and a name.
Key = tuple[int, int | str]
Changes = dict[Key, Content]
#: Among the constants of each code object that conversion made.
CONVERTED = "opferry: converted"
_STORE_GLOBAL = dis.opmap["STORE_GLOBAL"]
_PLAIN = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, *SYMBOLIC})
_TABLES = ("_modules", "_buffers", "_parameters")  # A reader's name for an attribute skips these.
# Their objects lead to the whole process, and decide no result.
_MACHINERY = (
    *("opferry.exporter.capture", "opferry.exporter.program", "opferry.exporter.state.snapshot"),
    *("logging", "threading", "typing", "importlib", "_frozen", "_io", "enum", "weakref"),
    *("torch.fx", "torch._", "torch.jit", "sympy", "_pytest"),
)
# Packages whose classes and globals hold nothing of a model's.
_CLOSED = ("sys", "builtins", "torch", "opferry")


class Transparent:
    """An object of ours that stands for some of the model's, which the walker looks at."""

    def parts(self) -> Iterable[object]:
        return ()


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> frozenset[str]:
    """Every global or attribute that the code may name."""
    inner = (names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    words = (each for each in code.co_consts if isinstance(each, str) and each.isidentifier())
    return frozenset(name for name in (*code.co_names, *words) if name[:2] != "__").union(*inner)


@functools.lru_cache(maxsize=4096)
def _assigned_globals(code: CodeType) -> frozenset[str]:
    inner = (_assigned_globals(each) for each in code.co_consts if isinstance(each, CodeType))
    stores = dis.get_instructions(code) if _STORE_GLOBAL in code.co_code[::2] else ()
    return frozenset(each.argval for each in stores if each.opcode == _STORE_GLOBAL).union(*inner)


def _joined(prefix: str, key: object) -> str:
    if isinstance(key, str) and (not key or key in _TABLES):
        return prefix
    return f"{prefix}.{key}" if prefix else str(key)


def _leaves(name: str, value: object) -> Iterator[tuple[str, Any]]:
    if isinstance(value, tuple):
        for place, item in enumerate(value):
            yield from _leaves(_joined(name, place), item)
    else:
        yield name, value


class Snapshot:
    """Every holder that the roots lead to, with what it holds now.

    Globals, modules and classes lead to the whole process. So only those of their entries are
    followed that a function names, once ``enter`` is told that it runs.
    """

    def __init__(
        self, roots: Iterable[object], on_class: Callable[[type], None] | None = None
    ) -> None:
        self.holders: dict[Key, Holder] = {}
        self.before: Changes = {}
        #: The shortest name of each holder, such as ``layers.0.cache``.
        self.paths: dict[Key, str] = {}
        #: The names of the variables of converted functions.
        self.variables: dict[Key, str] = {}
        self.seen: dict[int, Any] = {}
        self.functions: dict[tuple[int, int], FunctionType] = {}
        self._names: set[str] = set()
        self._namespaces: dict[int, tuple[Any, str]] = {}
        self._on_class = on_class
        self.add(("", root) for root in roots)

    def add(self, named: Iterable[tuple[str, object]]) -> None:
        """Walk on from more objects, which have not changed since the snapshot began."""
        pending = collections.deque(named)
        while pending:
            path, value = pending.popleft()
            if type(value) not in _PLAIN and id(value) not in self.seen:
                self.seen[id(value)] = value
                pending += self._visit(path, value)

    def enter(self, function: FunctionType, is_watched: bool = True) -> None:
        """Follow what the function names. If its calls are not watched, follow those too."""
        key = id(function.__code__), id(function.__globals__)
        if key in self.functions:
            return
        self.functions[key], names = function, names_in(function.__code__)
        self.add(self._namespace(function.__globals__, function.__globals__.get("__name__", "")))
        self.follow(names)
        for name in _assigned_globals(function.__code__):
            self.hold(function.__globals__, name)
        for name in () if is_watched else names:
            found = (_table(space).get(name) for space, _ in list(self._namespaces.values()))
            for each in found:
                if type(each) is CachedFunction:
                    self._hold((id(each), 0), each, name)
                elif type(each) is FunctionType and is_model(each.__code__.co_filename):
                    self.enter(each, is_watched)

    def follow(self, names: Iterable[str]) -> None:
        """Look at these entries of every namespace, also of those that turn up later."""
        if new := set(names) - self._names:
            self._names |= new
            for namespace, path in list(self._namespaces.values()):
                self.add(self._entries(namespace, path, new))

    def hold(self, namespace: object, name: str) -> None:
        """Watch one entry of a module or class, which need not exist yet."""
        table = namespace if isinstance(namespace, type | dict) else vars(namespace)
        if (id(table), name) not in self.holders:
            self.add(self._hold((id(table), name), Variable(table, name), _name_of(table)))

    def _namespace(self, namespace: object, path: str) -> list[tuple[str, object]]:
        if id(namespace) in self._namespaces:
            return []
        self._namespaces[id(namespace)] = namespace, path
        return self._entries(namespace, path, self._names)

    def _entries(self, namespace: Any, path: str, names: set[str]) -> list[tuple[str, object]]:
        table, found = _table(namespace), []
        for name in sorted(names & table.keys()):
            if not isinstance(table[name], property) and name not in ("forward", "backward"):
                found += self._hold((id(namespace), name), Variable(namespace, name), path)
        return found

    def _visit(self, path: str, value: Any) -> Iterable[tuple[str, object]]:
        kind = type(value)
        if issubclass(kind, tuple | frozenset):
            return [(_joined(path, place), item) for place, item in enumerate(value)]
        if kind is FunctionType:
            return self._visit_function(path, value)
        if issubclass(kind, type):
            return self._visit_class(value)
        if issubclass(kind, ModuleType):
            name = vars(value).get("__name__", "")
            is_closed = name.partition(".")[0] in _CLOSED
            return () if is_closed else self._namespace(vars(value), name)
        if issubclass(kind, Transparent):
            parts = value.parts()
        elif kind in (MethodType, BuiltinMethodType, staticmethod, classmethod):
            parts = getattr(value, "__self__", None), getattr(value, "__func__", None)
        elif kind is functools.partial:
            parts = value.func, value.args, value.keywords
        elif kind is CachedFunction or self._is_machinery(kind):
            parts = ()
        else:
            held = (self._hold((id(value), n), h, path) for n, h in enumerate(holders_of(value)))
            return [(path, kind), *(each for items in held for each in items)]
        return [(path, part) for part in parts]

    @staticmethod
    def _is_machinery(kind: type) -> bool:
        is_ours = str(kind.__module__).startswith(_MACHINERY)
        is_data = issubclass(kind, torch.Tensor | torch.Generator | torch.nn.Module)
        return is_ours and not is_data and kind not in (io.StringIO, io.BytesIO)

    def _visit_class(self, kind: type) -> Iterable[tuple[str, object]]:
        package = str(kind.__module__)
        if package.partition(".")[0] in _CLOSED and not package.startswith("torch.distributions"):
            return ()
        if self._on_class:
            self._on_class(kind)
        return [*self._namespace(kind, kind.__name__), *(("", base) for base in kind.__bases__)]

    def _visit_function(self, path: str, function: FunctionType) -> Iterator[tuple[str, object]]:
        code = function.__code__
        is_models = is_model(code.co_filename) or CONVERTED in code.co_consts
        if is_models or "__wrapped__" in vars(function) or "opferry" in str(function.__module__):
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                if CONVERTED in code.co_consts:
                    self.variables[id(cell), 0] = name
                yield _joined(path, name), cell
        if is_models and not code.co_qualname.rpartition(".")[2].startswith("_opferry_"):
            yield from ((path, function.__defaults__), (path, function.__kwdefaults__))
            yield from self._hold((id(function), 0), Attributes(function), path)

    def _hold(self, key: Key, holder: Holder, path: str) -> list[tuple[str, object]]:
        if key in self.holders:
            return []
        self.holders[key], self.paths[key] = holder, path
        content = self.before[key] = read(holder)
        return [(_joined(path, k), x) for k, x in items_of(content) if type(x) not in _PLAIN]

    def changes(self) -> Changes:
        """What each holder that has changed holds now. A lazy import is no change."""
        now = ((key, read(holder)) for key, holder in self.holders.items())
        return {
            key: content
            for key, content in now
            if not is_same(self.before[key], content)
            and (self.before[key] or isinstance(key[1], int) or not _is_code(content[key[1]]))
        }

    def restore(self) -> Changes:
        """Put everything back, and return the changes."""
        changes = self.changes()
        for key in changes:
            write(self.holders[key], self.before[key])
        return changes

    def leaves(self) -> dict[str, Any]:
        """Every value that the holders held, by names such as ``layers.0.cache.keys``."""
        return {
            name: leaf
            for key, content in self.before.items()
            for place, value in items_of(content)
            for name, leaf in _leaves(_joined(self.paths[key], place), value)
        }

    def install(self, values: Mapping[str, object]) -> None:
        """Put the values in the places that ``leaves`` names."""

        def replaced(name: str, value: Any) -> object:
            if not isinstance(value, tuple):
                return values.get(name, value)
            items = [replaced(_joined(name, place), item) for place, item in enumerate(value)]
            is_as_it_was = is_same(items, list(value))
            return value if is_as_it_was else getattr(type(value), "_make", type(value))(items)

        for key, content in self.before.items():
            new = {k: replaced(_joined(self.paths[key], k), x) for k, x in items_of(content)}
            wanted = new if isinstance(content, dict) else list(new.values())
            if not is_same(content, wanted):
                write(self.holders[key], wanted)


def _table(namespace: Any) -> Mapping[str, Any]:
    return namespace if isinstance(namespace, dict) else vars(namespace)


def _name_of(namespace: Any) -> str:
    return namespace.get("__name__", "") if isinstance(namespace, dict) else namespace.__name__


def _is_code(value: object) -> bool:
    return inspect.ismodule(value) or inspect.isclass(value)
