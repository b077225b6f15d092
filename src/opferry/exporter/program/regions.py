"""The sides of branches and the bodies of loops, and what is known of the sizes in each."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import sympy

from opferry.compat import shapes
from opferry.exporter.diagnostics.origin import Site
from opferry.exporter.program.solving import Sizes, holds, solutions, value_at

# A size that depends on data is taken to be large, and divisible by whatever divides it.
_ORDINARY = 5040
_SLOW_TO_PROVE = 25  # In parts of a formula.
# These are answered part by part. PyTorch would multiply them out, which can take very long.
_LOGIC = sympy.And | sympy.Or | sympy.Not


@dataclass(eq=False)
class Region:
    """What a region learns stays with it. The ``ShapeEnv`` would hold it true everywhere."""

    index: int
    parent: "Region | None"
    facts: list[Any] = field(default_factory=list)
    #: By the node that owns the memory: its value from before the block, if the block writes to it.
    saved: dict[Any, Any] = field(default_factory=dict)
    is_discarded: bool = False
    #: The line of the branch or loop.
    site: Site | None = None
    is_loop: bool = False
    _answers: dict[Any, Any] = field(default_factory=dict)
    _witness: Sizes = field(default_factory=dict)
    _searched: list[Any] = field(default_factory=list)

    def outwards(self) -> Iterator["Region"]:
        region: Region | None = self
        while region:
            yield region
            region = region.parent

    def is_within(self, other: "Region | None") -> bool:
        return any(region is other for region in self.outwards())

    def all_facts(self) -> list[Any]:
        return [fact for region in self.outwards() for fact in region.facts]

    def learn(self, fact: Any) -> None:
        if isinstance(fact, sympy.Not):
            fact = fact.to_nnf(simplify=False)
        self.facts += [each for each in sympy.And.make_args(fact) if each.free_symbols]

    def known(self, env: Any, question: Any) -> Any:
        """The value of the expression here, or ``None`` if it varies."""
        facts = self.all_facts()
        if not facts and not isinstance(question, _LOGIC):
            return shapes.certain_value(env, question)
        key = question, len(facts), env.num_deferred_runtime_asserts
        if key not in self._answers:
            self._answers[key] = self._work_out(env, question, facts)
        return self._answers[key]

    def _work_out(self, env: Any, question: Any, facts: list[Any]) -> Any:
        if isinstance(question, _LOGIC):
            if question in facts:
                return sympy.true
            answers = {part: self.known(env, part) for part in question.args}
            rest = question.xreplace({k: v for k, v in answers.items() if v is not None})
            if not rest.free_symbols:
                return rest
            return sympy.false if sympy.Not(question).to_nnf(simplify=False) in facts else None
        return shapes.certain_value(env, question, facts)

    def sample(self, env: Any, question: Any) -> Any:
        """One value that the expression has here, which is far quicker to find than a proof.

        For a long one, sizes that break the facts will do: only an identity is worth its proof.
        """
        symbols, facts = shapes.symbols_of(question), self.all_facts()
        key = symbols, len(facts), len(env.axioms)
        if key not in self._answers:
            # A proof uses no other facts than these either.
            facts = [x for x in map(env.replace, facts) if {*symbols} & {*shapes.symbols_of(x)}]
            sizes = self._sizes_for(env, question, facts)
            truths = [*((x, sympy.true) for x in facts), *shapes.axioms_about(env, question)]
            is_possible = all(value_at(each, sizes) is truth for each, truth in truths)
            self._answers[key] = {each: sizes[each] for each in symbols}, is_possible
        sizes, is_possible = self._answers[key]
        is_enough = is_possible or shapes.is_long(question, _SLOW_TO_PROVE)
        return value_at(question, sizes) if is_enough else None

    def witness(self, env: Any, question: Any) -> Sizes:
        """Sizes with which this region may run: the example's, as far as the facts allow."""
        return self._sizes_for(env, question, [env.replace(fact) for fact in self.all_facts()])

    def _sizes_for(self, env: Any, question: Any, facts: list[Any]) -> Sizes:
        example, sizes = shapes.example_sizes(env), self._witness
        for symbol in (s for each in (*facts, question) for s in shapes.symbols_of(each)):
            allowed = env.var_to_range[symbol]
            if symbol not in sizes or not allowed.lower <= sizes[symbol] <= allowed.upper:
                allowed = shapes.range_of(env, symbol, facts)
                usual = example.get(symbol, _ORDINARY * (len(sizes) + 2))
                size = min(max(usual, allowed.lower), allowed.upper)
                sizes[symbol] = int(size) if symbol.is_integer else float(size)
        if facts != self._searched and not all(holds(fact, sizes) for fact in facts):
            self._searched = facts

            def bounds(symbol: Any) -> tuple[Any, Any]:
                allowed = shapes.range_of(env, symbol)
                return allowed.lower, allowed.upper

            sizes.update(next(solutions(facts, sizes, bounds), {}))
        return sizes
