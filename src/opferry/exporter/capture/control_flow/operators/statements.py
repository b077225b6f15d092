"""Run the statements of a converted function, each of which is a function without arguments."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any

import sympy

from opferry.compat import shapes
from opferry.compat.patching import holding
from opferry.exporter.capture.control_flow.operators import python_numbers
from opferry.exporter.capture.control_flow.operators.choices import evaluate, leave, one, unsplit
from opferry.exporter.capture.control_flow.plan import Refusal
from opferry.exporter.capture.control_flow.syntax import sources
from opferry.exporter.capture.control_flow.syntax.converting import cells_of, provided
from opferry.exporter.capture.control_flow.tracing import blocks, branches, lists, loops
from opferry.exporter.capture.control_flow.tracing.recording import CURRENT
from opferry.exporter.capture.control_flow.values import (
    Condition,
    Number,
    Steps,
    Value,
    both,
    negation,
)
from opferry.exporter.diagnostics import advice
from opferry.exporter.diagnostics.origin import Site
from opferry.exporter.registry import SHORTCUTS, Function
from opferry.exporter.state.holders import UNBOUND, read

Block = Sequence[Callable[[], Any]]
_MOST_UNROLLED = 2000


def _known(condition: Condition) -> bool | None:
    return condition if isinstance(condition, bool) else CURRENT.get().known(condition)


@provided
class Frame:
    """``return``, ``break`` and ``continue`` set flags, which may come to depend on the input."""

    def __init__(self, variables: Callable[[], Any]) -> None:
        self.variables = {(id(cell), 0) for cell in variables.__closure__ or ()}
        self.flags: dict[str, Any] = {"leaving": False, "broke": False, "returned": False}
        self.result: dict[str, Any] = {}

    def run(self, block: Block) -> Any:
        with holding(blocks.FRAME, self):
            self.block(block)
        return leave(self.result["value"])

    def block(self, block: Block) -> None:
        for place, statement in enumerate(block):
            if self.flags["leaving"] is not False:
                site = Site(statement.__code__.co_filename, statement.__code__.co_firstlineno)
                self._unless("leaving", functools.partial(self.block, block[place:]), site)
                return
            evaluate(statement)

    def _unless(self, flag: str, action: Function, site: Site, otherwise: Value = None) -> Any:
        def skip() -> Any:
            known = {name: _known(value) for name, value in self.flags.items()}
            self.flags.update({name: value for name, value in known.items() if value is not None})
            return otherwise

        def go_on() -> Any:
            self.flags.update(dict.fromkeys(self.flags, False))
            return action()

        known = _known(self.flags[flag])
        if known is None:
            return branches.branch(self.flags[flag], skip, go_on, site, is_split=True)
        return skip() if known else go_on()

    def return_(self, value: Value) -> None:
        self.result["value"] = value
        self.flags.update(leaving=True, broke=True, returned=True)

    def break_(self) -> None:
        self.flags.update(leaving=True, broke=True)

    def continue_(self) -> None:
        self.flags.update(leaving=True)

    def finally_(self, block: Block) -> None:
        flags = dict(self.flags)
        self.flags.update(dict.fromkeys(flags, False))
        self.block(block)
        if self.flags["leaving"] is False:
            self.flags.update(flags)

    def if_(self, condition: Condition, then: Block, otherwise: Block) -> None:
        if not isinstance(condition, bool) and sources.has_in_body(SHORTCUTS):
            condition = False
        branches.choose(condition, lambda: self.block(then), lambda: self.block(otherwise), True)

    def raise_if(self, condition: Condition, block: Block) -> None:
        known = _known(condition)
        if known is None and CURRENT.get().holds_for_example(condition):
            known = bool(condition)  # The model may catch this error, so the answer is assumed.
        if known is None:
            branches.demand(negation(condition), sources.here())
        elif known:
            self.block(block)

    def while_(self, test: Callable[[], Condition], body: Block, otherwise: Block | None) -> None:
        """There is no ``otherwise`` if only a ``return`` can end the loop."""
        site = sources.here()

        def going() -> Condition:
            return self._unless("broke", lambda: evaluate(test), site, otherwise=False)

        def one_pass() -> Condition:
            self._pass(body)
            return going()

        condition = going()
        while (known := _known(condition)) is not False:
            if known is None:
                recording = CURRENT.get()
                is_of_sizes = recording.is_of_sizes(condition)
                if not (is_of_sizes and _is_unrolled(site)):
                    loops.repeat(condition, one_pass, site, is_of_sizes, condition)
                    break
                if not condition:
                    break
            condition = one_pass()
        if otherwise is None:
            self.flags["returned"] = True
        self._after_loop(otherwise or (), site)

    def for_(self, items: Iterable[Value], bind: Function, body: Block, otherwise: Block) -> None:
        site = sources.here()

        def run(item: Value) -> None:
            evaluate(lambda: bind(item))
            self._pass(body)

        if (steps := lists.steps_of(one(items))) and not _is_unrolled(site):
            self._over(steps, run, site)
        else:
            if steps:
                CURRENT.get().assumptions.cautions.append(CURRENT.get().plan.unrolled[site])
            self._over_known(steps or items, run, site)
        self._after_loop(otherwise, site)

    def _over_known(self, items: Iterable[Value], run: Callable[[Value], None], site: Site) -> None:
        guarded, iterator = 0, iter(items)
        for place in itertools.count():
            if (item := unsplit(lambda: next(iterator, UNBOUND))) is UNBOUND:
                break
            if _known(self.flags["broke"]) is None:
                if (rest := _rest_of(items, place, item)) and not _is_unrolled(site):
                    return self._over(rest, run, site)
                if (guarded := guarded + 1) > _MOST_UNROLLED:
                    reason = f"The loop at {site} may break on any of very many Python objects."
                    raise Refusal(reason, advice.LOOP_OVER_RANGE, site)
            self._unless("broke", functools.partial(run, item), site)
            if _known(self.flags["broke"]):
                break

    def _over(self, steps: Steps, run: Callable[[Value], None], site: Site) -> None:
        def going(step: Number) -> Condition:
            return both(negation(self.flags["broke"]), steps.count is None or step < steps.count)

        for_each(steps, run, going, site)

    def _pass(self, body: Block) -> None:
        self.flags.update(dict.fromkeys(self.flags, False))
        self.block(body)
        self.flags["leaving"] = self.flags["broke"]

    def _after_loop(self, otherwise: Block, site: Site) -> None:
        self.flags["leaving"] = self.flags["returned"]

        # A break in the else block belongs to the loop around this one.
        broke, self.flags["broke"] = self.flags["broke"], self.flags["returned"]
        if otherwise and _known(broke) is None:
            branches.branch(broke, lambda: None, lambda: self.block(otherwise), site, is_split=True)
        elif otherwise and not _known(broke):
            self.block(otherwise)


@provided
def locals_of(variables: FunctionType, *names: str) -> dict[str, Value]:
    """``locals()``, from a function that names each variable."""
    cells = cells_of(variables)
    return {name: one(value) for name in names for value in read(cells[name]).values()}


def _is_unrolled(site: Site) -> bool:
    return CURRENT.get().plan.has(site, "unroll")


def _rest_of(items: Value, place: int, item: Value) -> Steps | None:
    """The items from this one on, if they can be computed."""
    if isinstance(items, range):
        return Steps(len(items) - place, lambda index: item + index * items.step)
    if isinstance(items, itertools.count):
        step = next(items) - item
        return Steps(None, lambda index: item + index * step)
    return None


class _First:
    """The step at which the loop starts. It is no Python state of the model's."""

    step = 0


def for_each(steps: Steps, run: Function, going: Callable[[Value], Condition], site: Site) -> None:
    """Trace a loop over the steps. ``going`` tells whether the pass with a number runs."""
    recording, position, first = CURRENT.get(), {"step": 0}, _First()

    def one_pass() -> Condition:
        step = position["step"]
        if isinstance(step, int):
            first.step = step
        recording.small |= shapes.symbols_in([step])
        recording.region.learn(shapes.expression(step) >= sympy.Integer(first.step))
        if steps.count is not None:
            recording.region.learn(shapes.expression(step < steps.count))
        run(steps.item(step))
        position["step"] = step + 1
        return going(step + 1)

    if recording.known(start := going(0)) is not False:
        may_unroll = steps.count is not None and recording.is_of_sizes(steps.count)
        test = operator.gt, steps.count, 0
        may_be_empty = recording.known(start) and python_numbers.hides_zero(*test)
        runs = python_numbers.at_run_time(*test) if may_be_empty else start
        loops.repeat(start, one_pass, site, may_unroll, runs)
