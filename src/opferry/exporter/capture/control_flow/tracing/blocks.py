"""What branches and loops share: the tensors that leave a region, and their sizes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opferry.compat import proxies, shapes
from opferry.exporter.capture.control_flow.syntax import sources
from opferry.exporter.capture.control_flow.tracing.finishing import RESTORING
from opferry.exporter.capture.control_flow.tracing.merging import Conflict, Pair
from opferry.exporter.capture.control_flow.tracing.plan import Refusal, Site
from opferry.exporter.capture.control_flow.tracing.recording import Recording
from opferry.exporter.capture.control_flow.tracing.survey import goes_past
from opferry.exporter.capture.control_flow.tracing.worlds import World
from opferry.exporter.capture.control_flow.tracing.writes import owner_of
from opferry.exporter.diagnostics import advice
from opferry.exporter.program import markers
from opferry.exporter.program.regions import Region


class Exit:
    """The tensors of one pair, and the size that holds for both."""

    def __init__(self, pair: Pair) -> None:
        self.pair = pair
        self.tensors: list[Any] = [None, None]
        self.shared: list[Node] = []  # Memory from before the block that one of them is.
        self.size: list[Any] = []

    def make(self, recording: Recording, side: int, block: Region | None) -> None:
        """A copy, since a view of a tensor that is written to later would change with it."""
        if maker := self.pair.makers[side]:
            tensor = maker()
            node = proxies.node_of(recording.tracer, tensor)
            if node and not recording.region_of[owner_of(node)].is_within(block):
                self.shared.append(owner_of(node))
            self.tensors[side] = tensor.clone(memory_format=torch.contiguous_format)

    def find_size(self, recording: Recording, regions: Sequence[Region]) -> None:
        given = [
            (x, region) for x, region in zip(self.tensors, regions, strict=True) if x is not None
        ]
        self.size = []
        for sizes in zip(*(x.shape for x, _ in given), strict=True):
            if len(given) == 1:  # On the other path, a formula might be negative.
                fits = [size for size in sizes if shapes.expression(size).is_Atom]
            else:
                fits = [
                    size
                    for size, other, (_, region) in zip(
                        sizes, sizes[::-1], given[::-1], strict=True
                    )
                    if recording.is_visible(size) and recording.known(size == other, region)
                ]
            self.size.append(next(filter(recording.is_visible, fits), markers.UNKNOWN))

    def fill(self, side: int) -> None:
        """A path that has no tensor gets one that is never read."""
        if self.tensors[side] is None:
            size = [0 if is_unknown(n) else n for n in self.size]
            self.tensors[side] = torch.zeros(size, dtype=self.tensors[1 - side].dtype)

    def give(self, recording: Recording, site: Site, value: Tensor) -> None:
        self.pair.value = value
        node = proxies.node_of(recording.tracer, value)
        assert node is not None
        recording.aliases += [(node, source, site) for source in self.shared]
        for axis, size in enumerate(self.size):
            if is_unknown(size):
                may_be_one = any(shapes.expression(x.shape[axis]) == 1 for x in self.tensors)
                recording.merged[shapes.expression(value.shape[axis])] = site, may_be_one


def is_unknown(size: Any) -> bool:
    return isinstance(size, int) and size == markers.UNKNOWN


def content_of(recording: Recording, owner: Node) -> Tensor:
    """A copy of what the memory holds now."""
    return _restoring(recording, recording.tensor_of(owner).clone())


def overwrite(recording: Recording, owner: Node, content: Tensor) -> None:
    _restoring(recording, recording.tensor_of(owner).copy_(content))


def _restoring(recording: Recording, tensor: Tensor) -> Tensor:
    node = proxies.node_of(recording.tracer, tensor)
    assert node is not None
    node.meta[RESTORING] = True
    return tensor


def refusal_of(site: Site, conflict: Conflict, is_loop: bool) -> Refusal:
    one, other, *name = conflict.args
    subject = f"`{name[-1]}`" if name else "Its result"
    if name and (change := sources.line_that_names(name[-1].rpartition(".")[2], site)):
        subject += f" ({change})"
    if is_loop:
        reason = f"The loop at {site} changes Python state that a graph cannot carry. "
        reason += f"{subject} is {one} before it, and {other} after a pass."
    else:
        reason = f"The branch at {site} changes Python state that a graph cannot carry. "
        reason += f"{subject} is {one} after one side, and {other} after the other."
    return Refusal(reason, advice.STATE_IN_BRANCH, site)


def refuse(recording: Recording, refusal: Refusal) -> None:
    """It returns in a survey alone."""
    assert refusal.site is not None
    try:
        recording.give_up(refusal.site, str(refusal), refusal.advice)
    except Refusal as error:
        if not goes_past(recording, error):
            raise


def refuse_spent(recording: Recording, site: Site, world: World) -> None:
    if (spent := world.spent()) is not None:
        reason = (
            f"The branch or loop at {site} changes Python state that a graph cannot carry: "
            f"an object of type {type(spent).__name__}."
        )
        refuse(recording, Refusal(reason, advice.STATE_IN_BRANCH, site))
