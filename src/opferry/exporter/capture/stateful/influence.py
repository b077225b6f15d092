"""Which of the values that earlier calls left reach the results of a later one."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import sympy
import torch
from torch.fx import Node

from opferry.compat import proxies, shapes
from opferry.compat.operators import draws_at_random, short_name
from opferry.compat.tracing import untraced
from opferry.exporter.capture.control_flow.tracing.aliasing import is_same_view, owner_of, writes
from opferry.exporter.capture.control_flow.tracing.dependence import OVERWRITING, Dependence, Labels
from opferry.exporter.capture.control_flow.tracing.recording import Recording
from opferry.exporter.capture.control_flow.values import Value
from opferry.exporter.program import markers

#: Labels beside the names of the model's values and the symbols of the input sizes.
DATA, CHANCE, SIZE_AS_VALUE = range(3)
_TAKING_LENGTHS = {"arange", "slice", "narrow", "eye"}
_COPYING = {"clone", "detach", "alias", "contiguous"}


class _Stale(NamedTuple):
    """Labels what an earlier call left under the name, until a branch has renewed it."""

    name: str


class Call(NamedTuple):
    """One traced call of the model."""

    #: The last node before it.
    start: Node
    #: The names of the unknowns that it got, and of the tensors that it may change in place.
    unknowns: dict[Node, str]
    memories: dict[Node, str]
    results: list[Value]
    #: What it left under each name that it changed, if that is traced.
    left: dict[str, Node | None]
    #: What follows from its assertions. A later call omits those on sizes, which it knows to hold.
    checks: list[Node | None]


@dataclass
class Verdict:
    """What a model remembers."""

    #: What one call writes and a later one reads.
    state: list[str]
    #: If false, the names are all that the model changes, of which some are state.
    is_exact: bool = True
    #: Whether it keeps a tensor that it makes from the input sizes, until those ask for another.
    has_size_cache: bool = False
    has_random_cache: bool = False
    #: What only the first call changes.
    set_once: list[str] = field(default_factory=list)


class Influence(Dependence):
    """Labels the nodes of all calls. A tensor has its name in the last call, until overwritten."""

    def __init__(
        self, recording: Recording, calls: Sequence[Call], moving: Collection[str] = ()
    ) -> None:
        self.calls, self.last, self.moving = calls, calls[-1], moving
        nodes = list(recording.tracer.graph.nodes)
        inputs = [node for node in nodes if node.op == "placeholder"][len(recording.weights) :]
        sources: dict[Node, Labels] = {node: {DATA} for node in inputs}
        sources |= {
            node: {CHANCE} for node in nodes if draws_at_random(node) and node < self.last.start
        }
        sources |= {node: {name} for call in calls for node, name in call.unknowns.items()}
        sources |= {node: {name, _Stale(name)} for node, name in self.last.unknowns.items()}
        self.writers: dict[Node, list[Node]] = defaultdict(list)
        for node in (each for each in nodes if each > self.last.start):
            for target in writes(node):
                self.writers[owner_of(target)].append(node)
        #: For each cache that a branch on sizes renews: whether any other size does that.
        self.renewed: dict[str, bool] = {}
        #: What a branch on sizes reads, without renewing anything.
        self.deciding: Labels = set()
        super().__init__(recording, sources)

    def of_sizes(self, node: Node) -> Labels:
        return {*shapes.symbols_in([node.meta["val"]])}

    def read(self, argument: Node, reader: Node) -> Labels:
        labels, owner = self.labels_of(argument), owner_of(argument)
        if reader.target is markers.join and argument is reader.args[1]:
            return self._decided_by(labels, reader)
        if reader.target is markers.join and self._is_made_fresh(reader):
            labels = labels - _stale(labels)
        is_number = getattr(argument.meta.get("val"), "ndim", 0) == 0
        is_length = short_name(reader.target) in _TAKING_LENGTHS or argument not in reader.args
        if is_number and not is_length and getattr(reader.meta.get("val"), "ndim", 0):
            labels = labels | ({SIZE_AS_VALUE} if _sizes(labels) else set())
        if owner in self.last.memories and reader > self.last.start:
            is_old = not self._is_overwritten(argument, reader)
            return labels | ({self.last.memories[owner]} if is_old else set())
        return labels

    def _parts(self, join: Node) -> list[Labels]:
        """The labels of its condition and of its two sides."""
        return [self.labels_of(x) if isinstance(x, Node) else set() for x in join.args[1:4]]

    def _renews(self, join: Node) -> bool:
        """Whether the branch only picks between a cache and a new one, by the sizes."""
        asked, then, otherwise = self._parts(join)
        sides = then | otherwise
        return bool(_names(asked) and _sizes(asked) and _names(sides)) and DATA not in asked | sides

    def _renews_for_any_size(self, join: Node) -> bool:
        question = shapes.expression(join.args[1].meta["val"])  # type: ignore[union-attr]
        is_order = question.atoms(sympy.Gt, sympy.Ge, sympy.Lt, sympy.Le)
        return not is_order and bool(_sizes(question.free_symbols & self._parts(join)[0]))

    def _is_made_fresh(self, join: Node) -> bool:
        """Only a table may be made from the old one. A flag tells whether there was a renewal."""
        is_flag = join.meta["val"].dtype == torch.bool and not join.meta["val"].dim()
        if is_flag or not self._renews(join):
            return False
        return not all(map(_stale, self._parts(join)[1:])) or not self._renews_for_any_size(join)

    def _decided_by(self, labels: Labels, join: Node) -> Labels:
        """A branch that renews a cache does not hand on its condition."""
        if not self._renews(join):
            self.deciding |= set() if DATA in labels else _names(labels)
            return labels
        names = _names(set().union(*self._parts(join)))
        self.renewed |= dict.fromkeys(names, self._renews_for_any_size(join))
        return labels - _names(labels) - (_stale(labels) if self._is_made_fresh(join) else set())

    def _is_overwritten(self, view: Node, reader: Node) -> bool:
        """Whether this call has replaced all of the view that an earlier call may have changed."""
        writers, recording = self.writers[owner_of(view)], self.recording
        sure = (each for each in writers if recording.region_of[each] is recording.root)
        earlier = (x for x in sure if x < reader and short_name(x.target) in OVERWRITING)
        done = [each.all_input_nodes[0].meta["val"] for each in earlier]
        places = (n for x in done for n in (*x.shape, *x.stride(), x.storage_offset()))
        if done and len(done) == len(writers) and all(isinstance(each, int) for each in places):
            return True
        while not any(is_same_view(view.meta.get("val"), each) for each in done):
            if view is owner_of(view) or not view.all_input_nodes:
                return False
            view = view.all_input_nodes[0]
        return True

    def _left(self, name: str) -> Labels:
        """The labels of all that any call has left under the name."""
        nodes = [call.left.get(name) for call in self.calls]
        nodes += [node for node, each in self.last.memories.items() if each == name]
        return set().union(*(self.labels_of(node) for node in nodes if node))

    def varies_with_inputs(self, name: str) -> bool:
        """A value under a key that has all its sizes in it is what any call would put there."""
        labels = self._left(name)
        return DATA in labels or any(str(symbol) not in name for symbol in _sizes(labels))

    def _is_size_cache(self, name: str) -> bool:
        """It is renewed for any other size, or else it is a table that only gets longer."""
        labels, node = self._left(name), self.calls[0].left.get(name)
        if name not in self.renewed or DATA in labels:
            return False
        is_table = bool(node and node.meta["val"].dim()) and SIZE_AS_VALUE not in labels
        return self.renewed[name] or (is_table and name not in self.deciding)

    def verdict(self, changed: list[str]) -> Verdict:
        """``changed`` names all that some call has given another value."""
        results = [x for x in (*self.last.results, *self.last.checks) if isinstance(x, Node)]
        labels = set().union(*map(self.labels_of, results))
        names = _names(labels)
        while more := set().union(*(_names(self._left(name)) for name in names)) - names:
            names |= more
        in_place = list(self.last.memories.values())
        settled = {n for n in in_place if n not in self.moving and not self.varies_with_inputs(n)}
        stale = {each.name for each in labels if isinstance(each, _Stale)}
        caches = set(filter(self._is_size_cache, names - settled - stale))
        ordered = list(dict.fromkeys((*changed, *in_place)))
        state = [name for name in ordered if name in (names | stale) - settled - caches]
        used = {*self.last.left, *(names - settled)}
        set_once = [name for name in ordered if name not in used]
        if not state and not caches and len(set(self._outlines(settled))) > 1:
            state = set_once or ordered
        return Verdict(state, True, bool(caches), CHANCE in labels, set_once)

    def _outlines(self, settled: set[str]) -> list[Hashable]:
        """For each call, a value that is equal for two calls if they compute the same."""
        numbers: dict[Hashable, int] = {}
        own: dict[Node, Hashable] = {}
        contents: dict[Node, Hashable] = {}
        ends = [*(call.start for call in self.calls[1:]), self.recording.last_node()]

        def outline(value: Value) -> Value:
            if not isinstance(value, Node):
                return repr(value)
            written = contents.get(owner_of(value))
            return own[value] if written is None else (own[value], written)

        found: list[Hashable] = []
        for node in self.recording.tracer.graph.nodes:
            value, name = node.meta.get("val"), short_name(node.target)
            arguments = node.args[node.target in (markers.join, markers.last) :], node.kwargs
            if isinstance(value, shapes.SYMBOLIC) and self.recording.is_of_sizes(value):
                key: Hashable = str(shapes.expression(value))
            elif node.op == "get_attr":
                with untraced():
                    key = _constant(proxies.real_tensor(self.recording.tracer, node))
            else:
                key = str(node.target), repr(torch.fx.map_arg(arguments, outline))
            is_copy = name in _COPYING or _hands_on(node)
            own[node] = outline(node.args[0]) if is_copy else numbers.setdefault(key, len(numbers))
            for owner in map(owner_of, writes(node)):
                if self.last.memories.get(owner) in settled:
                    contents[owner] = "settled"
                elif owner not in self.last.memories:
                    contents[owner] = own[node], contents.get(owner)
            if node in ends:
                found.append(tuple(map(outline, self.calls[ends.index(node)].results)))
        return found


def _hands_on(node: Node) -> bool:
    """Whether it returns its argument, as ``to`` may. Later calls then find that at this node."""
    first = node.args[0] if node.args else None
    if not isinstance(first, Node) or writes(node):
        return False
    return is_same_view(node.meta.get("val"), first.meta.get("val"))


def _constant(value: object) -> Hashable:
    """A small tensor, as ``torch.tensor`` makes in each call, counts by its values."""
    is_small = type(value) is torch.Tensor and value.numel() < 1 << 16 and not value.is_sparse
    return repr(value.tolist()) if is_small else id(value)  # type: ignore[attr-defined]


def _names(labels: Labels) -> set[str]:
    return {each for each in labels if isinstance(each, str)}


def _sizes(labels: Labels) -> Labels:
    return {each for each in labels if isinstance(each, sympy.Symbol)}


def _stale(labels: Labels) -> Labels:
    return {each for each in labels if isinstance(each, _Stale)}
