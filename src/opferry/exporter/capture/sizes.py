"""Sizes that were declared dynamic, and that tracing froze to a constant."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import torch
from torch.export import Dim
from torch.fx import traceback as fx_traceback

from opferry.compat.operators import pytree
from opferry.compat.tracing import watching_ranges
from opferry.exporter.diagnostics import advice, origin
from opferry.exporter.diagnostics.report import Finding
from opferry.exporter.request.declared_sizes import (
    declared_sizes,
    is_frozen,
    is_hint,
    traced_inputs,
)
from opferry.exporter.request.options import Request


def relaxed(dynamic_shapes: Any) -> Any:
    """Let a size freeze without an error, so that capture goes on. We report it afterwards."""

    def relax(dim: Any) -> Any:
        return Dim.AUTO(dim.min, dim.max) if is_hint(dim, Dim.DYNAMIC) else dim

    return pytree.tree_map(relax, dynamic_shapes)


@contextlib.contextmanager
def watch_freezing() -> Iterator[dict[int, origin.Origin]]:
    """Note where tracing first pins a symbolic size to each number."""
    places: dict[int, origin.Origin] = {}

    def note(allowed: Any) -> None:
        if allowed.lower.is_Integer and allowed.is_singleton() and int(allowed.lower) not in places:
            called = origin.tagged(fx_traceback.get_current_meta())
            here = origin.Origin("", origin.source_of_frame(sys._getframe()))
            places[int(allowed.lower)] = called or here

    with watching_ranges(note):
        yield places


def pin_frozen_sizes(model: ir.Model) -> None:
    """Write a frozen size as a number, so that a runtime refuses any other."""
    for value in model.graph.inputs:
        for axis, size in enumerate(getattr(value.meta["node"].meta["val"], "shape", ())):
            if value.shape is not None and is_frozen(size):
                value.shape[axis] = int(size)


def frozen_sizes(
    program: torch.export.ExportedProgram, request: Request, places: dict[int, origin.Origin]
) -> list[Finding]:
    wanted = [each for each in declared_sizes(request) if not is_hint(each.dim, Dim.AUTO)]
    traced = {id(leaf): value for leaf, value in traced_inputs(program, request)} if wanted else {}
    frozen: dict[int, list[str]] = {}
    for name, tensor, axis, _ in wanted:
        if is_frozen(traced[id(tensor)].shape[axis]):
            frozen.setdefault(tensor.shape[axis], []).append(f"axis {axis} of {name}")
    return [
        Finding(
            "capture",
            *places.get(size, origin.Origin()),
            f"A size declared dynamic is frozen to the constant {size}: {', '.join(axes)}.",
            advice.FROZEN_SIZE,
        )
        for size, axes in frozen.items()
    ]
