"""Gradients through a branch.

The backward pass stands after the branch, and computes again what it needs of both sides. Each of
its steps then yields zeros if its side did not run, whatever it has made of that side's values.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from opferry.compat import gradients, shapes
from opferry.exporter.capture.control_flow.tracing.recording import CURRENT
from opferry.exporter.capture.control_flow.values import Condition
from opferry.exporter.diagnostics import advice
from opferry.exporter.diagnostics.origin import Site
from opferry.exporter.program import markers
from opferry.exporter.state.snapshot import Snapshot

#: In the meta of a node of a backward pass: the call that it differentiates.
DERIVATIVE_OF = "opferry.derivative_of"
#: A backward step of PyTorch's autograd.
Step = Any


def _last_writes(snapshot: Snapshot) -> list[Step]:
    """The latest step of each tensor from before the block."""
    tensors = (x for x in snapshot.seen.values() if issubclass(type(x), Tensor))
    return [gradients.base_of(x).grad_fn for x in tensors]


def confine(
    sides: Sequence[Condition], bounds: Sequence[int], results: Iterable[Tensor], snapshot: Snapshot
) -> None:
    """Let the steps of each side act only if it ran. Their numbers lie between two ``bounds``."""
    writes = _last_writes(snapshot)
    steps = gradients.steps_from([*writes, *(x.grad_fn for x in results)], bounds[0])
    writing = set()
    for step in writes:
        while step in steps and step.next_functions:
            writing.add(step)
            step = step.next_functions[0][0]
    for step, number in steps.items():
        if number < bounds[2]:
            _confine_step(sides[number >= bounds[1]], step, step in writing)


def _confine_step(condition: Any, step: Step, is_writing: bool = False) -> None:
    firsts: list[int] = []

    def masked(made: Sequence[Any], given: Sequence[Any]) -> tuple[Any, ...]:
        # For a second derivative, the step has made steps of its own.
        for each in gradients.steps_from((x.grad_fn for x in made if x is not None), firsts.pop()):
            _confine_step(condition, each)
        ran = torch.scalar_tensor(condition, dtype=torch.bool)
        # A write that did not take place hands the gradient on to what the tensor held before.
        idle = [given[0] if is_writing and not place else 0 for place in range(len(made))]
        return tuple(x if x is None else x.where(ran, y) for x, y in zip(made, idle, strict=True))

    if is_writing or gradients.computes(step):
        step.register_prehook(lambda _: firsts.append(gradients.steps_so_far()))
        step.register_hook(masked)


def forbid(site: Site, first: int, results: Iterable[Tensor], snapshot: Snapshot) -> None:
    """Refuse a gradient that passes through a loop, or through a write before an exception."""
    roots = [*_last_writes(snapshot), *(x.grad_fn for x in results)]
    for step in gradients.steps_from(roots, first):
        step.register_prehook(lambda _: refuse(site, "a loop, or a side that raises an error"))


def refuse(site: Site, what: str) -> NoReturn:
    """A loop over sizes can still be unrolled, and a branch on sizes take the example's side."""
    reason = f"The model takes a gradient through {site}, but a graph has none for {what}."
    if site in CURRENT.get().unrollable:
        CURRENT.get().plan.unrolled[site] = f"The loop at {site} is unrolled. {reason}"
        CURRENT.get().plan.try_with(site, "unroll")
    CURRENT.get().give_up(site, reason, advice.GRADIENT_IN_BLOCK)


def _note_join(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    block, ctx.condition, *sides, _ = inputs
    ctx.site = CURRENT.get().assumptions.regions[block].site
    tensors = (output, *(x for x in sides if x.requires_grad))
    ctx.has_one_size = len({tuple(map(shapes.expression, x.shape)) for x in tensors}) == 1


def _share(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    if not ctx.has_one_size:
        refuse(ctx.site, "a branch whose sides differ in size")
    ran = torch.scalar_tensor(ctx.condition, dtype=torch.bool)
    return None, None, gradient.where(ran, 0), gradient.where(~ran, 0), None


torch.library.register_autograd(markers.join, _share, setup_context=_note_join)
