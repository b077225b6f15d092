"""Make inputs of other sizes from the example, to try the dynamic axes."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch

from opferry.compat import shapes
from opferry.compat.operators import pytree
from opferry.exporter.capture.control_flow.tracing.capturing import recording_of
from opferry.exporter.capture.control_flow.tracing.plan import Assumption
from opferry.exporter.diagnostics.origin import origin_of
from opferry.exporter.program.onnx_program import call_nodes
from opferry.exporter.program.solving import Sizes, holds, solutions, value_at
from opferry.exporter.request.declared_sizes import declared_sizes, is_frozen, traced_inputs
from opferry.exporter.request.options import Inputs, Request


def _stretch(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    """Repeat or drop neighbours, so that sorted data stay sorted and indices stay valid."""
    positions = torch.linspace(0, tensor.shape[axis] - 1, size, dtype=torch.float64)
    return tensor.index_select(axis, positions.round().long())


def formula_of(assumption: Assumption) -> Any:
    """It holds wherever its line is not reached."""
    return sympy.Or(assumption.condition, *map(sympy.Not, assumption.path))


class Resizer:
    def __init__(self, program: torch.export.ExportedProgram, request: Request) -> None:
        self.inputs, self.ranges = request.inputs, program.range_constraints
        self.axes: dict[tuple[int, int], Any] = {}
        self.example: Sizes = {}
        #: The value of each symbol that is not free to change.
        self.given: dict[Any, Any] = {}
        recorded = list(recording_of(program).assumptions.values())
        equated = {
            s
            for each in recorded
            for s in each.condition.free_symbols
            if each.condition.is_Equality
        }
        for leaf, traced in traced_inputs(program, request):
            for axis, size in enumerate(getattr(traced, "shape", ())):
                first, formula = shapes.first_expression(size), shapes.expression(size)
                if is_frozen(size) or not leaf.shape[axis]:
                    self.given.update(dict.fromkeys(first.free_symbols, leaf.shape[axis]))
                    continue
                if first.is_Symbol and first != formula and first not in equated:
                    self.given[first] = formula  # The reader declared it so.
                self.axes[id(leaf), axis] = formula = formula if first in self.given else first
                hints = shapes.example_sizes(size.node.shape_env)
                self.example.update({s: int(hints[s]) for s in formula.free_symbols})
        self.declared = {
            self.axes.get((id(each.tensor), each.axis)): each for each in declared_sizes(request)
        }
        self._tie_same_names()
        self.assumptions = self._in_free_symbols([*recorded, *self._narrowed_ranges()])
        # These packages do not check an index against a size, and would crash on a smaller one.
        self.may_shrink = not any(
            origin_of(node).operator.startswith(("torch_scatter::", "torch_cluster::", "pyg::"))
            for node in call_nodes(program)
        )

    def _tie_same_names(self) -> None:
        """Tracing gives each axis a symbol of its own, even if the reader gave several one name."""
        first: dict[str, Any] = {}
        for symbol, each in self.declared.items():
            is_named = isinstance(each.dim, str) and symbol is not None and symbol.is_Symbol
            if is_named and first.setdefault(each.dim, symbol) != symbol:
                self.given[symbol] = first[each.dim]
        self.axes = {axis: self.free(size) for axis, size in self.axes.items()}
        self.example = {s: size for s, size in self.example.items() if s not in self.given}

    def free(self, formula: Any) -> Any:
        given = {symbol: sympy.sympify(value) for symbol, value in self.given.items()}
        return formula.xreplace(given).xreplace(given)

    def _narrowed_ranges(self) -> Iterator[Assumption]:
        for symbol in self.example.keys() & self.declared.keys() & self.ranges.keys():
            allowed = self.ranges[symbol]
            if allowed.lower > 2:
                yield Assumption(symbol >= allowed.lower, "detail", "")
            if allowed.upper.is_Integer:
                yield Assumption(symbol <= allowed.upper, "detail", "")

    def _in_free_symbols(self, assumptions: list[Assumption]) -> list[Assumption]:
        found = (
            each._replace(
                condition=self.free(each.condition), path=tuple(map(self.free, each.path))
            )
            for each in assumptions
        )
        symbols = self.example.keys()
        return [each for each in found if set() < formula_of(each).free_symbols <= symbols]

    def name_of(self, symbol: Any) -> str:
        """As the reader declared it, or nothing."""
        dim = self.declared[symbol].dim if symbol in self.declared else None
        return dim if isinstance(dim, str) else getattr(dim, "__name__", "")

    def allowed(self, symbol: Any) -> tuple[int, int]:
        """The range that the reader declared."""
        if symbol not in self.declared and symbol in self.ranges:
            lowest, highest = self.ranges[symbol].lower, self.ranges[symbol].upper
        else:
            dim = self.declared[symbol].dim if symbol in self.declared else None
            lowest, highest = getattr(dim, "min", None) or 1, getattr(dim, "max", None) or 2**40
        return int(max(lowest, 1)), int(min(highest, 2**40))

    def _affordable(self, symbol: Any) -> tuple[int, int]:
        (lowest, highest), size = self.allowed(symbol), self.example[symbol]
        return lowest if self.may_shrink else size, min(highest, max(8 * size, 256))

    def can_fail(self, assumption: Assumption) -> bool:
        broken = [*assumption.path, sympy.Not(assumption.condition)]
        return next(solutions(broken, self.example, self.allowed), None) is not None

    def others(self) -> Iterator[Sizes]:
        """Candidates for which all that tracing assumed holds, of which one is enough."""
        symbols, assumed = list(self.example.items()), list(map(formula_of, self.assumptions))
        candidates = [
            {symbol: size + 3 + 2 * place for place, (symbol, size) in enumerate(symbols)},
            {symbol: 2 * size for symbol, size in symbols},
            *({**self.example, symbol: 2 * size} for symbol, size in symbols),
            {symbol: size - 1 for symbol, size in symbols},
        ]
        for sizes in candidates:
            bounds = {symbol: self._affordable(symbol) for symbol in sizes}
            start = {s: min(max(size, bounds[s][0]), bounds[s][1]) for s, size in sizes.items()}
            found = (
                each for each in solutions(assumed, start, self._affordable) if each != self.example
            )
            yield from itertools.islice(found, 1)

    def where(
        self, conditions: Sequence[Any], assumptions: Sequence[Assumption]
    ) -> Iterator[Sizes]:
        """Sizes that meet the conditions, and as many of the assumptions as can be."""
        needs = [each for each in assumptions if each.kind in ("check", "need")]
        checks = [each for each in assumptions if each.kind == "check"]
        found: list[Sizes] = []
        for kept in (assumptions, needs, checks):
            wanted = [*conditions, *map(formula_of, kept)]
            for sizes in itertools.islice(solutions(wanted, self.example, self._affordable), 2):
                if sizes not in found:
                    found.append(sizes)
                    yield sizes

    def with_empty(self, tested: set[Any]) -> list[Sizes]:
        """Each of these axes empty: alone, with those of its length, and all at once."""
        free = {symbol for each in tested for symbol in self.free(each).free_symbols}
        symbols = [s for s in self.example if s in free and self._may_be_empty(s)]
        alike = ([s for s in self.example if self.example[s] == self.example[t]] for t in symbols)
        groups = dict.fromkeys(map(frozenset, (*([s] for s in symbols), *alike, symbols)))
        return [{**self.example, **dict.fromkeys(group, 0)} for group in groups if group]

    def _may_be_empty(self, symbol: Any) -> bool:
        dim = self.declared[symbol].dim if symbol in self.declared else None
        return self.may_shrink and not getattr(dim, "min", None)

    def broken_at(self, sizes: Sizes) -> list[Assumption]:
        return [each for each in self.assumptions if not holds(formula_of(each), sizes)]

    def inputs_at(self, sizes: Sizes) -> Inputs:
        def resized(leaf: torch.Tensor) -> torch.Tensor:
            result = leaf.detach()
            for axis in range(leaf.dim()):
                if (id(leaf), axis) in self.axes:
                    size = int(value_at(self.axes[id(leaf), axis], sizes))
                    result = _stretch(result, axis, max(size, 0))
            return result

        return Inputs(*pytree.tree_map_only(torch.Tensor, resized, tuple(self.inputs)))
