"""Where merging the sides of a branch differs from merging the passes of a loop."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opferry.compat import shapes
from opferry.exporter.capture.control_flow.plan import Treatment
from opferry.exporter.capture.control_flow.tracing.merging import PLAIN, Build, Conflict, Merger
from opferry.exporter.capture.control_flow.values import (
    Choice,
    Lost,
    Number,
    Value,
    condition_in,
    either,
    negation,
    number_type,
)
from opferry.exporter.program.assumptions import EXPORTED_FOR
from opferry.exporter.state.holders import UNBOUND, holders_of
from opferry.exporter.state.snapshot import Key


class BranchMerger(Merger):
    condition: Any
    #: For each side, the variables that nothing reads once it has run.
    dead: Sequence[Any] = ((), ())

    def variable(self, key: Key | None, a: Value, b: Value) -> Build:
        is_dead = [key in each for each in self.dead]
        if not any(is_dead):
            return super().variable(key, a, b)
        alive = [UNBOUND if dead else x for dead, x in zip(is_dead, (a, b), strict=True)]
        if alive[0] is alive[1]:
            return lambda: Lost(self.site)
        is_exact = self._is_treated("keep aliases")
        return (not is_exact and self._attempt(a, b)) or super().variable(key, *alive)

    def _is_treated(self, treatment: Treatment) -> bool:
        return self.recording.plan.has(self.site, treatment)

    def _one_formula(self, a: Number, b: Number) -> Build | None:
        recording = self.recording
        if any(not recording.is_visible(x) or shapes.has_division(x) for x in (a, b)):
            return None
        for side, (own, other) in enumerate(((a, b), (b, a))):
            region, formula = self.regions[side], shapes.expression(other)
            if recording.are_equal(own, other, region):
                return lambda other=other: other  # type: ignore[misc]
            if shapes.expression(own) == 0 and formula in recording.may_be_zero(region):
                return functools.partial(self._length_of_cache, other, side)
        return None

    def _length_of_cache(self, length: Number, empty_side: int) -> Number:
        """``0 if x.numel() == 0 else x.shape[k]`` stays a size, unless another axis is empty."""
        is_empty = negation(self.condition) if empty_side else self.condition
        is_zero = condition_in(torch.scalar_tensor(length, dtype=torch.int64) == 0)
        where = "a tensor is empty only along the axis that it measures"
        message = f"{self.site} {EXPORTED_FOR} {where}"
        self.recording.require(either(negation(is_empty), is_zero), message)
        return length

    def _logic(self, a: Value, b: Value) -> Build | None:
        for x in (a, b):
            if x is UNBOUND or not self.recording.is_visible(x):
                return None
            # A division by zero is what the condition may be there to prevent.
            if any(d.args[1].free_symbols for d in shapes.expression(x).atoms(*shapes.DIVISIONS)):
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
