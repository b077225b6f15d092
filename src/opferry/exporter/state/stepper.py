"""A model with state, as a function from inputs and state to results and the next state."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from opferry.compat.modules import share_tensors
from opferry.compat.operators import pytree
from opferry.exporter.request.options import Inputs
from opferry.exporter.state.holders import UNBOUND, read, write
from opferry.exporter.state.memory import Memory, are_close, seeded_call
from opferry.exporter.state.preserving import contents, preserved
from opferry.exporter.state.snapshot import Snapshot

#: The keyword argument that carries the state.
STATE = "opferry_state"
#: What the names of the state start with, among the inputs and the outputs of a file.
INPUT, OUTPUT = "state.", "next_state."
_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


def _as_tensor(value: Any, like: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.scalar_tensor(value, dtype=_NUMBER_TYPES.get(type(like)) or like.dtype)


def _by_name(model: torch.nn.Module, inputs: Inputs, shapes: Any) -> dict[str, Any]:
    """The dynamic shapes of each argument, with ``*args`` and ``**kwargs`` spread out."""
    signature = inspect.signature(model.forward)
    given = signature.bind(*inputs.args, **inputs.kwargs).arguments
    shapes = shapes if isinstance(shapes, dict) else dict(zip(given, shapes or (), strict=False))
    spread: dict[str, Any] = {}
    for name, value in given.items():
        kind, dims = signature.parameters[name].kind, shapes.get(name)
        if kind is inspect.Parameter.VAR_POSITIONAL:
            spread |= {f"{name}_{i}": dims[i] if dims else None for i in range(len(value))}
        elif kind is inspect.Parameter.VAR_KEYWORD:
            spread |= {key: (dims or shapes).get(key) for key in value}
        else:
            spread[name] = dims
    positional = [name for name in spread if name not in inputs.kwargs]
    return {name: spread[name] for name in (*positional, *inputs.kwargs)}


class Stepper(torch.nn.Module):
    """Runs the model as it is once it is under way: its caches filled, and no state left None."""

    def __init__(self, model: torch.nn.Module, inputs: Inputs, memory: Memory) -> None:
        super().__init__()
        share_tensors(model, self)
        self.training, self.names = model.training, memory.state
        names = [*_by_name(model, inputs, None), *([STATE] if self.names else [])]
        kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
        parameters = [
            inspect.Parameter(n, kinds[i >= len(inputs.args)]) for i, n in enumerate(names)
        ]

        # As a closure, so that capture finds no second path to the model and its history.
        def forward(*args: Any, **kwargs: Any) -> Any:
            state = dict(zip(self.names, kwargs.pop(STATE, ()), strict=True))
            with _under_way(model, memory, state):
                result, held = model(*args, **kwargs), contents(model)
                return result, [_as_tensor(held[n], memory.history[-2][n]) for n in self.names]

        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        self.forward = forward  # type: ignore[method-assign]


@contextlib.contextmanager
def _under_way(model: torch.nn.Module, memory: Memory, state: dict[str, Tensor]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(Snapshot([model]).restore)
        for holder, first, changed in memory.changes:
            if isinstance(changed, dict):
                # An entry that did not change may hold capture's stand-in for a weight by now.
                now = read(holder)
                changed = {
                    k: now[k] if first.get(k, UNBOUND) is x else x for k, x in changed.items()
                }
            write(holder, changed)
        values = {}
        for name, later in memory.history[-2].items():
            x = state.get(name, later)
            values[name] = x.clone() if torch.is_tensor(later) else x.item() if name in state else x
        under_way = Snapshot([model])
        stack.callback(under_way.restore)
        under_way.install(values)
        yield


def with_state(inputs: Inputs, state: list[Tensor]) -> Inputs:
    return Inputs(inputs.args, inputs.kwargs | ({STATE: state} if state else {}))


def later_state(memory: Memory) -> list[Tensor]:
    """The state to capture with: it has all its axes, and none that grows is empty."""
    return [_as_tensor(x, x).clone() for x in map(memory.history[-2].get, memory.state)]


def _changing_axes(memory: Memory, name: str) -> set[int]:
    shapes = [getattr(step.get(name), "shape", ()) for step in memory.history]
    alike = [shape for shape in shapes if len(shape) == len(shapes[-1])]
    return {axis for axis, sizes in enumerate(zip(*alike, strict=True)) if len(set(sizes)) > 1}


def first_state(memory: Memory) -> list[Tensor]:
    """The present values. For a ``None``, zeros, and none along an axis that grows."""
    state = []
    for name, later in zip(memory.state, later_state(memory), strict=True):
        present = memory.history[0].get(name)
        present = None if present is None else _as_tensor(present, later)
        if present is None or (not present.numel() and present.dim() != later.dim()):
            grows = _changing_axes(memory, name)
            present = later.new_zeros(
                [n * (axis not in grows) for axis, n in enumerate(later.shape)]
            )
        elif not present.dim():
            present = present.expand(later.shape)
        state.append(present.to(later.dtype).contiguous())
    return state


def reproduces(stepper: Stepper, inputs: Inputs, memory: Memory) -> int:
    """For how many calls in a row the stepper gives the model's results."""
    state = first_state(memory)
    if [x.dim() for x in state] != [x.dim() for x in later_state(memory)]:
        return 0
    for count, expected in enumerate(memory.results):
        try:
            with preserved(stepper, values=True), torch.set_grad_enabled(memory.has_gradients):
                got = seeded_call(stepper, with_state(inputs, state))
        except Exception:
            return count
        if not are_close(got[: len(expected)], expected):
            return count
        state = [x.detach() for x in got[len(expected) :]]
    return len(memory.results)


def shapes_with_state(
    model: torch.nn.Module, inputs: Inputs, shapes: Any, memory: Memory, sizes: set[int]
) -> Any:
    """An axis of the state may be dynamic if it changes, or has one of the dynamic ``sizes``."""
    axes = [
        _changing_axes(memory, name) | {axis for axis, n in enumerate(x.shape) if n in sizes}
        for name, x in zip(memory.state, later_state(memory), strict=True)
    ]
    if not shapes and not any(axes):
        return None
    state = [dict.fromkeys(sorted(each), Dim.AUTO) for each in axes]
    given = dict(
        zip(_by_name(model, inputs, None), (*inputs.args, *inputs.kwargs.values()), strict=True)
    )
    named = {
        name: pytree.tree_map(lambda x: {} if torch.is_tensor(x) else None, given[name])
        if dims is None
        else dims
        for name, dims in _by_name(model, inputs, shapes).items()
    }
    return named | ({STATE: state} if state else {})
