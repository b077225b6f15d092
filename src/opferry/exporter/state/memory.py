"""Call a model several times, for examples of what it remembers from one call to the next."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from opferry.compat.operators import pytree
from opferry.exporter.request.options import Inputs
from opferry.exporter.state.calling import call, copied, with_gradients_if_needed
from opferry.exporter.state.holders import Content, Holder
from opferry.exporter.state.preserving import contents, has_values, is_equal, preserved
from opferry.exporter.state.snapshot import Snapshot

_CALLS = 3
_LARGE_WEIGHT = 1 << 20


@dataclass
class Memory:
    """What real calls of a model left in it."""

    #: Before each call and after the last, the values of all that any call changes.
    history: list[dict[str, Any]] = field(default_factory=list)
    results: list[list[Any]] = field(default_factory=list)
    #: The containers that changed, with their entries at first and before the last call.
    changes: list[tuple[Holder, Content, Content]] = field(default_factory=list)
    #: What one call writes and the next reads.
    state: list[str] = field(default_factory=list)
    has_gradients: bool = field(default_factory=torch.is_grad_enabled)
    error: Exception | None = None

    @property
    def is_repeatable(self) -> bool:
        return all(are_close(result, self.results[0]) for result in self.results[1:])

    def remember(self, names: list[str], model: torch.nn.Module) -> None:
        """Take these for the state. The real calls may have left some of them unchanged."""
        self.state, held = names, contents(model)
        for name in (each for each in names if each not in self.history[-2]):
            for step in self.history:
                step.setdefault(name, copied(held[name]))

    def moves(self, name: str) -> bool:
        """Whether it goes on changing after the first call."""
        return not all(is_equal(x.get(name), self.history[1].get(name)) for x in self.history[2:])


def are_close(got: list[Any], expected: list[Any]) -> bool:
    try:
        torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-7, equal_nan=True)
    except (AssertionError, TypeError):
        return False
    return True


def seeded_call(model: torch.nn.Module, inputs: Inputs) -> list[Any]:
    """Every such call draws the same random numbers."""
    with torch.random.fork_rng(devices=[]):
        leaves = pytree.tree_leaves(call(model, inputs))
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
    memory, first = Memory(), Snapshot([model])
    start = copied(_values(model))
    changed: list[dict[str, Any]] = []
    for _ in range(_CALLS):
        changes = [(first.holders[k], first.before[k], now) for k, now in first.changes().items()]
        try:
            memory.results.append(copied(seeded_call(model, inputs)))
        except Exception as error:
            memory.error = None if memory.results else error  # Or else a cache is full.
            break
        now = _values(model)
        names = {name for step in changed for name in step}
        names |= {name for name, x in now.items() if not is_equal(x, start.get(name))}
        changed.append(copied({name: x for name, x in now.items() if name in names}))
        memory.changes = changes
    names = {name for step in changed for name in step}
    initial = {name: x for name, x in start.items() if name in names}
    memory.history = [initial, *(initial | step for step in changed)]
    return memory


def recall(model: torch.nn.Module, inputs: Inputs) -> Memory:
    """Call the model a few times, and leave it as it was."""

    def observe(given: Inputs) -> Memory:
        with preserved(model, values=True):
            return _observe(model, given)

    return with_gradients_if_needed(observe, inputs)
