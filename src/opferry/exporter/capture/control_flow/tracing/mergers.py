"""Where merging the sides of a branch differs from merging the passes of a loop."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from opferry.compat import shapes
from opferry.exporter.capture.control_flow.plan import Treatment
from opferry.exporter.capture.control_flow.tracing.merging import PLAIN, Build, Conflict, Merger
from opferry.exporter.capture.control_flow.values import (
    Choice,
    Lost,
    Value,
    negation,
    number_type,
)
from opferry.exporter.state.holders import UNBOUND, holders_of
from opferry.exporter.state.snapshot import Key


class BranchMerger(Merger):
    condition: Any
    #: For each side, the variables that nothing reads once it has run.
    dead: Sequence[Any] = ((), ())

    def variable(self, key: Key | None, a: Value, b: Value) -> Build:
        is_dead = [key in each for each in self.dead]
        if all(is_dead):
            return lambda: Lost(self.site)
        if any(is_dead):
            alive = (UNBOUND, b) if is_dead[0] else (a, UNBOUND)
            if alive[0] is alive[1]:
                return lambda: Lost(self.site)
            is_exact = self._is_treated("keep aliases")
            return (not is_exact and self._attempt(a, b)) or super().variable(key, *alive)
        return super().variable(key, a, b)

    def _is_treated(self, treatment: Treatment) -> bool:
        return self.recording.plan.has(self.site, treatment)

    def _logic(self, a: Value, b: Value) -> Build | None:
        for x in (a, b):
            # A division by zero is what the condition may be there to prevent.
            divisors = [] if x is UNBOUND else shapes.expression(x).atoms(*shapes.DIVISIONS)
            if x is UNBOUND or any(each.args[1].free_symbols for each in divisors):
                return None
            if not self.recording.is_visible(x):
                return None

        def formula() -> Any:
            sides: Any = ((self.condition, a), (negation(self.condition), b))
            terms = [side if x is True else side & x for side, x in sides if x is not False]
            if a is True or b is True:
                terms = [side if x is True else x for side, x in sides if x is not False]
            return terms[0] if len(terms) == 1 else terms[0] | terms[1]

        return formula


class LoopMerger(Merger):
    """Merges the state before a loop with that after a pass."""

    #: Whether the first pass was traced apart. Until then, only simple variables are carried.
    is_peeled = False

    def variable(self, key: Key | None, a: Value, b: Value) -> Build:
        lost = Lost(self.site)
        if not self.is_peeled:
            if a is UNBOUND or isinstance(a, Lost):
                return lambda: lost
            return self.value(a, b)
        options = b.options if isinstance(b, Choice) else [(True, b)]
        if a is not b and any(self._is_made_anew(value) for _, value in options):
            return lambda: lost
        try:
            return super().variable(key, a, b)
        except Conflict:
            return lambda: lost

    def _is_made_anew(self, value: Value) -> bool:
        is_data = isinstance(value, Tensor | PLAIN | tuple | slice | None) or number_type(value)
        is_record = holders_of(value) and not callable(value)
        return not is_data and not is_record and id(value) not in self.snapshot.seen
