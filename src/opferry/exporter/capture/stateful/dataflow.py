"""Follow, through one real call, which remembered values reach which results."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from opferry.compat.operators import OpOverload, pytree, schema, short_name
from opferry.compat.state import TorchDispatchMode

#: Sources that are no attribute of the model.
INPUT, CHANCE = "<input>", "<chance>"

_OVERWRITE = {"copy_", "fill_", "zero_", "normal_", "uniform_"}


def _memory(tensor: Tensor) -> Any:
    """What a tensor shares with its views."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _cells(mask: Tensor, view: Tensor) -> Tensor:
    """The part of a mask over the bytes of a storage that a view covers."""
    width = view.element_size()
    strides = [stride * width for stride in view.stride()]
    return mask.as_strided((*view.shape, width), (*strides, 1), view.storage_offset() * width)


def _accesses(func: Any, args: Any, kwargs: Any) -> Iterator[tuple[Tensor, bool, bool]]:
    """Each tensor of a call, whether its values are read, and whether they are written."""
    if not isinstance(func, OpOverload):
        yield from ((x, True, False) for x in pytree.tree_leaves(args) if isinstance(x, Tensor))
        return
    name, formals = short_name(func), schema(func).arguments
    given = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
    for formal in formals:
        is_written = bool(formal.alias_info and formal.alias_info.is_write)
        is_pattern = name.endswith("_like") or name.startswith("new_") or name in _OVERWRITE
        is_read = not (formal.is_out or (formal.name == "self" and is_pattern))
        if formal.name.startswith("running_") and given.get("training"):
            is_read, is_written = False, True  # Batch normalisation only keeps a record.
        for leaf in pytree.tree_leaves(given.get(formal.name)):
            if isinstance(leaf, Tensor):
                yield leaf, is_read, is_written


class Dataflow(TorchDispatchMode):
    """Labels each tensor with the sources of its values.

    A remembered tensor is a source only where it is stale: not yet overwritten in this call.
    ``places_vary`` says that another call may address other parts of it than this one does.
    """

    supports_higher_order_operators = True

    def __init__(self, places_vary: bool) -> None:
        super().__init__()
        self.places_vary = places_vary
        self.sources, self.stale = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        #: For each remembered tensor, the bytes that this call writes.
        self.written = WeakIdKeyDictionary()
        #: The sources of values that Python has seen, and may have branched on.
        self.in_python: set[str] = set()

    def label(self, tensor: Tensor, sources: Collection[str]) -> None:
        if sources:
            self.sources[_memory(tensor)] = {*self.sources.get(_memory(tensor), ()), *sources}

    def remember(self, name: str, tensor: Tensor, earlier: "Dataflow | None") -> None:
        """Given the ``earlier`` call, a part that no call writes is constant, such as padding."""
        memory = _memory(tensor)
        mask = earlier.written.get(memory) if earlier else None
        if mask is None or not mask.any():
            mask = torch.ones(memory.nbytes(), dtype=torch.bool)
        self.stale[memory] = {*self.stale.get(memory, ((),))[0], name}, mask.clone()
        self.written[memory] = torch.zeros_like(mask)

    def sources_of(self, tensor: Tensor) -> set[str]:
        memory = _memory(tensor)
        names, mask = self.stale.get(memory, (set(), None))
        is_whole = mask is None or not tensor.numel() or len(mask) != memory.nbytes()
        is_stale = is_whole or _cells(mask, tensor).any()
        return {*self.sources.get(memory, ()), *(names if is_stale else ())}

    def _write(self, tensor: Tensor, is_read: bool) -> None:
        memory = _memory(tensor)
        if memory in self.stale and len(mask := self.stale[memory][1]) == memory.nbytes():
            _cells(self.written[memory], tensor).fill_(True)
            if not is_read and (tensor.nbytes == len(mask) or not self.places_vary):
                _cells(mask, tensor).fill_(False)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "is_view", False):
            return result
        accesses = list(_accesses(func, args, kwargs or {}))
        sources = {name for x, is_read, _ in accesses if is_read for name in self.sources_of(x)}
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            sources.add(CHANCE)
        for tensor, is_read, is_written in accesses:
            if is_written:
                self._write(tensor, is_read)
                self.label(tensor, sources)
        for leaf in pytree.tree_leaves(result):
            if isinstance(leaf, Tensor):
                self.label(leaf, sources)
            elif leaf is not None:
                self.in_python |= sources
                self.places_vary |= bool(sources) and type(leaf) is int
        return result
