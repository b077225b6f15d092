"""Merge the Python state of two paths into one, whose tensors and numbers are those of either.

Merging first plans, without adding a node: it lists a ``Pair`` for each tensor that the graph has
to merge, and returns functions that build the state once each pair has its ``value``.
"""

import copy
import enum
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

from opferry.compat import shapes
from opferry.compat.operators import assume, pytree
from opferry.compat.shapes import SYMBOLIC
from opferry.compat.tracing import as_real
from opferry.exporter.capture.control_flow.plan import Treatment
from opferry.exporter.capture.control_flow.syntax import sources
from opferry.exporter.capture.control_flow.tracing import lists
from opferry.exporter.capture.control_flow.tracing.recording import Recording
from opferry.exporter.capture.control_flow.values import (
    DTYPES,
    Choice,
    Lost,
    Number,
    Run,
    Value,
    has_run,
    number_type,
)
from opferry.exporter.diagnostics import advice
from opferry.exporter.diagnostics.origin import Site
from opferry.exporter.program.regions import Region
from opferry.exporter.state import holders
from opferry.exporter.state.holders import UNBOUND, Content
from opferry.exporter.state.snapshot import Changes, Key, Snapshot

Build = Callable[[], Any]
Merge = Callable[[Value, Value], Build]
PLAIN = str | bytes | complex | torch.dtype | torch.device | enum.Enum | MethodType | range
_MOST_OPTIONS, _DEEPEST = 8, 40
_KEEPING: tuple[Treatment, ...] = ("keep apart", "keep aliases")


class Conflict(Exception):
    """Two values that one variable of a graph cannot hold."""


@dataclass(eq=False)
class Pair:
    """Makes the tensor of each path, in its region. A path without one never reads the result."""

    makers: Sequence[Callable[[], Tensor] | None]
    value: Value = None


def kind_of(value: Value) -> str:
    if isinstance(value, Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of rank {value.dim()}"
    if isinstance(value, list | tuple | dict):
        return f"a {type(value).__name__} of length {len(value)}"
    if value is UNBOUND:
        return "not set"
    is_plain = isinstance(value, str | int | float | None)
    return repr(value) if is_plain else f"a {type(value).__name__}"


@dataclass(eq=False)
class Merger:
    """``changes`` holds, for each path, what it did to the objects in the snapshot."""

    recording: Recording
    site: Site
    snapshot: Snapshot
    regions: Sequence[Region]
    changes: Sequence[Changes]

    def __post_init__(self) -> None:
        self.pairs: list[Pair] = []
        #: All that was decided, by which a loop tells that another pass would change nothing.
        self.outline: list[Any] = []
        self._done: dict[Any, Build] = {}
        self._keeps_apart = self._keeps_aliases = False
        self._depth = 0

    def state(self, variables: dict[Key, str]) -> Callable[[], None]:
        """Plan the merging of every holder that a path changed. Calling the result writes them."""
        builds = []
        for key, holder in self.snapshot.holders.items():
            if any(key in changes for changes in self.changes):
                a, b = (changes.get(key, self.snapshot.before[key]) for changes in self.changes)
                self.outline.append(key)
                merge = functools.partial(self.variable, key) if key in variables else self.value
                try:
                    builds.append((holder, self._content(a, b, merge, key in variables)))
                except Conflict as conflict:
                    conflict.args += (self._name_of(key, a, b),)
                    self.recording.plan.has_state |= self._is_setting(key, a, b)
                    raise

        def write() -> None:
            for holder, build in builds:
                holders.write(holder, build())

        return write

    def _is_setting(self, key: Key, a: Content, b: Content) -> bool:
        """Whether the paths leave other values in the model for good, and no cache of tensors."""
        pairs = itertools.zip_longest(*map(holders.items_of, (a, b)), fillvalue=(None, None))
        changed = [x for (_, one), (_, other) in pairs if one is not other for x in (one, other)]
        is_cache = any(map(torch.is_tensor, pytree.tree_leaves(changed)))
        return key in self.recording.snapshots[0].holders and not is_cache

    def _name_of(self, key: Key, a: Content, b: Content) -> str:
        if key in self.snapshot.variables:
            return self.snapshot.variables[key]
        holder = self.snapshot.holders[key]
        if isinstance(holder, holders.Attributes | holders.Variable):
            return ", ".join(n for n in {**a, **b} if a.get(n, UNBOUND) is not b.get(n, UNBOUND))
        for other, content in self.snapshot.before.items():
            for name, value in content.items() if isinstance(content, dict) else ():
                if value is holder:
                    return self.snapshot.variables.get(other, str(name))
        return f"a {type(holder).__name__}"

    def reason_of(self, conflict: Conflict) -> str:
        """Why the two paths cannot be merged, in words."""
        one, other, *name = conflict.args
        subject = f"`{name[-1]}`" if name else "Its result"
        if name and (change := sources.line_that_names(name[-1], self.site)):
            subject += f" ({change})"
        block, how = ("branch", f"{one} after one side, and {other} after the other")
        if self.regions[1].is_loop:
            block, how = "loop", f"{one} before it, and {other} after a pass"
        what = f"The {block} at {self.site} changes Python state that a graph cannot carry."
        return f"{what} {subject} is {how}."

    def variable(self, key: Key | None, a: Value, b: Value) -> Build:
        """As ``value``, but what conflicts becomes a ``Choice``."""
        if a is b:
            return lambda: a
        if isinstance(a, Lost) or isinstance(b, Lost):
            return lambda: a if isinstance(a, Lost) else b
        left, right = (list(x.options) if isinstance(x, Choice) else [(True, x)] for x in (a, b))
        self._keeps_apart, self._keeps_aliases = map(self._is_treated, _KEEPING)
        options, unmatched = [], right
        for condition, value in left:
            for other in unmatched:
                if build := self._attempt(value, other[1]):
                    unmatched = [each for each in unmatched if each is not other]
                    options.append((condition, other[0], build))
                    break
            else:
                options.append((condition, False, self.value(value, UNBOUND)))
        options += [(False, each, self.value(UNBOUND, value)) for each, value in unmatched]
        self._keeps_apart = self._keeps_aliases = False
        if a is UNBOUND or b is UNBOUND:
            options = [(x, b, build) if b is UNBOUND else (a, y, build) for x, y, build in options]
        if len(options) == 1:
            return options[0][2]
        if len(options) > _MOST_OPTIONS:
            # A variable that cannot be merged does no harm unless it is read.
            name = [self.snapshot.variables[key]] if key in self.snapshot.variables else []
            reason = self.reason_of(Conflict(kind_of(left[0][1]), kind_of(right[0][1]), *name))
            return lambda: Lost(self.site, reason, advice.STATE_IN_BRANCH)
        merged = [(self.value(x, y), build) for x, y, build in options]
        return lambda: Choice([(condition(), build()) for condition, build in merged], self.site)

    def _is_treated(self, treatment: Treatment) -> bool:
        """Whether what the treatment is about counts as a conflict."""
        return False

    def _attempt(self, a: Value, b: Value) -> Build | None:
        pairs, outline, done = len(self.pairs), len(self.outline), dict(self._done)
        try:
            return self.value(a, b)
        except Conflict:
            del self.pairs[pairs:], self.outline[outline:]
            self._done = done
            return None

    def value(self, a: Value, b: Value) -> Build:
        """Raises a ``Conflict`` unless the two have one structure."""
        if a is b:
            self.outline.append("same")
            return lambda: a
        key = tuple(shapes.expression(x) if isinstance(x, SYMBOLIC) else id(x) for x in (a, b))
        if key not in self._done:
            self._depth += 1
            try:
                if self._depth > _DEEPEST:
                    raise Conflict(kind_of(a), kind_of(b))
                build = self._plan(a, b)
            finally:
                self._depth -= 1
            # The values are kept alive with it, as their ids are the key.
            self._done[key] = functools.cache(lambda alive=(a, b): build())
        self.outline.append(list(self._done).index(key))
        return self._done[key]

    def _plan(self, a: Value, b: Value) -> Build:
        given = [x for x in (a, b) if x is not UNBOUND]
        first, is_alone = given[0], len(given) == 1
        conflict = Conflict(kind_of(a), kind_of(b))
        is_old = [id(x) in self.snapshot.seen for x in given]
        if all(isinstance(x, Tensor) for x in given):
            home = self.recording.region_of[self.recording.node_of(first)]  # type: ignore[index]
            if is_alone and self.recording.region.is_within(home):
                self.outline.append("outside")
                return lambda: first
            if not is_alone and not self._fit(a, b):
                raise conflict
            return self._noted(self._tensors(a, b), given)
        if number_type(first) and len(set(map(number_type, given))) == 1:
            return self._numbers(a, b)
        if type(first) is not type(given[-1]):
            raise conflict
        if isinstance(first, Run):
            build = self._runs(*([] if x is UNBOUND else [x] for x in (a, b)))
            return lambda: build()[0]
        if isinstance(first, tuple | slice):
            return self._immutable(a, b, first)
        is_opaque = callable(first) or isinstance(first, PLAIN | Lost | Choice | ModuleType)
        if not is_opaque and not all(is_old) and holders.holders_of(first):
            if self._keeps_aliases and not is_alone:
                raise conflict
            return self._noted(self._mutable(a, b, first), given)
        if is_alone or (isinstance(first, PLAIN) and a == b):
            self.outline.append(first if isinstance(first, PLAIN | None) else type(first))
            return lambda: first
        raise conflict

    def _noted(self, build: Build, given: list[Value]) -> Build:
        """Note which objects the merged one stands for."""

        def noted() -> Value:
            merged = build()
            self.recording.note_twins(merged, given, self.site)
            if isinstance(merged, Tensor) and not given[1:]:
                vars(merged).update(holders.read(holders.Attributes(given[0])))
            return merged

        return noted

    def _fit(self, a: Tensor, b: Tensor) -> bool:
        if (a.dtype, a.dim(), a.layout) != (b.dtype, b.dim(), torch.strided):
            return False
        if self._keeps_aliases or any(holders.read(holders.Attributes(x)) for x in (a, b)):
            return False
        sizes = [list(map(shapes.expression, x.shape)) for x in (a, b)]
        return not self._keeps_apart or sizes[0] == sizes[1]

    def _pair(self, *makers: Callable[[], Tensor] | None) -> Build:
        pair = Pair(makers)
        self.pairs.append(pair)
        return lambda: pair.value

    def _tensors(self, *tensors: Value) -> Build:
        is_complex = any(x is not UNBOUND and x.is_complex() for x in tensors)
        make = as_real if is_complex else lambda x: x
        build = self._pair(*(None if x is UNBOUND else functools.partial(make, x) for x in tensors))
        return (lambda: torch.view_as_complex(build())) if is_complex else build

    def _numbers(self, *numbers: Number) -> Build:
        given = [(x, r) for x, r in zip(numbers, self.regions, strict=True) if x is not UNBOUND]
        formulas = {str(shapes.expression(x)) for x, _ in given}
        is_plain = not any(shapes.has_division(x) for x, _ in given)
        first, kind = given[0][0], number_type(given[0][0])
        assert kind is not None
        if len(formulas) == 1 and self.recording.is_visible(first) and (is_plain or given[1:]):
            self.outline += formulas
            return lambda: first
        if kind is int and given[1:] and (build := self._one_formula(*numbers)):
            return build
        if kind is not bool and self._keeps_apart and len(given) == 2:
            raise Conflict(*map(kind_of, numbers))
        if kind is bool and (build := self._logic(*numbers)):
            return build
        is_count = kind is int and all(self.recording.known(x >= 0, r) for x, r in given)
        is_from_data = any(self.recording.is_from_data(x) for x, _ in given)
        is_small = not self.regions[1].is_loop and not is_from_data
        self.outline += [kind, is_count]
        make = functools.partial(functools.partial, torch.scalar_tensor, dtype=DTYPES[kind])
        tensor = self._pair(*(None if x is UNBOUND else make(x) for x in numbers))

        def number() -> Any:
            value = tensor().item()
            for symbol in shapes.expression(value).free_symbols if kind is not bool else ():
                self.recording.merged[symbol] = self.site, False
                self.recording.small |= {symbol} if is_small else set()
            if is_count:
                assume(value >= 0)
            return value

        return number

    def _one_formula(self, a: Number, b: Number) -> Build | None:
        """One of two integers, if it can stand for the other too."""
        return None

    def _logic(self, a: Value, b: Value) -> Build | None:
        """Two conditions as one formula, if that can be done."""
        return None

    def _immutable(self, a: Value, b: Value, first: Value) -> Build:
        def items(x: Value) -> Any:
            if x is UNBOUND:
                return x
            return [x.start, x.stop, x.step] if isinstance(x, slice) else list(x)

        build = self._content(items(a), items(b), self.value)
        if isinstance(first, slice) or hasattr(first, "_fields") and hasattr(first, "_make"):
            return lambda: type(first)(*build())
        return lambda: type(first)(build())

    def _mutable(self, a: Value, b: Value, first: Value) -> Build:
        builds = []
        for place in range(len(holders.holders_of(first))):
            in_a, in_b = map(self._held, (a, b), (place, place), self.changes)
            builds.append(self._content(in_a, in_b, self.value))

        def build() -> Any:
            merged = copy.copy(first)
            for holder, content in zip(holders.holders_of(merged), builds, strict=True):
                holders.write(holder, content())
            return merged

        self.outline.append(type(first))
        return build

    def _held(self, value: Value, place: int, changes: Changes) -> Any:
        key = id(value), place
        if key in self.snapshot.before:
            return changes.get(key, self.snapshot.before[key])
        return value if value is UNBOUND else holders.read(holders.holders_of(value)[place])

    def _content(self, a: Content, b: Content, merge: Merge, may_be_unset: bool = False) -> Build:
        first = b if a is UNBOUND else a
        if isinstance(first, list):
            return self._items(*([UNBOUND] * len(first) if x is UNBOUND else x for x in (a, b)))
        if a is not UNBOUND and b is not UNBOUND and list(a) != list(b) and not may_be_unset:
            name = next(iter(a.keys() ^ b.keys() or a))
            raise Conflict(*(f"{'with' if name in x else 'without'} {name!r}" for x in (a, b)))
        a, b = ({} if x is UNBOUND else x for x in (a, b))
        builds = {key: merge(a.get(key, UNBOUND), b.get(key, UNBOUND)) for key in {**a, **b}}
        self.outline += builds
        return lambda: {key: build() for key, build in builds.items()}

    def _items(self, a: list[Value], b: list[Value]) -> Build:
        is_alone = any(x is UNBOUND for x in (*a, *b))
        if len(a) == len(b) and (is_alone or holders.is_same(a, b) or not has_run(a + b)):
            builds = list(map(self.value, a, b))
            return lambda: [build() for build in builds]
        common = 0
        while common < min(len(a), len(b)) and a[common] is b[common]:
            common += 1
        self.outline.append(common)
        try:
            rest = self._runs(a[common:], b[common:])
        except Conflict:
            raise Conflict(kind_of(a), kind_of(b)) from None
        return lambda: a[:common] + rest()

    def _runs(self, a: list[Value], b: list[Value]) -> Build:
        layout = lists.layout_of(a + b, self.recording.is_visible)
        has_changed = any((id(x), 0) in changes for x in a + b for changes in self.changes)
        if layout is None or has_changed:
            raise Conflict(kind_of(a), kind_of(b))
        self.outline += [layout.number, layout.inner, layout.axis]
        data = self._pair(*(functools.partial(lists.packed_data, x, layout) for x in (a, b)))
        if layout.axis is None:
            return lambda: [Run(data(), layout.number)]
        sides = (functools.partial(lists.packed_lengths, x, layout.axis) for x in (a, b))
        lengths = self._pair(*sides)
        return lambda: [Run(data(), layout.number, layout.axis, lengths(), layout.inner)]
