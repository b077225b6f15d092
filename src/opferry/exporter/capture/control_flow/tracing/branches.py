"""Trace both sides of a branch, and merge what they leave."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch

from opferry.comparing.report import one_line
from opferry.compat import shapes
from opferry.compat.gradients import steps_so_far
from opferry.compat.operators import assume
from opferry.exporter.capture.control_flow.plan import Refusal
from opferry.exporter.capture.control_flow.syntax import sources
from opferry.exporter.capture.control_flow.tracing import blocks, derivatives
from opferry.exporter.capture.control_flow.tracing.branch_and_loop_merging import BranchMerger
from opferry.exporter.capture.control_flow.tracing.merging import Conflict
from opferry.exporter.capture.control_flow.tracing.recording import CURRENT, Recording
from opferry.exporter.capture.control_flow.tracing.survey import goes_past
from opferry.exporter.capture.control_flow.values import Condition, negation
from opferry.exporter.diagnostics import advice
from opferry.exporter.diagnostics.origin import TORCH, Site
from opferry.exporter.program import markers
from opferry.exporter.program.assumptions import Kind

Side = Callable[[], Any]
#: While it is a set, a run in PyTorch adds each line that branches, with the side that it took.
TAKEN: contextvars.ContextVar[Any] = contextvars.ContextVar("taken", default=None)


def settled(condition: Condition) -> Condition:
    """A Python bool, unless the graph is to branch on it."""
    if isinstance(condition, bool):
        return condition
    recording = CURRENT.get()
    if (known := recording.known(condition)) is not None:
        return known
    if not recording.is_of_sizes(condition):
        return condition
    declared = recording.assumptions.by_declaration(recording.env, shapes.expression(condition))
    if declared is not None:
        return declared
    return condition if recording.plan.may_branch_at(sources.here()) else bool(condition)


def choose(condition: Condition, then: Side, otherwise: Side, is_written: bool = False) -> Any:
    """``then() if condition else otherwise()``. The report names those written as an ``if``."""
    condition = settled(condition)
    if isinstance(condition, bool):
        if is_written and (taken := TAKEN.get()) is not None:
            taken.add((sources.here(), condition))
        return then() if condition else otherwise()
    return branch(condition, then, otherwise, sources.here(), is_written=is_written)


def demand(condition: Condition, site: Site, informs_tracing: bool = False) -> None:
    """Make the file fail unless the condition holds, since PyTorch raises at the line.

    PyTorch's own tests of values, such as those of ``torch.distributions``, are left out unless the
    model catches their error. They guard an operator's inputs, and rounding could fail them.
    """
    recording = CURRENT.get()
    if recording.known(condition):
        return
    if is_caught := sources.may_be_caught():
        recording.assumptions.cautions.append(
            f"The model may catch the exception of {site} and go on, but the file fails there."
        )
    is_pytorchs = site.path.startswith(TORCH) and not is_caught
    if recording.region is recording.root and recording.is_of_sizes(condition):
        formula = shapes.expression(condition)
        kind: Kind = "need" if is_pytorchs else "check"
        recording.assumptions.assume(recording.env, formula, kind, str(site))
        assume(condition)
        if not recording.known(condition):  # PyTorch keeps no "or" in mind.
            recording.region.learn(formula)
    elif is_pytorchs and not informs_tracing and not recording.is_of_sizes(condition):
        recording.region.learn(shapes.expression(condition))
    else:
        recording.require(condition, f"PyTorch raises an exception at {site}", informs_tracing)


class _Raises(Exception):
    """One side ends in an exception, in PyTorch too."""


def branch(
    condition: torch.SymBool,
    then: Side,
    otherwise: Side,
    site: Site,
    is_split: bool = False,
    is_written: bool = False,
) -> Any:
    """A split traces a statement for each option of a choice, of which it may not take all."""
    recording, frame = CURRENT.get(), blocks.FRAME.get()
    if recording.is_of_sizes(condition) and not is_split:
        recording.plan.size_branches.add(site)
    conditions = condition, negation(condition)
    regions = [recording.new_region(each, site) for each in conditions]
    regions[1].saved = regions[0].saved
    snapshot, variables = blocks.snapshot_of(recording, then, otherwise)
    results, changes, dead = [], [], []
    contents: list[dict[Any, Any]] = []
    bounds = [steps_so_far()]
    for place, (side, region) in enumerate(zip((then, otherwise), regions, strict=True)):
        try:
            with (
                recording.inside(region),
                recording.watching(snapshot),
                _failure_explained(recording, site, is_split),
            ):
                for owner, saved in region.saved.items():
                    blocks.overwrite(recording, owner, recording.tensor_of(saved))
                results.append(side())
                contents.append({each: blocks.content_of(recording, each) for each in region.saved})
        except _Raises as raises:
            regions[0].is_discarded = regions[1].is_discarded = True
            snapshot.restore()
            recording.forget_written(region)
            if recording.plan.has_gradients:
                derivatives.forbid(site, bounds[0], (), snapshot)
            demand(conditions[1 - place], raises.args[0])
            break
        recording.forget_written(region)
        dead.append(frame.variables if frame and frame.flags["returned"] is True else ())
        changes.append(snapshot.restore())
        bounds.append(steps_so_far())
    if regions[0].is_discarded:
        return (otherwise, then)[place]()

    merger = BranchMerger(recording, site, snapshot, regions, changes)
    merger.condition, merger.dead = condition, dead
    try:
        write, result = merger.state(variables), merger.variable(None, *results)
    except Conflict as conflict:
        reason = merger.reason_of(conflict)
        # If only an earlier branch on sizes hides the answer, it is enough to give that one up.
        for earlier in recording.merged_at(condition) & recording.plan.size_branches:
            recording.plan.setbacks[earlier] = reason
            recording.plan.try_with(earlier, "assume")
        try:
            recording.give_up(site, reason, advice.STATE_IN_BRANCH)
        except Refusal as refusal:
            if not goes_past(recording, refusal):
                raise
            return results[0]
    _join(merger, contents)
    if recording.plan.has_gradients:
        derivatives.confine(conditions, bounds, (pair.value for pair in merger.pairs), snapshot)
    if is_written:
        recording.assumptions.branches[site] = None
    write()
    return result()


@contextlib.contextmanager
def _failure_explained(recording: Recording, site: Site, is_split: bool) -> Iterator[None]:
    try:
        yield
    except (Exception, Refusal) as error:
        reads_none = isinstance(error, TypeError | AttributeError) and "NoneType" in str(error)
        if sources.is_deliberate(error) or (is_split and reads_none):
            raise _Raises(sources.raised_at(error)) from error
        if site in recording.plan.size_branches and not shapes.needed_symbols(error):
            reason = f"A side of the branch at {site} cannot be captured: {one_line(error)}"
            recording.give_up(site, reason, advice.NOT_CAPTURED)
        raise


def _join(merger: BranchMerger, contents: list[dict[Any, Any]]) -> None:
    recording, regions, condition = merger.recording, merger.regions, merger.condition
    saved, exits = regions[0].saved, [blocks.Exit(pair) for pair in merger.pairs]
    for side in (1, 0):
        with recording.inside(regions[side]):
            for owner in saved if side == 0 else ():
                if owner not in contents[0]:
                    contents[0][owner] = recording.tensor_of(saved[owner]).clone()
                blocks.overwrite(recording, owner, contents[0][owner])
            for each in exits:
                each.make(side)
    for each in exits:
        each.find_size(recording, regions)
    for side, region in enumerate(regions):
        with recording.inside(region):
            for each in exits:
                each.fill(side)
    block = regions[0].index
    for owner in saved:
        a, b = (content[owner] for content in contents)
        if a.is_complex():
            raise Refusal("A branch writes to a complex tensor in place.", advice.WRITE_IN_BRANCH)
        blocks.overwrite(recording, owner, markers.join(block, condition, a, b, list(a.shape)))
    symbols: dict[Any, Any] = {}  # Sizes that are equal on both sides stay equal.
    for each in exits:
        a, b = each.tensors
        keys = list(zip(*(map(shapes.expression, x.shape) for x in (a, b)), strict=True))
        is_paired = None not in each.pair.makers
        size = [
            symbols.get(key, n) if is_paired and blocks.is_unknown(n) else n
            for key, n in zip(keys, each.size, strict=True)
        ]
        each.give(recording, merger.site, markers.join(block, condition, a, b, size))
        symbols.update(zip(keys if is_paired else (), each.pair.value.shape, strict=False))
