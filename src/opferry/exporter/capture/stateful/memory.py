"""Call a model several times, to learn what it remembers from one call to the next."""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from opferry.compat.operators import pytree
from opferry.exporter.capture.stateful.dataflow import CHANCE, INPUT, Dataflow
from opferry.exporter.request.options import Inputs
from opferry.exporter.state.calling import call, copied, with_gradients_if_needed
from opferry.exporter.state.snapshot import (
    Entries,
    Holder,
    contents,
    entries,
    has_values,
    holders,
    holds,
    install,
    is_same,
    preserved,
)

_CALLS = 3
_LARGE_WEIGHT = 1 << 20
_FAR = 1009  # A prime, so that a counter moved this far is in another phase of any short cycle.


@dataclass
class Memory:
    #: Before each call and after the last, the values of all that any call changes.
    history: list[dict[str, Any]] = field(default_factory=list)
    results: list[list[Any]] = field(default_factory=list)
    #: The containers that changed, with their entries at first and before the last call.
    changes: list[tuple[Holder, Entries, Entries]] = field(default_factory=list)
    #: What one call writes and the next reads.
    state: list[str] = field(default_factory=list)
    has_random_cache: bool = False
    has_gradients: bool = field(default_factory=torch.is_grad_enabled)
    error: Exception | None = None

    @property
    def is_repeatable(self) -> bool:
        return all(are_close(result, self.results[0]) for result in self.results[1:])

    def moves(self, name: str) -> bool:
        """Whether it goes on changing after the first call."""
        return not all(is_same(x.get(name), self.history[1].get(name)) for x in self.history[2:])


def are_close(got: list[Any], expected: list[Any]) -> bool:
    try:
        torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-7, equal_nan=True)
    except (AssertionError, TypeError):
        return False
    return True


def seeded_call(model: torch.nn.Module, inputs: Inputs, mode: Any = None) -> list[Any]:
    """Every such call draws the same random numbers."""
    with torch.random.fork_rng(devices=[]):
        leaves = pytree.tree_leaves(call(model, inputs, mode))
    return [leaf for leaf in leaves if isinstance(leaf, Tensor | int | float)]


def _values(model: torch.nn.Module) -> dict[str, Any]:
    """All that may be state. A large weight is not, and copies of it would cost much memory."""
    return {
        name: x
        for name, x in contents(model).items()
        if not torch.is_tensor(x)
        or (has_values(x) and not (isinstance(x, torch.nn.Parameter) and x.nbytes > _LARGE_WEIGHT))
    }


def _observe(model: torch.nn.Module, inputs: Inputs) -> Memory:
    memory, first = Memory(), {id(holder): entries(holder) for _, holder in holders(model)}
    start = copied(_values(model))
    changed: list[dict[str, Any]] = []
    for _ in range(_CALLS):
        found = [(holder, first.get(id(holder), [])) for _, holder in holders(model)]
        changes = [(each, old, entries(each)) for each, old in found if not holds(each, old)]
        try:
            memory.results.append(copied(seeded_call(model, inputs)))
        except Exception as error:
            memory.error = None if memory.results else error  # Or else a cache is full.
            break
        now = _values(model)
        names = {name for step in changed for name in step}
        names |= {name for name, x in now.items() if not is_same(x, start.get(name))}
        changed.append(copied({name: x for name, x in now.items() if name in names}))
        memory.changes = changes
    names = {name for step in changed for name in step}
    initial = {name: x for name, x in start.items() if name in names}
    memory.history = [initial, *(initial | step for step in changed)]
    return memory


def _numbers_that_matter(
    model: torch.nn.Module, inputs: Inputs, memory: Memory, tensors: Collection[str]
) -> list[str]:
    """Python's arithmetic cannot be followed, so try other values."""

    def outcome(values: dict[str, Any]) -> Any:
        with preserved(model, values=True), contextlib.suppress(Exception):
            install(model, values)
            result, held = seeded_call(model, inputs), contents(model)
            return copied([*result, *(held[name] for name in tensors if name in held)])
        return []

    numbers = [name for name, x in memory.history[-1].items() if not torch.is_tensor(x)]
    moving = [name for name in numbers if memory.moves(name)]
    if not moving:
        return []
    with preserved(model, values=True):
        seeded_call(model, inputs)
        usual, now = outcome({}), contents(model)
        return [
            name
            for name in moving
            if name in now
            for others in [{*(step.get(name, 0) for step in memory.history), now[name] + _FAR}]
            if not all(are_close(outcome({name: other}), usual) for other in others)
        ]


def _follow(
    model: torch.nn.Module, calls: list[Inputs], names: list[str], places_vary: bool, resized: bool
) -> tuple[set[str], set[str], dict[str, set[str]]]:
    """The sources of the first call's results, of the later calls' results, and of each name."""
    reached: list[set[str]] = [set()]
    sources: dict[str, set[str]] = {name: set() for name in names}
    earlier = None
    for inputs in calls:
        flow, held = Dataflow(places_vary), _values(model)
        for name in filter(held.__contains__, names):
            flow.remember(name, held[name], None if resized or places_vary else earlier)
        given = Inputs(*copied(tuple(inputs), keep_gradients=True))
        for leaf in filter(torch.is_tensor, pytree.tree_leaves(tuple(given))):
            flow.label(leaf, [INPUT])
        try:
            results = filter(torch.is_tensor, seeded_call(model, given, flow))
        except Exception:
            reached.append(set(names) if len(reached) < 3 else set())  # Nothing clears them.
            break
        reached.append(flow.in_python.union(*map(flow.sources_of, results)))
        for name, x in _values(model).items():
            if name in sources:
                sources[name] |= flow.sources_of(x)
        earlier, places_vary = flow, flow.places_vary
    return reached[1], set().union(*reached[2:] or reached), sources


def _with_sources(names: Collection[str], sources: dict[str, set[str]]) -> set[str]:
    found = set(names)
    while more := set().union(*(sources.get(name, ()) for name in found)) - found:
        found |= more
    return found


def recall(
    model: torch.nn.Module,
    inputs: Inputs,
    written: Collection[str] = (),
    examples: Collection[Inputs] = (),
    is_dynamic: bool = False,
) -> Memory:
    """``written`` names what capture saw change, to which these inputs may give the same value."""
    return with_gradients_if_needed(
        lambda given: _recall(model, given, written, examples, is_dynamic), inputs
    )


def _recall(
    model: torch.nn.Module,
    inputs: Inputs,
    written: Collection[str],
    examples: Collection[Inputs],
    is_dynamic: bool,
) -> Memory:
    with preserved(model, values=True):
        memory = _observe(model, inputs)
    if memory.error:
        return memory
    held = _values(model)
    for name in written:
        for step in memory.history if type(held.get(name)) is Tensor else ():
            step.setdefault(name, held[name].detach().clone())
    changed = {name: x for step in memory.history for name, x in step.items()}
    tensors = [name for name, x in changed.items() if torch.is_tensor(x)]
    numbers = [name for name in changed if name not in tensors]
    if not changed:
        return memory
    has_ints = any(type(leaf) is int for leaf in pytree.tree_leaves(tuple(inputs)))
    places_vary = (is_dynamic and has_ints) or any(map(memory.moves, numbers))
    with preserved(model, values=True):
        calls = [inputs] * len(memory.results) + list(examples)
        first, later, sources = _follow(model, calls, tensors, places_vary, is_dynamic)

    read = [name for name in tensors if name in _with_sources(later, sources)]
    if memory.is_repeatable:  # A weight that is masked or renormalised in place.
        read = [name for name in read if not isinstance(held.get(name), torch.nn.Parameter)]
    state = [n for n in read if memory.moves(n) or INPUT in _with_sources([n], sources)]
    counters = _numbers_that_matter(model, inputs, memory, state)
    if state or counters or not memory.is_repeatable:
        # The rest of it changes only once, and is a cache unless the first call read it too.
        state = [name for name in read if name in state or name in _with_sources(first, sources)]
    if not (state or counters or memory.is_repeatable):
        counters = [name for name in numbers if name in memory.history[0]]
    memory.state = state + counters
    memory.has_random_cache = CHANCE in _with_sources(set(read) - set(state), sources)
    return memory
