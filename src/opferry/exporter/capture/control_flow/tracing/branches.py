"""Trace both sides of a branch, and merge what they leave."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from opferry.compat import shapes
from opferry.compat.operators import assume
from opferry.exporter.capture.control_flow.syntax import sources
from opferry.exporter.capture.control_flow.tracing import blocks
from opferry.exporter.capture.control_flow.tracing.mergers import BranchMerger
from opferry.exporter.capture.control_flow.tracing.merging import Conflict
from opferry.exporter.capture.control_flow.tracing.plan import (
    Assumption,
    Function,
    Refusal,
    Restart,
    Site,
)
from opferry.exporter.capture.control_flow.tracing.recording import CURRENT, Recording
from opferry.exporter.capture.control_flow.tracing.values import Condition, negation
from opferry.exporter.capture.control_flow.tracing.worlds import World
from opferry.exporter.diagnostics import advice
from opferry.exporter.diagnostics.origin import is_installed
from opferry.exporter.diagnostics.report import one_line
from opferry.exporter.program import markers
from opferry.exporter.program.regions import Region

Side = Callable[[], Any]
#: The rewritten function that is running: its ``flags``, and the keys of its ``variables``.
FRAME: contextvars.ContextVar[Any] = contextvars.ContextVar("frame", default=None)
#: While it is a set, a run in PyTorch adds each line that branches, with the side that it took.
TAKEN: contextvars.ContextVar[Any] = contextvars.ContextVar("taken", default=None)


def world_of(recording: Recording, *roots: Any) -> tuple[World, dict[Any, str]]:
    """The state that the roots can change, and the holders in it that are variables."""
    frame = FRAME.get()
    world = World([*roots, recording.hidden, frame and frame.flags, frame and frame.result])
    result = {(id(frame.result), 0): "the result"} if frame else {}
    return world, world.variables | result


def branches_on_sizes(recording: Recording) -> bool:
    """In an installed package, only once the check has shown that the other side matters."""
    plan, frame = recording.plan, next(sources.model_frames())
    if plan.retreats or plan.has(sources.site_of(frame), "assume"):
        return False
    return (
        not is_installed(frame.f_code.co_filename)
        or recording.region is not recording.root
        or Function.innermost(sources.model_codes()) in plan.branching
    )


def settled(condition: Condition) -> Condition:
    """A Python bool, unless the graph is to branch on it."""
    if isinstance(condition, bool):
        return condition
    recording = CURRENT.get()
    if (known := recording.known(condition)) is not None:
        return known
    if recording.is_of_sizes(condition) and not branches_on_sizes(recording):
        return bool(condition)
    return condition


def choose(condition: Condition, then: Side, otherwise: Side, is_written: bool = False) -> Any:
    """``then() if condition else otherwise()``. The report names those written as an ``if``."""
    condition = settled(condition)
    if isinstance(condition, bool):
        if is_written and (taken := TAKEN.get()) is not None:
            taken.add((sources.here(), condition))
        return then() if condition else otherwise()
    return branch(condition, then, otherwise, sources.here(), is_written=is_written)


def demand(condition: Condition, site: Site, is_kept: bool = False) -> None:
    """PyTorch raises at the line unless the condition holds.

    The file fails there too, except for an installed package's test of values: ORT's rounding
    could fail one such as that of ``torch.distributions``, and ONNX drops ATen's own as well.
    """
    recording = CURRENT.get()
    if sources.may_be_caught():
        is_kept = True
        recording.cautions.append(
            f"The model may catch the exception of {site} and go on, but the file fails there."
        )
    if recording.region is recording.root and recording.is_of_sizes(condition):
        recording.assume(Assumption(shapes.expression(condition), "check", str(site)))
        assume(condition)
    elif is_kept or recording.is_of_sizes(condition) or not is_installed(site.path):
        text = sources.text_of(site)
        recording.require(condition, f"opferry: PyTorch raises an exception at {site} ({text})")
    else:
        recording.region.learn(shapes.expression(condition))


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
    recording, frame = CURRENT.get(), FRAME.get()
    if recording.is_of_sizes(condition) and not is_split:
        recording.plan.size_branches.add(site)
    conditions = condition, negation(condition)
    regions = [recording.new_region(each) for each in conditions]
    regions[1].saved = regions[0].saved
    world, variables = world_of(recording, then, otherwise)
    results, changes, dead = [], [], []
    contents: list[dict[Any, Any]] = []
    for place, (side, region) in enumerate(zip((then, otherwise), regions, strict=True)):
        try:
            with recording.inside(region), _failure_explained(recording, site, is_split):
                for owner, saved in region.saved.items():
                    blocks.overwrite(recording, owner, recording.tensor_of(saved))
                results.append(side())
                contents.append({each: blocks.content_of(recording, each) for each in region.saved})
        except _Raises as raises:
            regions[0].is_discarded = regions[1].is_discarded = True
            world.restore()
            recording.forget_written(region)
            demand(conditions[1 - place], raises.args[0], is_kept=True)
            break
        blocks.refuse_spent(recording, site, world)
        recording.forget_written(region)
        dead.append(frame.variables if frame and frame.flags["returned"] is True else ())
        changes.append(world.restore())
    if regions[0].is_discarded:
        return (otherwise, then)[place]()

    merger = BranchMerger(recording, site, world, regions, changes)
    merger.condition, merger.dead = condition, dead
    try:
        write, result = merger.state(variables), merger.variable(None, *results)
    except Conflict as conflict:
        refusal = blocks.refusal_of(site, conflict, is_loop=False)
        # If only an earlier branch on sizes hides the answer, it is enough to give that one up.
        for earlier in recording.merged_at(condition) & recording.plan.size_branches:
            recording.plan.setbacks[earlier] = str(refusal)
            recording.plan.try_with(earlier, "assume")
        blocks.refuse(recording, refusal)
        return results[0]
    _join(recording, site, condition, regions, contents, [*map(blocks.Exit, merger.pairs)])
    if is_written:
        recording.sites[site] = None
    write()
    return result()


@contextlib.contextmanager
def _failure_explained(recording: Recording, site: Site, is_split: bool) -> Iterator[None]:
    try:
        yield
    except (Exception, Refusal) as error:
        if recording.is_scouting:
            raise Restart from None
        if sources.is_deliberate(error):
            if isinstance(error, TypeError):  # It may only be a size that is not an int here.
                recording.cautions.append(
                    f"On one side of the branch at {site} the model raised {error!r} during "
                    "capture, so the file fails on that side."
                )
            raise _Raises(sources.raised_at(error)) from error
        if is_split and isinstance(error, TypeError | AttributeError) and "NoneType" in str(error):
            raise _Raises(sources.raised_at(error)) from error
        if site in recording.plan.size_branches and not shapes.needed_symbols(error):
            reason = f"A side of the branch at {site} cannot be captured: {one_line(error)}"
            recording.give_up(site, reason, advice.NOT_CAPTURED)
        raise


def _join(
    recording: Recording,
    site: Site,
    condition: torch.SymBool,
    regions: Sequence[Region],
    contents: list[dict[Any, Any]],
    exits: list[blocks.Exit],
) -> None:
    saved = regions[0].saved
    for side in (1, 0):
        with recording.inside(regions[side]):
            for owner in saved if side == 0 else ():
                if owner not in contents[0]:
                    contents[0][owner] = recording.tensor_of(saved[owner]).clone()
                blocks.overwrite(recording, owner, contents[0][owner])
            for each in exits:
                each.make(recording, side, regions[side])
    for each in exits:
        each.find_size(recording, regions)
    for side, region in enumerate(regions):
        with recording.inside(region):
            for each in exits:
                each.fill(side)
    block = regions[0].index
    for owner in saved:
        a, b = (content[owner] for content in contents)
        blocks.overwrite(recording, owner, _joined(block, condition, a, b))
    symbols: dict[Any, Any] = {}  # Sizes that are equal on both sides stay equal.
    for each in exits:
        a, b = each.tensors
        keys = [
            tuple(map(shapes.expression, sizes)) for sizes in zip(a.shape, b.shape, strict=True)
        ]
        is_paired = None not in each.pair.makers
        size = [
            symbols.get(key, n) if is_paired and blocks.is_unknown(n) else n
            for key, n in zip(keys, each.size, strict=True)
        ]
        each.give(recording, site, markers.join(block, condition, a, b, size))
        symbols.update(zip(keys if is_paired else (), each.pair.value.shape, strict=False))


def _joined(block: int, condition: torch.SymBool, a: Any, b: Any) -> Any:
    if a.is_complex():
        raise Refusal("A branch writes to a complex tensor in place.", advice.WRITE_IN_BRANCH)
    return markers.join(block, condition, a, b, list(a.shape))
