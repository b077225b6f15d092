"""Decompose a captured program, in one pass, into operators that have a translation."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch._export import config as export_config
from torch._library import simple_registry
from torch._ops import OpOverload, OpOverloadPacket
from torch.onnx._internal.exporter import _decomp, _fx_passes
from torch.utils import _pytree as pytree

from opferry.exporter.capture import symbolic_sizes
from opferry.exporter.lowerings._registry import (
    LOWERINGS,
    TRANSLATIONS,
    Rule,
    overloads,
    rules_for,
    with_defaults,
)
from opferry.exporter.request import Request
from opferry.exporter.translate import has_complex, stock_registry

# Why an operator was left whole. Translation reports it, or falls back.
Failures = dict[Any, Exception]


class _DeadEnd(Exception):
    """A decomposition reached one of PyTorch's primitives that has no translation."""


@dataclass
class _Decomposer:
    """Tries our rules on a call, then PyTorch's. An operator that both fail on stays whole."""

    request: Request
    stock: dict[Any, Callable[..., Any]]
    failures: Failures = field(default_factory=dict)
    depth: int = 0

    def decompose(self, operator: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        self.depth += 1
        try:
            for rule in self._rules(operator):
                if rule.takes_complex or not has_complex(pytree.tree_leaves((args, kwargs))):
                    positional, named = with_defaults(operator, args, kwargs)
                    result = rule.function(*positional, **named)
                    if result is not NotImplemented:
                        return result
            if operator in self.stock:
                return self.stock[operator](*args, **kwargs)
        except _DeadEnd:
            pass  # The public operator makes a better report, and a better fallback node.
        except Exception as error:
            self.failures[operator] = error
        finally:
            self.depth -= 1
        return NotImplemented

    def dead_end(self, *args: Any, **kwargs: Any) -> Any:
        if self.depth:
            raise _DeadEnd
        return NotImplemented

    def check_errors(self, *args: Any, **kwargs: Any) -> None:
        """A graph cannot raise. An operator that would stays whole, so that its fallback does."""
        self.dead_end()

    def _rules(self, operator: OpOverload) -> list[Rule]:
        native = self.request.native
        if any(rule.native for rule in rules_for(TRANSLATIONS, operator, native)):
            return []
        return rules_for(LOWERINGS, operator, native)


@functools.cache
def _primitives() -> set[OpOverload]:
    packets = (getattr(torch.ops.prims, name) for name in torch.ops.prims)
    return {o for p in packets if isinstance(p, OpOverloadPacket) for o in overloads(p)}


def lower(
    captured: torch.export.ExportedProgram, request: Request
) -> tuple[torch.export.ExportedProgram, Failures]:
    translated = {
        *_decomp.get_onnx_implemented_overloads(stock_registry(request.opset)),
        *request.translations,
        *(each for each in TRANSLATIONS if rules_for(TRANSLATIONS, each, request.native)),
    }
    decomposer = _Decomposer(request, _decomp.create_onnx_friendly_decomposition_table(translated))
    table: Any = dict.fromkeys(_primitives() - translated, decomposer.dead_end)
    for operator in {*decomposer.stock, *LOWERINGS} - request.translations.keys():
        table[operator] = functools.partial(decomposer.decompose, operator)
    table[torch.ops.aten._linalg_check_errors.default] = decomposer.check_errors
    # As an effect it would bypass the table.
    effect = simple_registry.singleton.find("aten::_linalg_check_errors").effect
    # The first form of auto_functionalized names an operator's arguments as its schema does.
    plain_mutation = export_config.patch(enable_auto_functionalized_v2_for_export=False)
    with (
        symbolic_sizes(request.dynamic_shapes),
        plain_mutation,
        mock.patch.object(effect, "_effect", None),
    ):
        program = captured.run_decompositions(table)
        # The cast that this may put after a result is lost unless the signature follows it.
        with program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook()):
            _fx_passes.insert_type_promotion_nodes(program.graph_module)
        _fx_passes.remove_assertion_nodes(program.graph_module)
    return program, decomposer.failures
