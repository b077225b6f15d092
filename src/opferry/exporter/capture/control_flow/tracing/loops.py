"""Trace the body of a loop until one pass stands for all of them.

The first pass starts from the state before the loop. Whatever it changes is carried into the next
pass as an unknown, and so on until a pass changes nothing else. Only that pass is kept.
"""

from collections.abc import Callable
from typing import Any

import sympy

from opferry.comparing.report import one_line
from opferry.compat import shapes
from opferry.compat.gradients import steps_so_far
from opferry.exporter.capture.control_flow.plan import Refusal
from opferry.exporter.capture.control_flow.tracing import blocks, branches, derivatives
from opferry.exporter.capture.control_flow.tracing.branch_and_loop_merging import LoopMerger
from opferry.exporter.capture.control_flow.tracing.merging import Conflict
from opferry.exporter.capture.control_flow.tracing.recording import CURRENT, Recording
from opferry.exporter.capture.control_flow.tracing.survey import goes_past
from opferry.exporter.capture.control_flow.values import Condition
from opferry.exporter.diagnostics import advice
from opferry.exporter.diagnostics.origin import Site
from opferry.exporter.program import markers
from opferry.exporter.program.regions import Region

#: Runs the body once, and tells whether to go on.
Pass = Callable[[], Condition]
_MOST_PASSES = 8


def repeat(start: Condition, one_pass: Pass, site: Site, may_unroll: bool, runs: Condition) -> None:
    """``while start: start = one_pass()``. ``runs`` is ``start`` for an empty axis too."""
    recording = CURRENT.get()
    plan = recording.plan
    if may_unroll:
        recording.unrollable.add(site)
    try:
        is_plain = not plan.has(site, "peel") and not plan.has(site, "keep apart")
        if not (is_plain and _loop(recording, runs, one_pass, site, is_peeled=False)):
            if runs is not start:
                recording.require(runs, f"the loop at {site} has to run at least once")
            _peel(recording, start, one_pass, site)
    except (Exception, Refusal) as error:
        # Another capture may avoid a symbol that a branch made.
        needed = shapes.needed_symbols(error) & recording.merged.keys()
        others = {recording.merged[symbol][0] for symbol in needed} - {site}
        if may_unroll and all(plan.has(each, "keep apart") for each in others):
            reason = str(error) if isinstance(error, Refusal) else one_line(error)
            plan.unrolled[site] = f"The loop at {site} is unrolled. {reason}"
            plan.try_with(site, "unroll")
        if not (isinstance(error, Refusal) and goes_past(recording, error)):
            raise


def _peel(recording: Recording, start: Condition, one_pass: Pass, site: Site) -> None:
    """Trace the first pass apart, for a loop whose variables start as ``None``, 0 or unset."""

    def passes() -> None:
        again = one_pass()
        if recording.known(again) is not False:
            _loop(recording, again, one_pass, site, is_peeled=True)

    if recording.known(start):
        return passes()
    formula = shapes.expression(start)
    not_empty = [symbol >= sympy.Integer(1) for symbol in formula.free_symbols]
    is_of_sizes = recording.is_of_sizes(start)
    is_usual = is_of_sizes and shapes.certain_value(recording.env, formula, not_empty)
    if is_usual or recording.plan.has(site, "assume"):
        if is_usual or recording.region is not recording.root:
            recording.require(start, f"the loop at {site} has to run at least once")
        else:
            recording.assumptions.assume(recording.env, formula, "decision", str(site))
        return passes()
    branches.branch(start, passes, lambda: None, site)  # type: ignore[arg-type]


def _loop(
    recording: Recording, start: Condition, one_pass: Pass, site: Site, is_peeled: bool
) -> bool:
    """False if the first pass has to be traced apart."""
    outer, first_step = recording.region, steps_so_far()
    recording.token()
    snapshot, variables = blocks.snapshot_of(recording, one_pass)
    exits: list[blocks.Exit] = []
    written: list[Any] = []
    write: Callable[[], None] = lambda: None  # noqa: E731
    outline = None
    for _ in range(_MOST_PASSES):
        body = recording.new_region(start, site, is_loop=True)
        firsts = [blocks.content_of(recording, owner) for owner in written]
        with recording.inside(body), recording.watching(snapshot):
            held = [markers.carry(first, list(first.shape)) for first in firsts]
            for owner, content in zip(written, held, strict=True):
                blocks.overwrite(recording, owner, content)
            for each in exits:
                each.give(recording, site, markers.carry(each.tensors[0], each.size))
            write()
            again = one_pass()
            left = [blocks.content_of(recording, owner) for owner in written]
        recording.forget_written(body)
        merger = LoopMerger(recording, site, snapshot, (outer, body), ({}, snapshot.restore()))
        merger.is_peeled = is_peeled
        try:
            write = merger.state(variables)
        except Conflict as conflict:
            body.is_discarded = True
            if recording.plan.has_gradients:
                derivatives.forbid(site, first_step, (), snapshot)
            if is_peeled:
                raise Refusal(merger.reason_of(conflict), advice.STATE_IN_BRANCH, site) from None
            return False
        carried, exits = exits, _exits(recording, merger, body)
        sizes = [(e.tensors[1].dtype, list(map(shapes.expression, e.size))) for e in exits]
        if outline == (outline := (merger.outline, sizes, list(body.saved))):
            for owner, content, end in zip(written, held, left, strict=True):
                last = markers.last(body.index, start, again, content, end, list(end.shape))
                blocks.overwrite(recording, owner, last)
            for first, each in zip(carried, exits, strict=True):
                ends = first.pair.value, each.tensors[1]
                each.give(recording, site, markers.last(body.index, start, again, *ends, each.size))
            if recording.plan.has_gradients:
                derivatives.forbid(site, first_step, (x.pair.value for x in exits), snapshot)
            write()
            return True
        body.is_discarded, written = True, list(body.saved)
    reason = f"The loop at {site} changes Python state in a new way on every pass."
    raise Refusal(reason, advice.STATE_IN_BRANCH, site)


def _exits(recording: Recording, merger: LoopMerger, body: Region) -> list[blocks.Exit]:
    exits = [blocks.Exit(pair) for pair in merger.pairs]
    with recording.inside(body):
        for each in exits:
            each.make(1)
    for each in exits:
        each.make(0)
        each.find_size(recording, merger.regions)
        each.fill(0)
    with recording.inside(body):
        for each in exits:
            each.fill(1)
    return exits
