"""Translate the nodes that call subgraphs into ``If`` and ``Loop``."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from opferry.exporter.program import markers
from opferry.exporter.program.onnx_program import TOKEN
from opferry.exporter.program.structure import run_branch, run_loop
from opferry.graph import builder
from opferry.graph.builder import Traced


def _call(function: ir.Function, inputs: Sequence[ir.Value]) -> list[Traced]:
    """``torch.onnx`` makes a function of each subgraph, which a pass inlines."""
    dtypes = [value.dtype for value in function.outputs]
    return builder.emit(function.name, inputs, {}, dtypes, function.domain)


def _branch(condition: Any, then: ir.Function, otherwise: ir.Function, operands: Any) -> Any:
    sides = (lambda: _call(then, operands), lambda: _call(otherwise, operands))
    return builder.listed(builder.branch(condition, *sides))


def _loop(start: Any, body: ir.Function, firsts: Any, operands: Any) -> Any:
    def step(*carried: Traced) -> list[Traced]:
        for value, parameter in zip(carried, body.inputs, strict=False):
            value.shape = parameter.shape
        return _call(body, [*carried, *operands])

    return builder.while_loop(start, step, *firsts)


SUBGRAPH_CALLS: dict[Any, Callable[..., Any]] = {run_branch: _branch, run_loop: _loop}


def keep_token(model: ir.Model) -> None:
    """As an output, the token outlasts the optimiser. A late pass takes it away again."""
    kept = (
        n for n in reversed(model.graph) if getattr(n.meta.get("node"), "target", 0) is markers.keep
    )
    if node := next(kept, None):
        node.outputs[0].name = TOKEN
        model.graph.outputs.append(node.outputs[0])
