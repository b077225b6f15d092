"""One capture in progress: the region that it is in, and what it has assumed on the way."""

import contextlib
import contextvars
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import Node

from opferry.compat import proxies, shapes
from opferry.exporter.capture.control_flow.syntax import sources
from opferry.exporter.capture.control_flow.tracing.plan import (
    Assumption,
    EmptyTest,
    Plan,
    Refusal,
    Site,
)
from opferry.exporter.capture.control_flow.tracing.values import Condition, negation
from opferry.exporter.capture.control_flow.tracing.writes import owner_of, written_by
from opferry.exporter.diagnostics import advice, origin
from opferry.exporter.program import markers
from opferry.exporter.program.regions import Region
from opferry.exporter.program.solving import holds

CURRENT: contextvars.ContextVar["Recording"] = contextvars.ContextVar("recording")
EXPORTED_FOR = "was exported for sizes where"
_RESHAPING = torch.Tag.inplace_view
_HARMLESS = ("aten::detach_", "aten::requires_grad_")


class Recording:
    def __init__(self, plan: Plan, weights: list[Tensor]) -> None:
        self.plan, self.weights = plan, weights
        self.regions = [Region(0, None)]
        self.root = self.region = self.regions[0]
        self.tracer: Any = None
        #: The PyTorch call that the model is in.
        self.operator = ""
        #: Whether the capture only goes on to find more functions to rewrite.
        self.is_scouting = False
        self.assumptions: dict[Any, Assumption] = {}
        self.empty_tests: dict[Site, EmptyTest] = {}
        self.cautions: list[str] = []
        self.region_of: dict[Node, Region] = {}
        self.written: set[Node] = set()
        #: The weights whose values were used to decide something.
        self.folded: dict[Node, int] = {}
        #: Merged values, each with memory that it is on one path, and the line that merged it.
        self.aliases: list[tuple[Node, Node, Site]] = []
        #: For each symbol of a merged size or number, its line, and whether it may be a size of 1.
        self.merged: dict[Any, tuple[Site, bool]] = {}
        #: The branches of the graph.
        self.sites: dict[Site, None] = {}
        #: Carried through every block like a variable of the model.
        self.hidden: dict[str, Any] = {}
        self.lasting: set[int] = set()  # Objects that outlive the call, by id.
        #: Answers to operators that are still to be enforced.
        self.pending: list[tuple[Any, bool]] = []
        self.pinned: dict[Any, Any] = {}
        self.is_narrowed = False
        self.unrollable: set[Site] = set()
        self.is_capturing = True
        self._homes: dict[Any, Region] = {}

    @property
    def env(self) -> Any:
        return proxies.fake_mode().shape_env

    def new_region(self, *facts: Condition) -> Region:
        self.token()
        self.regions.append(Region(len(self.regions), self.region))
        for fact in facts:
            self.regions[-1].learn(shapes.expression(fact))
        return self.regions[-1]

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
        self.region = region
        proxies.forget_memos()

    def is_visible(self, value: Any) -> bool:
        """Whether the number can be computed in the present region."""
        symbols = shapes.expression(value).free_symbols
        return all(self.region.is_within(self._homes.get(each, self.region)) for each in symbols)

    def is_local(self, formula: Any) -> bool:
        """Whether no other region knows any of its symbols."""
        homes = (self._homes.get(symbol, self.region) for symbol in formula.free_symbols)
        return self.is_capturing and all(home is self.region for home in homes)

    def merged_at(self, value: Any) -> set[Site]:
        symbols = shapes.expression(value).free_symbols
        return {self.merged[symbol][0] for symbol in symbols if symbol in self.merged}

    def fixed(self, number: Any) -> int | None:
        """The value of an integer, or ``None`` if it varies."""
        answer = self.region.known(self.env, shapes.expression(number))
        return None if answer is None else int(answer)

    def fails_on_example(self, failure: Any) -> bool:
        is_plain = self.region is self.root and self.is_of_sizes(failure)
        return is_plain and holds(shapes.expression(failure), shapes.example_sizes(self.env))

    def known(self, value: Any, region: Region | None = None) -> Any:
        """The truth of a condition, or ``None`` if it varies."""
        if not isinstance(value, torch.SymBool):
            return value
        answer = (region or self.region).known(self.env, shapes.expression(value))
        return None if answer is None else bool(answer)

    def is_of_sizes(self, value: Any) -> bool:
        """Whether the sizes of the inputs decide it, and their values do not."""
        return shapes.expression(value).free_symbols <= shapes.example_sizes(self.env).keys()

    def assume(self, assumption: Assumption) -> None:
        order = ("detail", "decision", "forced", "need", "check")
        key = assumption.condition, assumption.path
        earlier = self.assumptions.setdefault(key, assumption)
        if order.index(assumption.kind) > order.index(earlier.kind):
            self.assumptions[key] = assumption

    def token(self) -> Tensor:
        if not self.hidden:
            self.hidden["token"] = torch.zeros(1, dtype=torch.int64)
        return self.hidden["token"]

    def require(self, condition: Condition, message: str) -> None:
        """Make the file fail, with the message, where the condition does not hold."""
        self.hidden["token"] = markers.require(self.token(), condition, message)
        self.region.learn(shapes.expression(condition))

    def enforce_pending(self) -> None:
        """Not at once, as no node can be added in the middle of an operator."""
        while self.pinned:
            symbol, value = self.pinned.popitem()
            self.pending.append((proxies.number_of_symbol(self.tracer, symbol) == value, True))
        while self.pending:
            condition, is_true = self.pending.pop()
            if proxies.is_traceable(self.tracer, condition):
                wanted = condition if is_true else negation(condition)
                text = f"{self.source()} {EXPORTED_FOR} {shapes.expression(wanted)}"
                self.require(wanted, f"opferry: {text}")

    def give_up(self, site: Site, reason: str, fix: str) -> NoReturn:
        """A branch on sizes can still take the example's side, and the file enforce that."""
        if site in self.plan.size_branches and not self.plan.has(site, "assume"):
            self.plan.setbacks[site] = reason
            self.plan.try_with(site, "assume")
        raise Refusal(reason, fix, site)

    def watch(
        self, tracer: Any, create: Callable[[], Node], kind: str, target: Any, *arguments: Any
    ) -> Node:
        self.tracer = self.tracer or tracer
        if tracer is not self.tracer:
            return create()
        for written in written_by(target, *arguments):
            self._before_write(owner_of(written), target)
        node = create()
        self.region_of[node] = self.root if kind == "get_attr" else self.region
        return node

    def _before_write(self, owner: Node, target: Any) -> None:
        if origin.name_of(target) in _HARMLESS:
            return
        self.written.add(owner)
        home = set(self.region_of[owner].outwards())
        for region in itertools.takewhile(lambda each: each not in home, self.region.outwards()):
            if _RESHAPING in target.tags:
                site = sources.here()
                reason = f"Line {site} changes the shape of a tensor in place, in a branch or loop."
                raise Refusal(reason, advice.WRITE_IN_BRANCH, site)
            if owner not in region.saved:
                saved = self.tracer.graph.call_function(torch.ops.aten.clone.default, (owner,))
                with proxies.unrecorded():
                    saved.meta["val"] = owner.meta["val"].clone()
                assert region.parent is not None
                self.region_of[saved], region.saved[owner] = region.parent, saved

    def tensor_of(self, node: Node) -> Tensor:
        return proxies.tensor_of(self.tracer, node)

    def forget_written(self, region: Region) -> None:
        if region.saved:
            proxies.forget_constants(self.tracer, lambda node: owner_of(node) in region.saved)

    def source(self) -> str:
        return origin.source_of_frame(sys._getframe())
