"""Try an export on other sizes, made from the example. That can show a fault, but is no proof."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch.export import ExportedProgram

from opferry.comparing.report import Caution, Report
from opferry.compat import shapes
from opferry.compat.operators import call_nodes
from opferry.compat.shapes import Formula
from opferry.exporter.diagnostics.origin import origin_of
from opferry.exporter.program.assumptions import assumptions_of, env_of
from opferry.exporter.program.solving import Sizes, holds, solutions, value_at
from opferry.exporter.request.declared_sizes import is_frozen, traced_inputs
from opferry.exporter.request.options import Inputs, Request


def _stretch(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    """Repeat or drop neighbours, so that sorted data stay sorted and indices stay valid."""
    positions = torch.linspace(0, tensor.shape[axis] - 1, size, dtype=torch.float64)
    return tensor.index_select(axis, positions.round().long())


class Resizer:
    """Finds sizes that the file supports, and makes inputs that have them."""

    def __init__(self, program: torch.export.ExportedProgram, request: Request) -> None:
        self.inputs, self.env = request.inputs, env_of(program)
        assumptions = assumptions_of(program)
        self.axes: dict[tuple[int, int], Formula] = {}
        self.example: Sizes = {}
        hints = shapes.example_sizes(self.env) if self.env else {}
        #: Tracing gives each axis a symbol of its own, even if the reader gave several one name.
        self.tied: dict[Formula, Formula] = {}
        for fact in assumptions.declared:
            fact = self._in_free_symbols(fact)
            if fact.is_Equality and fact.lhs.is_Symbol:
                self.tied = {s: x.xreplace({fact.lhs: fact.rhs}) for s, x in self.tied.items()}
                self.tied[fact.lhs] = fact.rhs
        for leaf, traced in traced_inputs(program, request):
            for axis, size in enumerate(getattr(traced, "shape", ())):
                formula = shapes.expression(size).xreplace(self.tied)
                if (
                    leaf.shape[axis]
                    and not is_frozen(size)
                    and formula.free_symbols <= hints.keys()
                ):
                    self.axes[id(leaf), axis] = formula
                    self.example.update({s: int(hints[s]) for s in formula.free_symbols})
        assumed = [each.formula for each in assumptions.on_sizes.values()]
        self.assumed = self.changeable([*assumptions.declared, *assumed])
        # These packages do not check an index against a size, and would crash on a smaller one.
        self.may_shrink = not any(
            origin_of(node).operator.startswith(("torch_scatter::", "torch_cluster::", "pyg::"))
            for node in call_nodes(program)
        )

    def _in_free_symbols(self, formula: Formula) -> Formula:
        return self.env.replace(formula).xreplace(self.tied) if self.env else formula

    def changeable(self, conditions: Sequence[Formula]) -> list[Formula]:
        """Those of the conditions that are about the sizes which can be changed."""
        replaced = map(self._in_free_symbols, conditions)
        return [each for each in replaced if set() < each.free_symbols <= self.example.keys()]

    def _affordable(self, symbol: Formula) -> tuple[int, int]:
        assert self.env is not None
        allowed, size = shapes.range_of(self.env, symbol, self.assumed), self.example[symbol]
        lowest = max(int(allowed.lower), 1) if self.may_shrink else size
        return lowest, int(min(allowed.upper, max(8 * size, 256)))

    def others(self) -> Iterator[Sizes]:
        """Candidates for which all that tracing assumed holds, of which one is enough."""
        symbols = list(self.example.items())
        candidates = [
            {symbol: size + 3 + 2 * place for place, (symbol, size) in enumerate(symbols)},
            {symbol: 2 * size for symbol, size in symbols},
            *({**self.example, symbol: 2 * size} for symbol, size in symbols),
            {symbol: size - 1 for symbol, size in symbols},
        ]
        for sizes in candidates:
            bounds = {symbol: self._affordable(symbol) for symbol in sizes}
            start = {s: min(max(size, bounds[s][0]), bounds[s][1]) for s, size in sizes.items()}
            found = solutions(self.assumed, start, self._affordable)
            yield from itertools.islice((each for each in found if each != self.example), 1)

    def where(self, conditions: Sequence[Formula]) -> Iterator[Sizes]:
        """Up to two sets of sizes that meet the conditions too."""
        wanted = [*conditions, *self.assumed]
        return itertools.islice(solutions(wanted, self.example, self._affordable), 2)

    def inputs_at(self, sizes: Sizes) -> Inputs:
        def resized(leaf: torch.Tensor) -> torch.Tensor:
            result = leaf.detach()
            for axis in range(leaf.dim()):
                if (id(leaf), axis) in self.axes:
                    size = int(value_at(self.axes[id(leaf), axis], sizes))
                    result = _stretch(result, axis, max(size, 0))
            return result

        return self.inputs.changed(resized)


#: The report on some inputs, or ``None`` if they cannot be compared.
Check = Callable[[Inputs], Report | None]
_MOST_SIDES = 8


class OtherSizes:
    """Tries one other size, and sizes that reach each side of a branch on sizes."""

    def __init__(self, request: Request, program: ExportedProgram) -> None:
        self.request, self.resizer = request, Resizer(program, request)
        self.regions = assumptions_of(program).regions
        self.tried: list[Sizes] = [self.resizer.example]

    def check(self, check: Check) -> Report:
        """The report on the first sizes that show a fault."""
        if not self.resizer.example:
            return Report()
        report = self._first(check, self.resizer.others())
        if report is None:
            note = "No other size could be compared with PyTorch. Give one in examples=."
            report = Report(notes=[] if self.request.examples else [Caution(note)])
        for path in itertools.islice(self._untried_paths(), _MOST_SIDES):
            if report.ok and (other := self._first(check, self.resizer.where(path))) is not None:
                report = report if other.ok else other
        return report if not report.ok else Report(notes=report.notes[:1] * (len(self.tried) < 2))

    def _first(self, check: Check, candidates: Iterable[Sizes]) -> Report | None:
        for sizes in candidates:
            inputs = self.resizer.inputs_at(sizes)
            if (report := check(inputs)) is not None:
                self.tried.append(sizes)
                prefix = f"With input sizes {inputs.sizes()}: "
                report.findings = [finding.prefixed(prefix) for finding in report.findings]
                return report
        return None

    def _untried_paths(self) -> Iterator[list[Formula]]:
        """For each side of a branch on sizes, what leads there."""
        for region in self.regions[1:]:
            if not any(each.is_discarded for each in region.outwards()):
                path = self.resizer.changeable(region.all_facts())
                if not any(all(holds(each, sizes) for each in path) for sizes in self.tried):
                    yield path

    def inputs(self) -> list[Inputs]:
        """The example, and all that were made from it."""
        return [self.resizer.inputs_at(sizes) for sizes in self.tried]
