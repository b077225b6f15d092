"""One capture in progress: the region that it is in, and what it has met on the way."""

import collections
import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.fx import Node

from opferry.compat import proxies, shapes
from opferry.compat.operators import OpOverload, assume, short_name
from opferry.compat.shapes import Formula, ShapeEnv
from opferry.exporter.capture.control_flow.plan import Plan, Refusal
from opferry.exporter.capture.control_flow.syntax import sources
from opferry.exporter.capture.control_flow.tracing.aliasing import owner_of, written_by
from opferry.exporter.capture.control_flow.values import Condition, Number, negation
from opferry.exporter.diagnostics import advice, origin
from opferry.exporter.diagnostics.origin import Site
from opferry.exporter.program import markers
from opferry.exporter.program.assumptions import USUAL_PATH, Assumptions
from opferry.exporter.program.regions import Region
from opferry.exporter.program.solving import holds
from opferry.exporter.state.holders import Content, holders_of, is_same, read
from opferry.exporter.state.snapshot import Snapshot

CURRENT: contextvars.ContextVar["Recording"] = contextvars.ContextVar("recording")
_RESHAPING = torch.Tag.inplace_view
_HARMLESS = ("aten::detach_", "aten::requires_grad_")


class Twin(NamedTuple):
    """An object that is the same as another on some path, with what it held when they parted."""

    value: object
    contents: list[Content]
    site: Site

    def has_changed(self) -> bool:
        return not all(map(is_same, self.contents, map(read, holders_of(self.value))))


class Recording:
    """What the operators of converted code share during one capture."""

    def __init__(self, plan: Plan, weights: list[Tensor]) -> None:
        self.plan, self.weights, self.assumptions = plan, weights, Assumptions()
        self.root = self.assumptions.root
        self.tracer: Any = None
        #: The PyTorch call that the model is in.
        self.operator = ""
        #: The objects from before the model's call, and from before each block that is open.
        self.snapshots: list[Snapshot] = []
        #: Undone when the capture ends.
        self.cleanup = contextlib.ExitStack()
        self.region_of: dict[Node, Region] = collections.defaultdict(lambda: self.root)
        self.written: set[Node] = set()
        #: The weights whose values were used to decide something.
        self.folded: dict[Node, int] = {}
        #: A copy and its original, which are one in PyTorch at least on some path, and the line.
        self.aliases: list[tuple[Node, Node, Site]] = []
        #: By the id of an object that merging made or copied: the objects that it may be.
        self.twins: dict[int, list[Twin]] = {}
        #: The lists that a list of lists has copied, where Python has them once.
        self.inner_lists: list[Twin] = []
        #: For each symbol of a merged size or number, its line, and whether it may be a size of 1.
        self.merged: dict[Formula, tuple[Site, bool]] = {}
        #: The merged integers that are made of sizes alone, and so cannot overflow.
        self.small: set[Formula] = set()
        #: By the condition that says so: a size that is 0, though tracing takes it for positive.
        self.empty_sizes: dict[Formula, Number] = {}
        #: For each node, the sets of input sizes at whose being zero its own sizes are wrong.
        self.wrong_if_zero: dict[Node, set[frozenset[Formula]]] = {}
        #: Each such set that the file rules out, with the region in which it does.
        self.not_zero: set[tuple[frozenset[Formula], Region]] = set()
        #: Carried through every block like a variable of the model.
        self.hidden: dict[str, Tensor] = {}
        #: Nodes that no result may depend on, each with the refusal that says why.
        self.forbidden: dict[Node, Refusal] = {}
        #: Checks to make once the model has returned. Each raises if the capture is not sound.
        self.audits: list[Callable[[], None]] = []
        #: The traced numbers that stand in text, by their spelling there.
        self.spelled: dict[str, Number] = {}
        self.has_traced_keys = False
        #: The generators of random numbers that this call has seeded, by their ids.
        self.seeded: dict[int, object] = {}
        #: What to call in the place of a Python function.
        self.patches: dict[object, Callable[..., Any]] = {}
        #: The time in seconds that each clock has last shown.
        self.times: dict[object, float] = {}
        self.unrollable: set[Site] = set()
        self._homes: dict[Formula, Region] = {}

    @property
    def env(self) -> ShapeEnv:
        return proxies.fake_mode().shape_env

    @property
    def region(self) -> Region:
        return self.assumptions.region

    def new_region(self, fact: Condition, site: Site, is_loop: bool = False) -> Region:
        self.token()
        regions = self.assumptions.regions
        regions.append(Region(len(regions), self.region, site=site, is_loop=is_loop))
        regions[-1].learn(shapes.expression(fact))
        return regions[-1]

    @contextlib.contextmanager
    def inside(self, region: Region) -> Iterator[None]:
        outer = self.region
        self._move_to(region)
        try:
            yield
        finally:
            self._move_to(outer)

    def _move_to(self, region: Region) -> None:
        for symbol in itertools.islice(self.env.var_to_range, len(self._homes), None):
            self._homes[symbol] = self.region
        self.assumptions.region = region
        proxies.forget_memos()

    @contextlib.contextmanager
    def watching(self, snapshot: Snapshot) -> Iterator[None]:
        """Have the snapshot follow every function that the model calls in the block."""
        self.snapshots.append(snapshot)
        try:
            yield
        finally:
            self.snapshots.pop()

    def is_visible(self, value: Number) -> bool:
        """Whether the number can be computed in the present region."""
        symbols = shapes.expression(value).free_symbols
        return all(self.region.is_within(self._homes.get(each, self.region)) for each in symbols)

    def is_local(self, formula: Formula) -> bool:
        """Whether no other region knows any of its symbols."""
        homes = (self._homes.get(symbol, self.region) for symbol in formula.free_symbols)
        return all(home is self.region for home in homes)

    def merged_at(self, value: Number) -> set[Site]:
        """The lines that merged the numbers from which this one is computed."""
        symbols = shapes.expression(value).free_symbols
        return {self.merged[symbol][0] for symbol in symbols if symbol in self.merged}

    def fixed(self, number: Number) -> int | None:
        """The value of an integer, or ``None`` if it varies."""
        answer = self.region.known(self.env, shapes.expression(number))
        return None if answer is None else int(answer)

    def holds_for_example(self, condition: Condition) -> bool:
        """Whether the example's sizes are known to lead here, and to meet the condition."""
        is_plain = self.region is self.root and self.is_of_sizes(condition)
        return is_plain and holds(shapes.expression(condition), shapes.example_sizes(self.env))

    def known(self, value: Condition, region: Region | None = None) -> bool | None:
        """The truth of a condition, or ``None`` if it varies."""
        if not isinstance(value, torch.SymBool):
            return value
        answer = (region or self.region).known(self.env, shapes.expression(value))
        return None if answer is None else bool(answer)

    def is_of_sizes(self, value: Number) -> bool:
        """Whether the sizes of the inputs decide it, and their values do not."""
        return shapes.expression(value).free_symbols <= shapes.example_sizes(self.env).keys()

    def is_from_data(self, number: Number) -> bool:
        """Whether the integer may be any, and is no size."""
        symbols = sorted(shapes.expression(number).free_symbols - self.small, key=str)
        nodes = filter(None, (proxies.node_of_symbol(self.tracer, symbol) for symbol in symbols))
        return any(short_name(node.target) in ("item", "_local_scalar_dense") for node in nodes)

    def may_be_zero(self, region: Region) -> set[Formula]:
        """The input sizes of which at least one is 0 in a side that a test for that leads to."""
        return shapes.symbols_in([self.empty_sizes.get(fact) for fact in region.facts])

    def are_equal(self, a: Number, b: Number, region: Region) -> bool:
        """Whether two sizes are the same wherever the region runs."""
        gap, symbols = shapes.expression(a) - shapes.expression(b), self.may_be_zero(region)
        if_empty = (gap.xreplace({symbol: 0}) == 0 for symbol in symbols)
        is_plain = symbols and not gap.has(*shapes.DIVISIONS)
        return bool((is_plain and all(if_empty)) or self.known(a == b, region))

    def token(self) -> Tensor:
        """A zero that comes after every check so far."""
        if not self.hidden:
            self.hidden["token"] = torch.zeros(1, dtype=torch.int64)
        return self.hidden["token"]

    def require(self, condition: Condition, message: str, informs_tracing: bool = False) -> None:
        """Make the file fail, with the message, where the condition does not hold."""
        if not self.known(condition):
            self.hidden["token"] = markers.require(self.token(), condition, f"opferry: {message}")
            if informs_tracing:
                assume(condition)
            self.region.learn(shapes.expression(condition))

    def require_no_error(self, condition: Condition) -> None:
        """Make the file fail where Python does."""
        self.require(condition, f"Python raises an exception at {sources.here()}")

    def enforce_answers(self) -> None:
        """Add the nodes that could not be added in the middle of an operator."""
        while self.assumptions.unenforced:
            condition, is_true = self.assumptions.unenforced.pop()
            if proxies.is_traceable(self.tracer, condition):
                condition = proxies.traced_again(self.tracer, condition)
                wanted = condition if is_true else negation(condition)
                self.require(wanted, f"{sources.here()} {USUAL_PATH}")

    def give_up(self, site: Site, reason: str, fix: str) -> NoReturn:
        """A branch on sizes can still take the example's side, and the file enforce that."""
        may_assume = site in self.plan.size_branches and not self.plan.has_state
        if may_assume and not self.plan.has(site, "assume"):
            self.plan.setbacks[site] = reason
            self.plan.try_with(site, "assume")
        raise Refusal(reason, fix, site)

    def note_copy(self, copy: Tensor, originals: Iterable[Tensor], site: Site) -> None:
        """In PyTorch, a write to the one would show in the others."""
        nodes = (self.node_of(each) for each in (copy, *originals))
        first, *others = (owner_of(node) for node in nodes if node)
        self.aliases += [(first, other, site) for other in others if other is not first]

    def note_twins(self, copy: object, others: list[object], site: Site) -> None:
        """The merged object is a new one, where Python has one of the others."""
        known = [twin.value for each in others for twin in self.twins.get(id(each), ())]
        for other in {id(each): each for each in (*others, *known) if each is not copy}.values():
            for one, twin in ((copy, other), (other, copy)):
                contents = [] if isinstance(twin, Tensor) else list(map(read, holders_of(twin)))
                self.twins.setdefault(id(one), []).append(Twin(twin, contents, site))

    def keep_aliases(self, site: Site, how: str) -> NoReturn:
        """The model tells two objects apart that merging has made of one."""
        self.plan.try_with(site, "keep aliases")
        reason = f"After the branch or loop at {site}, two variables {how}."
        self.give_up(site, reason, advice.WRITE_IN_BRANCH)

    def watch(self, tracer: object, create: Callable[[], Node], kind: str, *call: Any) -> Node:
        """Make a node of the graph by ``create()``, and note its region and what it writes to."""
        self.tracer = self.tracer or tracer
        if tracer is not self.tracer:
            return create()
        for written in written_by(*call):
            self._before_write(owner_of(written), call[0])
        node = create()
        self.region_of[node] = self.root if kind == "get_attr" else self.region
        return node

    def _before_write(self, owner: Node, target: OpOverload) -> None:
        if origin.name_of(target) in _HARMLESS:
            return
        self.written.add(owner)
        home = set(self.region_of[owner].outwards())
        for region in itertools.takewhile(lambda each: each not in home, self.region.outwards()):
            if _RESHAPING in target.tags:
                what = "changes the shape of a tensor in place, in a branch or loop"
                sources.refuse_line(what, advice.WRITE_IN_BRANCH)
            if owner not in region.saved:
                saved = self.tracer.graph.call_function(torch.ops.aten.clone.default, (owner,))
                with proxies.unrecorded():
                    saved.meta["val"] = owner.meta["val"].clone()
                assert region.parent is not None
                self.region_of[saved], region.saved[owner] = region.parent, saved

    def writes_to_model(self) -> bool:
        """Whether some line writes in place to a tensor that outlives the call."""
        return any(
            node not in node.graph.find_nodes(op="placeholder")[len(self.weights) :]
            for node in self.written
            if node.op != "call_function"
        )

    def last_node(self) -> Node:
        return next(iter(reversed(self.tracer.graph.nodes)))

    def node_of(self, tensor: Tensor) -> Node | None:
        return proxies.node_of(self.tracer, tensor)

    def tensor_of(self, node: Node) -> Tensor:
        return proxies.tensor_of(self.tracer, node)

    def forget_written(self, region: Region) -> None:
        """Tracing must not go on with the constants that the region wrote to."""
        if region.saved:
            proxies.forget_constants(self.tracer, lambda node: owner_of(node) in region.saved)
