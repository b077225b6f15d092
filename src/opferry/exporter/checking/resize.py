"""Make inputs of other sizes from the example, to try the dynamic axes."""

import itertools
from collections.abc import Iterator
from typing import Any

import sympy
import torch

from opferry.compat.operators import pytree
from opferry.exporter.declared import declared_sizes, is_frozen, traced_inputs
from opferry.exporter.diagnostics.origin import origin_of
from opferry.exporter.program import call_nodes
from opferry.exporter.request import Inputs, Request

Sizes = dict[Any, int]  # By symbol.
_MOST_ASSUMPTIONS = 4


def _stretch(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    """Repeat or drop neighbours, so that sorted data stay sorted and indices stay valid."""
    positions = torch.linspace(0, tensor.shape[axis] - 1, size, dtype=torch.float64)
    return tensor.index_select(axis, positions.round().long())


def _same_name(declared: dict[Any, Any]) -> dict[Any, Any]:
    """Tracing gives each axis a symbol of its own, even if the reader gave several one name."""
    first: dict[str, Any] = {}
    named = {s: name for s, name in declared.items() if isinstance(name, str) and s and s.is_Symbol}
    return {s: first[name] for s, name in named.items() if first.setdefault(name, s) != s}


def _is_false(assumption: Any, sizes: Sizes) -> bool:
    try:
        return not assumption.xreplace({s: sympy.Integer(size) for s, size in sizes.items()})
    except (ArithmeticError, AssertionError, TypeError):
        return True  # It cannot even be computed at these sizes.


class Resizer:
    def __init__(self, program: torch.export.ExportedProgram, request: Request) -> None:
        self.inputs, self.ranges = request.inputs, program.range_constraints
        self.axes: dict[tuple[int, int], Any] = {}
        self.example: Sizes = {}
        for leaf, traced in traced_inputs(program, request):
            for axis, size in enumerate(getattr(traced, "shape", ())):
                if not is_frozen(size) and leaf.shape[axis]:
                    self.axes[id(leaf), axis] = size.node.expr
                    self.shape_env = size.node.shape_env
                    hints = self.shape_env.backed_var_to_val
                    self.example.update({s: int(hints[s]) for s in size.node.expr.free_symbols})
        self.declared = {
            self.axes.get((id(each.tensor), each.axis)): each.dim
            for each in declared_sizes(request)
        }
        self.tied = _same_name(self.declared)
        self.axes = {axis: size.xreplace(self.tied) for axis, size in self.axes.items()}
        self.example = {s: size for s, size in self.example.items() if s not in self.tied}
        # These packages do not check an index against a size, and would crash on a smaller one.
        self.may_shrink = not any(
            origin_of(node).operator.startswith(("torch_scatter::", "torch_cluster::", "pyg::"))
            for node in call_nodes(program)
        )

    def others(self) -> Iterator[Inputs]:
        """Candidates within the traced ranges, of which one is enough."""
        symbols = list(self.example.items())
        candidates = [
            {symbol: size + 3 + 2 * place for place, (symbol, size) in enumerate(symbols)},
            {symbol: 2 * size for symbol, size in symbols},
            *({**self.example, symbol: 2 * size} for symbol, size in symbols),
            {symbol: max(size - 1, 1) for symbol, size in symbols},
        ]
        for sizes in candidates:
            yield from self._inputs({s: self._within_range(s, size) for s, size in sizes.items()})

    def beyond_traced_ranges(self) -> Iterator[Inputs]:
        """Sizes that the reader allowed but tracing ruled out: ONNX does not enforce a range."""
        for symbol, size in self.example.items():
            if symbol in self.declared and symbol in self.ranges:
                traced, dim = self.ranges[symbol], self.declared[symbol]
                lowest = max(getattr(dim, "min", None) or 1, 1)
                highest = min(getattr(dim, "max", None) or 2**62, max(8 * size, 256))
                for edge in (traced.lower - 1, traced.upper + 1):
                    if lowest <= edge <= highest:
                        yield from self._inputs({**self.example, symbol: int(edge)})

    def against_assumptions(self) -> Iterator[Inputs]:
        """Sizes at which something that tracing assumed is false, such as ``n % 2 == 0``."""
        asserted = itertools.chain(*self.shape_env.deferred_runtime_asserts.values())
        assumed = (each.expr.xreplace(self.tied) for each in (*asserted, *self.shape_env.guards))
        assumptions = {each: None for each in assumed if each.free_symbols <= self.example.keys()}
        candidates = [
            {**self.example, symbol: self._within_range(symbol, max(other, 2))}
            for symbol, size in self.example.items()
            for other in (size + 1, 2 * size, size // 2, 2, max(8 * size, 256))
        ]
        chosen: list[Sizes] = []
        for assumption in assumptions:
            sizes = next((s for s in (*chosen, *candidates) if _is_false(assumption, s)), None)
            if sizes is not None and sizes not in chosen and len(chosen) < _MOST_ASSUMPTIONS:
                chosen.append(sizes)
                yield from self._inputs(sizes)

    def _within_range(self, symbol: Any, size: int) -> int:
        allowed = self.ranges.get(symbol)
        return int(min(max(size, allowed.lower), allowed.upper)) if allowed else size

    def _inputs(self, sizes: Sizes) -> Iterator[Inputs]:
        shrinks = any(size < self.example[symbol] for symbol, size in sizes.items())
        if sizes == self.example or (shrinks and not self.may_shrink):
            return

        def resized(leaf: torch.Tensor) -> torch.Tensor:
            result = leaf.detach()
            for axis in range(leaf.dim()):
                if (id(leaf), axis) in self.axes:
                    result = _stretch(
                        result, axis, max(int(self.axes[id(leaf), axis].subs(sizes)), 0)
                    )
            return result

        yield Inputs(*pytree.tree_map_only(torch.Tensor, resized, tuple(self.inputs)))
