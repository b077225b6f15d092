"""Tell capture what the reader declared about the sizes, and report those that it froze."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import onnx_ir as ir
import torch
from torch.export import Dim
from torch.fx import traceback as fx_traceback

from opferry.compat import shapes
from opferry.compat.operators import assume, pytree
from opferry.compat.tracing import watching_ranges
from opferry.exporter.capture.control_flow.plan import Refusal
from opferry.exporter.capture.control_flow.tracing.recording import Recording
from opferry.exporter.diagnostics import advice, origin
from opferry.exporter.diagnostics.report import Finding
from opferry.exporter.request.declared_sizes import (
    Declared,
    declared_sizes,
    is_frozen,
    is_hint,
    traced_inputs,
)
from opferry.exporter.request.options import Request


def declare(recording: Recording, request: Request, traced: object) -> None:
    """Give axes of one name one symbol, and note each declared range."""
    leaves = zip(*map(pytree.tree_leaves, (tuple(request.inputs), traced)), strict=True)
    stand_ins, assumptions = {id(leaf): fake for leaf, fake in leaves}, recording.assumptions
    firsts: dict[str, tuple[torch.SymInt, int]] = {}

    def refuse(each: Declared, how: str) -> NoReturn:
        message = (
            f"Axis {each.axis} of {each.name} has the size {each.tensor.shape[each.axis]}, {how}."
        )
        raise Refusal(message, advice.BAD_CALL)

    for each in sorted(declared_sizes(request), key=lambda each: hasattr(each.dim, "root")):
        size, root = (
            stand_ins[id(each.tensor)].shape[each.axis],
            getattr(each.dim, "root", each.dim),
        )
        from_root = getattr(each.dim, "fn", int)
        scale, scaled = from_root(1) - from_root(0), size - from_root(0)
        lowest, highest = getattr(each.dim, "min", None), getattr(each.dim, "max", None)
        facts = [scaled % scale == 0, size >= (lowest or 0)]
        facts += [size <= highest] if isinstance(highest, int) else []
        if not all(map(recording.holds_for_example, facts)):
            refuse(each, "which its declaration rules out")
        assumptions.declared += [shapes.expression(x) for x in facts if not recording.known(x)]
        name = root if isinstance(root, str) else getattr(root, "__name__", None)
        first, unit = firsts.setdefault(name, (scaled, scale)) if name else (scaled, scale)
        is_related = scaled * unit == first * scale
        if not recording.holds_for_example(is_related):
            if not isinstance(root, str):
                refuse(each, f"which does not fit the other axes that are declared with {name}")
        elif not recording.known(is_related):
            assumptions.assume(
                recording.env, shapes.expression(is_related), "broadcast", "declared"
            )
            assume(is_related)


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
