"""What branches and loops share: the tensors that leave a region, and their sizes."""

import contextvars
from collections.abc import Sequence
from types import FunctionType
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Node

from opferry.compat import shapes
from opferry.exporter.capture.control_flow.syntax.converting import is_converted
from opferry.exporter.capture.control_flow.tracing.finishing import RESTORING
from opferry.exporter.capture.control_flow.tracing.merging import Pair
from opferry.exporter.capture.control_flow.tracing.recording import Recording
from opferry.exporter.capture.control_flow.values import Number
from opferry.exporter.diagnostics.origin import Site
from opferry.exporter.program import markers
from opferry.exporter.program.regions import Region
from opferry.exporter.state.holders import DefaultType
from opferry.exporter.state.snapshot import Key, Snapshot

#: The converted function that is running: its ``flags``, and the keys of its ``variables``.
FRAME: contextvars.ContextVar[Any] = contextvars.ContextVar("frame", default=None)


def snapshot_of(recording: Recording, *roots: object) -> tuple[Snapshot, dict[Key, str]]:
    """The objects that the roots can change, and the holders among them that are variables."""
    frame = FRAME.get()
    own = (frame.flags, frame.result) if frame else ()
    snapshot = Snapshot([*roots, recording.hidden, DefaultType(), *own])
    for each in list(snapshot.seen.values()):
        if type(each) is FunctionType and is_converted(each.__code__):
            snapshot.enter(each)
    result = {(id(frame.result), 0): "the result"} if frame else {}
    return snapshot, snapshot.variables | result


class Exit:
    """The tensors of one pair, and the size that holds for both."""

    def __init__(self, pair: Pair) -> None:
        self.pair = pair
        self.tensors: list[Any] = [None, None]
        self.originals: list[Tensor] = []
        self.size: list[Any] = []

    def make(self, side: int) -> None:
        """A copy, since a view of a tensor that is written to later would change with it."""
        if maker := self.pair.makers[side]:
            self.originals.append(maker())
            self.tensors[side] = self.originals[-1].clone(memory_format=torch.contiguous_format)

    def find_size(self, recording: Recording, regions: Sequence[Region]) -> None:
        self.size = []
        for sizes in zip(*(x.shape for x in self.tensors if x is not None), strict=True):
            if len(sizes) == 1:  # On the other path, a formula might be negative.
                fits = [size for size in sizes if shapes.expression(size).is_Atom]
            else:
                cases = zip(sizes, sizes[::-1], regions[::-1], strict=True)
                visible = (case for case in cases if recording.is_visible(case[0]))
                fits = [case[0] for case in visible if recording.are_equal(*case)]
            self.size.append(next(filter(recording.is_visible, fits), markers.UNKNOWN))

    def fill(self, side: int) -> None:
        """A path that has no tensor gets one that is never read."""
        if self.tensors[side] is None:
            size = [0 if is_unknown(n) else n for n in self.size]
            self.tensors[side] = torch.zeros(size, dtype=self.tensors[1 - side].dtype)

    def give(self, recording: Recording, site: Site, value: Tensor) -> None:
        self.pair.value = value
        recording.note_copy(value, self.originals, site)
        for axis, size in enumerate(self.size):
            if is_unknown(size):
                may_be_one = any(shapes.expression(x.shape[axis]) == 1 for x in self.tensors)
                recording.merged[shapes.expression(value.shape[axis])] = site, may_be_one


def is_unknown(size: Number) -> bool:
    return isinstance(size, int) and size == markers.UNKNOWN


def content_of(recording: Recording, owner: Node) -> Tensor:
    """A copy of what the memory holds now."""
    return _restoring(recording, recording.tensor_of(owner).clone())


def overwrite(recording: Recording, owner: Node, content: Tensor) -> None:
    _restoring(recording, recording.tensor_of(owner).copy_(content))


def _restoring(recording: Recording, tensor: Tensor) -> Tensor:
    cast(Node, recording.node_of(tensor)).meta[RESTORING] = True
    return tensor
