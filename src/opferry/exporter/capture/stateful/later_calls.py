"""Find a model's state by tracing several calls in a row, each with all its paths.

Whatever a call leaves that may differ from call to call is an unknown in the next one. State is
what then reaches the results. The rest must leave the later calls' graph as the first one's.
"""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import NoReturn

import torch
from torch import Tensor
from torch.fx import Node

from opferry.compat import proxies, shapes
from opferry.compat.operators import pytree
from opferry.exporter.capture.control_flow.capturing import Forward
from opferry.exporter.capture.control_flow.plan import Plan, Refusal
from opferry.exporter.capture.control_flow.tracing.aliasing import owner_of
from opferry.exporter.capture.control_flow.tracing.recording import Recording
from opferry.exporter.capture.control_flow.values import (
    DTYPES,
    Lost,
    Number,
    Steps,
    Value,
    number_type,
)
from opferry.exporter.capture.stateful.influence import Call, Influence, Verdict
from opferry.exporter.capture.trace import capture
from opferry.exporter.diagnostics.origin import Site
from opferry.exporter.program import markers
from opferry.exporter.request.options import Request
from opferry.exporter.state.holders import UNBOUND, Packed, holders_of
from opferry.exporter.state.preserving import CALLED
from opferry.exporter.state.snapshot import Snapshot

_MOST_CALLS = 5
# It shortens the rows that it is about to read, so what it did before changes no result.
_RENORMALISE = torch.ops.aten.embedding_renorm_.default


class _Found(BaseException):
    """Ends the capture, which has no other result than a verdict."""


def _unknown_tensor(like: Tensor, earlier: Value = None) -> Tensor:
    """A size is unknown too if it depends on the input, or has changed since the call before."""
    before = earlier if torch.is_tensor(earlier) and earlier.dim() == like.dim() else like
    pairs = zip(like.shape, before.shape, strict=True)
    sizes = [n if type(n) is type(m) is int and n == m else markers.UNKNOWN for n, m in pairs]
    return markers.carry(torch.empty((), dtype=like.dtype), sizes)


class _Record(Steps):
    """Stands for a container that grows with each call. The model may add to it, and count it."""

    def __init__(self, count: torch.SymInt, name: str) -> None:
        super().__init__(count, self.__getitem__)
        self.name = name

    def __getitem__(self, key: Value) -> NoReturn:
        raise LookupError(f"The model reads {self.name}.")

    def append(self, *items: Value) -> None:
        """Accept a change, which no result can depend on."""

    extend = add = update = clear = appendleft = __setitem__ = __delitem__ = append


def _is_unchanged(a: Value, b: Value) -> bool:
    if number_type(a) and number_type(b):
        return str(shapes.expression(a)) == str(shapes.expression(b))
    if a is b or (type(a) is type(b) and holders_of(a) and not isinstance(a, Tensor)):
        return True  # What it holds has names of its own.
    return type(a) is type(b) and isinstance(a, str | bytes | range | slice) and a == b


class _Calls:
    """Calls the model again and again within one capture."""

    def __init__(
        self, recording: Recording, model: torch.nn.Module, run: Callable[[], Sequence[Value]]
    ) -> None:
        self.recording, self.model, self.run = recording, model, run
        self.calls: list[Call] = []
        self.earlier: dict[str, Value] = {}
        self.unknown: set[str] = set()
        self.changed: dict[str, None] = {}
        #: Their order stays, since an object is named after the first that leads to it.
        self.functions: dict[FunctionType, None] = {}

    def snapshot(self) -> Snapshot:
        snapshot = Snapshot([self.model])
        self.functions |= dict.fromkeys(CALLED.get(()))
        self.functions |= dict.fromkeys(self.recording.snapshots[0].functions.values())
        for function in self.functions:
            snapshot.enter(function)
        return snapshot

    def node_of(self, value: Value) -> Node | None:
        if isinstance(value, shapes.SYMBOLIC):
            value = torch.scalar_tensor(value, dtype=DTYPES[number_type(value)])  # type: ignore[index, arg-type]
        return self.recording.node_of(value) if isinstance(value, Tensor) else None

    def install_unknowns(self) -> dict[Node, str]:
        """Replace each value that may differ, and return the names of the new nodes."""
        snapshot, names = self.snapshot(), {}
        values: dict[str, Value] = {}
        leaves = snapshot.leaves()
        for name in sorted(self.unknown & leaves.keys()):
            value, kind = leaves[name], number_type(leaves[name])
            if isinstance(value, Tensor):
                values[name] = tensor = _unknown_tensor(value, self.earlier.get(name))
            elif kind or isinstance(value, list | dict | set | collections.deque | _Record):
                tensor = _unknown_tensor(torch.empty((), dtype=DTYPES[kind or int]))
                number: Number = tensor.item()
                values[name] = number if kind else _Record(number, name)
                # A test for overflow would make a mere counter of calls reach the results.
                self.recording.small |= shapes.symbols_in([number])
            elif isinstance(value, Packed) or holders_of(value):
                raise LookupError(f"The model changes {name} in a way that cannot be followed.")
            else:
                values[name] = Lost(Site("", 0), f"The model reads {name}.")
                continue
            names[self.recording.node_of(tensor)] = name
        snapshot.install(values)
        return names  # type: ignore[return-value]

    def call(self) -> set[str]:
        """Trace one more call. Return the names that turn out to need an unknown."""
        recording = self.recording
        recording.hidden.clear()
        recording.not_zero.clear()
        start = recording.last_node()
        unknowns = self.install_unknowns()
        before = self.snapshot().leaves()
        results = self.run()
        after = self.snapshot().leaves()
        pairs = {n: (before.get(n, UNBOUND), after.get(n, UNBOUND)) for n in {**before, **after}}
        changed = [name for name, pair in pairs.items() if not _is_unchanged(*pair)]
        self.changed |= dict.fromkeys(changed)
        left = {name: self.node_of(after.get(name)) for name in changed}
        outputs = [self.node_of(each) or each for each in results]
        checks = list(map(self.node_of, recording.hidden.values()))
        self.calls.append(Call(start, unknowns, self.memories(before), outputs, left, checks))
        self.earlier = before
        if len(self.calls) == 1:
            influence = Influence(recording, self.calls)
            return {name for name in changed if influence.varies_with_inputs(name)}
        return {_holder_name(name, before, after) for name in changed} - self.unknown

    def memories(self, leaves: dict[str, Value]) -> dict[Node, str]:
        """The names of the model's tensors that some call writes to in place."""
        recording = self.recording
        constants = [node for node in recording.written if node.op == "get_attr"]
        by_id = {id(proxies.real_tensor(recording.tracer, node)): node for node in constants}
        tensors = {name: x for name, x in leaves.items() if isinstance(x, Tensor)}
        nodes = {name: by_id.get(id(x)) or recording.node_of(x) for name, x in tensors.items()}
        owners = {owner_of(node): name for name, node in reversed(nodes.items()) if node}
        renormalising = recording.tracer.graph.find_nodes(op="call_function", target=_RENORMALISE)
        written = recording.written - {owner_of(node) for node in renormalising}
        return {owner: name for owner, name in owners.items() if owner in written}


def _holder_name(name: str, before: dict[str, Value], after: dict[str, Value]) -> str:
    """For an entry that comes or goes, the name of its container."""
    while name and not (name in before and name in after):
        name = name.rpartition(".")[0]
    if not name:
        raise LookupError("The model's attributes come and go.")
    return name


def find_state(request: Request, plan: Plan, moving: set[str]) -> Verdict:
    """``moving`` names the values that real calls go on changing after the first."""
    model = request.model
    assert isinstance(model, torch.nn.Module)

    def call_repeatedly(
        recording: Recording, forward: Forward, args: tuple[Value, ...], kwargs: dict[str, Value]
    ) -> NoReturn:
        def run() -> Sequence[Value]:
            given = pytree.tree_map_only(Tensor, torch.clone, (args, kwargs))
            return forward(*given[0], **given[1])

        calls = _Calls(recording, model, run)
        try:
            while (news := calls.call()) or len(calls.calls) < 2:
                calls.unknown |= news
                if len(calls.calls) == _MOST_CALLS:
                    raise LookupError("The model changes something else in each call.")
        except (Exception, Refusal):
            # A later call cannot be traced with unknowns, so it depends on some of them.
            written = (name for call in calls.calls for name in call.memories.values())
            names = [*dict.fromkeys((*calls.changed, *written))]
            raise _Found(Verdict(names, is_exact=False)) from None
        raise _Found(Influence(recording, calls.calls, moving).verdict([*calls.changed]))

    try:
        capture(request, dataclasses.replace(plan, treated={*plan.treated}), call_repeatedly)
    except _Found as found:
        return found.args[0]
    raise AssertionError("The model was not called.")
