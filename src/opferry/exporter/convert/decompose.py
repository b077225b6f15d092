"""Decompose a captured program, in one pass, into operators that have a translation."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from opferry.compat import decomposing
from opferry.compat.operators import OpOverload, OpOverloadPacket, pytree
from opferry.compat.tracing import symbolic_sizes
from opferry.compat.translation import stock_registry
from opferry.exporter import registry
from opferry.exporter.convert import complex_values
from opferry.exporter.convert.complex_values import has_complex, is_complex_call
from opferry.exporter.convert.gaps import RuleError
from opferry.exporter.diagnostics import origin
from opferry.exporter.program import markers
from opferry.exporter.program.assumptions import USUAL_PATH, Assumptions, assumptions_of
from opferry.exporter.program.size_questions import retracing
from opferry.exporter.program.structure import structure
from opferry.exporter.registry import Rule, Unsupported, rules_for
from opferry.exporter.request.options import Request

# Why an operator was left whole. Translation reports it, or falls back.
Failures = dict[Any, Exception]


class _DeadEnd(Exception):
    """A decomposition reached one of PyTorch's primitives that has no translation."""


@dataclass
class _Decomposer:
    """Tries our rules on a call, then PyTorch's. An operator that both fail on stays whole."""

    request: Request
    stock: dict[Any, Callable[..., Any]]
    for_complex: dict[Any, Callable[..., Any] | None]
    assumptions: Assumptions
    failures: Failures = field(default_factory=dict)
    depth: int = 0

    def decompose(self, operator: OpOverload, /, *args: object, **kwargs: object) -> Any:
        self.depth += 1
        is_complex = bool(self.for_complex) and is_complex_call(operator, args, kwargs)
        try:
            for rule in self._rules(operator, is_complex):
                if rule.takes_complex or not has_complex(pytree.tree_leaves((args, kwargs))):
                    result = _apply(rule, operator, args, kwargs)
                    if result is not NotImplemented:
                        return self._checked(result)
            theirs = (is_complex and self.for_complex.get(operator)) or self.stock.get(operator)
            if theirs:
                return self._checked(theirs(*args, **kwargs))
        except _DeadEnd:
            pass  # The public operator makes a better report, and a better fallback node.
        except Exception as error:
            self.failures[operator] = error
        finally:
            self.depth -= 1
        return NotImplemented

    def _checked(self, result: object) -> object:
        """The result waits for each guess about a size that the decomposition made."""
        while self.assumptions.unenforced and result is not NotImplemented:
            question, is_true = self.assumptions.unenforced.pop()
            condition = question if is_true else torch.sym_not(question)
            called = origin.being_traced() or origin.Origin()
            message = f"opferry: {called.source} {USUAL_PATH}"
            wait = functools.partial(markers.checked, condition=condition, message=message)
            result = pytree.tree_map_only(torch.Tensor, wait, result)
        return result

    def dead_end(self, *args: object, **kwargs: object) -> Any:
        if self.depth:
            raise _DeadEnd
        return NotImplemented

    def check_errors(self, *args: object, **kwargs: object) -> None:
        """A graph cannot raise. An operator that would stays whole, so that its fallback does."""
        self.dead_end()

    def _rules(self, operator: OpOverload, is_complex: bool) -> list[Rule]:
        native = self.request.native
        if is_complex and (operator, False) in registry.COMPLEX_RULES:
            return [registry.COMPLEX_RULES[operator, False]]
        if any(rule.native for rule in rules_for(registry.TRANSLATIONS, operator, native)):
            return []
        return rules_for(registry.DECOMPOSITIONS, operator, native)


def _apply(rule: Rule, operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    positional, named = registry.with_defaults(operator, args, kwargs)
    try:
        return rule.function(*positional, **named)
    except (_DeadEnd, Unsupported):
        raise
    except Exception as error:
        raise RuleError(operator, error, origin.being_traced() or origin.Origin()) from error


@functools.cache
def _primitives() -> set[OpOverload]:
    packets = (getattr(torch.ops.prims, name) for name in torch.ops.prims)
    return {o for p in packets if isinstance(p, OpOverloadPacket) for o in registry.overloads(p)}


@decomposing.listing_operators_once()
def decompose(
    captured: torch.export.ExportedProgram, request: Request
) -> tuple[torch.export.ExportedProgram, Failures]:
    translated = {
        *decomposing.translated_by(stock_registry(request.opset)),
        *request.translations,
        *(operator for operator, native in registry.TRANSLATIONS if request.native or not native),
    }
    decomposer = _Decomposer(
        request,
        decomposing.decompositions_down_to(translated),
        complex_values.prepare(captured),
        assumptions_of(captured),
    )
    table: Any = dict.fromkeys(_primitives() - translated, decomposer.dead_end)
    for operator in {
        *decomposer.stock,
        *decomposer.for_complex,
        *(key[0] for key in registry.DECOMPOSITIONS),
    } - request.translations.keys():
        table[operator] = functools.partial(decomposer.decompose, operator)
    table[torch.ops.aten._linalg_check_errors.default] = decomposer.check_errors
    with symbolic_sizes(), retracing(captured):
        program = decomposing.decomposed(captured, table)
        structure(program.graph_module)
    if left := decomposer.assumptions.unenforced:
        raise RuntimeError(
            f"An operator needs to know whether {left[0][0]}, which depends on data."
        )
    return program, decomposer.failures
