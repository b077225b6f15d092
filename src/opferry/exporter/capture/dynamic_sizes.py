"""Tell capture what the reader declared about the sizes, and report those that it froze."""

import contextlib
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import sympy
import torch
from torch.export import Dim

from opferry.comparing.report import Finding
from opferry.compat import shapes
from opferry.compat.operators import pytree
from opferry.compat.tracing import watching_ranges
from opferry.exporter.capture.control_flow.plan import Refusal
from opferry.exporter.capture.control_flow.tracing.recording import Recording
from opferry.exporter.diagnostics import advice, origin
from opferry.exporter.program.solving import holds
from opferry.exporter.request.declared_sizes import (
    declared_sizes,
    is_frozen,
    is_hint,
    traced_inputs,
)
from opferry.exporter.request.options import Request


def declare(recording: Recording, request: Request, traced: object) -> None:
    """Note each declared range, and how the axes of one name are related."""
    leaves = zip(*map(pytree.tree_leaves, (tuple(request.inputs), traced)), strict=True)
    stand_ins = {id(leaf): fake for leaf, fake in leaves}
    firsts: dict[str | None, tuple[shapes.Formula, int]] = {}
    for each in sorted(declared_sizes(request), key=lambda each: hasattr(each.dim, "root")):
        size = shapes.expression(stand_ins[id(each.tensor)].shape[each.axis])
        root, from_root = getattr(each.dim, "root", each.dim), getattr(each.dim, "fn", int)
        scale, offset = from_root(1) - from_root(0), from_root(0)
        name = root if isinstance(root, str) else getattr(root, "__name__", None)
        first, unit = firsts.setdefault(name, (size - offset, scale)) if name else (size, 1)
        highest = getattr(each.dim, "max", None)
        facts = [
            sympy.Eq(size * unit, first * scale + offset * unit),
            sympy.Eq(shapes.Mod(size - offset, scale), 0),
            size >= (getattr(each.dim, "min", None) or 0),
            size <= highest if isinstance(highest, int) else sympy.true,
        ]
        if all(holds(fact, shapes.example_sizes(recording.env)) for fact in facts):
            recording.assumptions.declared += [fact for fact in facts if fact.free_symbols]
        elif not isinstance(root, str):
            length = each.tensor.shape[each.axis]
            reason = f"Axis {each.axis} of {each.name} is {length}, which dynamic_shapes rules out."
            raise Refusal(reason, advice.BAD_CALL)


@contextlib.contextmanager
def watch_freezing() -> Iterator[dict[int, origin.Origin]]:
    """Note where tracing first pins a symbolic size to each number."""
    places: dict[int, origin.Origin] = {}

    def note(allowed: Any) -> None:
        if allowed.lower.is_Integer and allowed.is_singleton() and int(allowed.lower) not in places:
            here = origin.Origin("", origin.present_source())
            places[int(allowed.lower)] = origin.being_traced() or here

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
    findings = []
    for size, axes in frozen.items():
        message = f"A size declared dynamic is frozen to the constant {size}: {', '.join(axes)}."
        called = places.get(size, origin.Origin())
        findings.append(Finding("capture", *called, message, advice.FROZEN_SIZE))
    return findings
