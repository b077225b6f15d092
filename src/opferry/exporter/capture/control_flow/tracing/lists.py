"""Lists whose length is only known when the model runs, as tensors."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from opferry.compat.operators import assume
from opferry.compat.shapes import expression
from opferry.exporter.capture.control_flow.plan import Refusal
from opferry.exporter.capture.control_flow.syntax import sources
from opferry.exporter.capture.control_flow.tracing.recording import CURRENT, Twin
from opferry.exporter.capture.control_flow.values import (
    DTYPES,
    Number,
    Range,
    Run,
    Steps,
    Value,
    both,
    has_run,
    has_varying_length,
    number_type,
)
from opferry.exporter.diagnostics import advice


class Layout(NamedTuple):
    """What the items of a list have in common."""

    dtype: torch.dtype
    number: type | None
    inner: type | None
    shape: list[Value]
    axis: int | None  # Along which they differ.


def layout_of(items: Sequence[Value], is_fixed: Callable[[Number], bool]) -> Layout | None:
    """``is_fixed`` tells a size that is the same for all items that one of these stands for."""
    kinds: set[Any] = set()
    shapes = []
    for item in items:
        if isinstance(item, Run):
            kinds.add((item.data.dtype, item.number, item.inner))
            shapes.append(item.item_shape())
        elif isinstance(item, Tensor) and not item.is_complex():
            kinds.add((item.dtype, None, None))
            shapes.append(list(item.shape))
        elif number := number_type(item):
            kinds.add((DTYPES[number], number, None))
            shapes.append([])
        elif type(item) in (list, tuple) and (own := layout_of(item, is_fixed)):
            # A tuple of tensors is rather a record, whose users need to know its length.
            if own.axis is not None or (type(item) is tuple and not own.number):
                return None
            kinds.add((own.dtype, own.number, type(item)))
            shapes.append([None, *own.shape])
        else:
            return None
    if len(kinds) != 1 or len(set(map(len, shapes))) != 1:
        return None
    differing = [
        axis
        for axis, sizes in enumerate(zip(*shapes, strict=True))
        if any(size is None or not is_fixed(size) for size in sizes)
        or len(set(map(expression, sizes))) > 1
    ]
    if len(differing) > 1:
        return None
    dtype, number, inner = kinds.pop()
    return Layout(dtype, number, inner, shapes[0], differing[0] if differing else None)


def refuse_use(verb: str) -> NoReturn:
    sources.refuse_line(f"{verb} a list whose length depends on the input", advice.LIST_IN_LOOP)


def _side_by_side(stacked: Tensor, axis: int) -> Tensor:
    return stacked.movedim(0, axis).flatten(axis, axis + 1)


def _copy_of(data: Tensor, items: Sequence[Value]) -> Tensor:
    """Note that the list's items are in the data a second time, where Python has them once."""
    originals = (x.data if isinstance(x, Run) else x for x in items if isinstance(x, Run | Tensor))
    CURRENT.get().note_copy(data, originals, sources.here())
    return data


def _watched(inner: Value) -> Value:
    """Note that a change to this list would not show in the list of lists that has its items."""
    contents = [list(inner)] if type(inner) is list else []
    CURRENT.get().inner_lists.append(Twin(inner, contents, sources.here()))
    return inner


def _refuse_changed_lists() -> None:
    recording = CURRENT.get()
    for inner in recording.inner_lists:
        copies = recording.twins.get(id(inner.value), ())
        if any(each.has_changed() for each in (inner, *copies)):
            reason = (
                f"The model changes a list that is an item of another list, and {inner.site} makes "
                "the length of that one depend on the input."
            )
            raise Refusal(reason, advice.LIST_IN_LOOP, inner.site)


def packed_data(items: Sequence[Value], layout: Layout) -> Tensor:
    axis = layout.axis

    def piece(item: Value) -> Tensor:
        if isinstance(item, Run):
            return item.data if item.axis == axis else _side_by_side(item.data, axis or 0)
        if layout.inner:
            return packed(_watched(item)).data
        if layout.number:
            return torch.scalar_tensor(item, dtype=layout.dtype)[None]
        return item[None] if axis is None else item

    if items:
        data = _concatenated([piece(item) for item in items], axis or 0)
        return data if layout.number else _copy_of(data, items)
    shape = [0 if place == axis else size for place, size in enumerate(layout.shape)]
    return torch.zeros([0, *shape] if axis is None else shape, dtype=layout.dtype)


def packed_lengths(items: Sequence[Value], axis: int) -> Tensor:
    def piece(item: Value) -> Tensor:
        if isinstance(item, Run) and item.lengths is not None:
            return item.lengths
        if type(item) in (list, tuple):
            return torch.full([1], length_of(item), dtype=torch.int64)
        count, shape = (item.count, item.item_shape()) if isinstance(item, Run) else (1, item.shape)
        return torch.full([count], shape[axis], dtype=torch.int64)

    pieces = [piece(item) for item in items]
    return _concatenated(pieces, 0) if pieces else torch.zeros(0, dtype=torch.int64)


def _concatenated(pieces: list[Tensor], axis: int) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)


def packed(items: Sequence[Value]) -> Run:
    if len(items) == 1 and isinstance(items[0], Run):
        return items[0]
    layout = layout_of(items, lambda size: True)
    if layout is None:
        raise TypeError("The items of a list whose length varies must agree in type and shape.")
    lengths = None if layout.axis is None else packed_lengths(items, layout.axis)
    return Run(packed_data(items, layout), layout.number, layout.axis, lengths, layout.inner)


def item_of(run: Run, index: Number) -> Any:
    if run.lengths is None:
        item = run.data.select(0, index)
        return item.item() if run.number else item
    length = run.lengths.select(0, index)
    start, size = (run.lengths.cumsum(0).select(0, index) - length).item(), length.item()
    assume(size >= 0)
    piece = _copy_of(run.data.index_select(run.axis or 0, torch.arange(size) + start), [run])
    if not run.inner:
        return piece
    _refuse_changed_lists()
    return _watched(run.inner([Run(piece, run.number)]))


def length_of(items: Sequence[Value]) -> Any:
    return sum(item.count if isinstance(item, Run) else 1 for item in items)


def steps_of(value: Value) -> Steps | None:
    """The value as a sequence, if its length is only known when the model runs."""
    if isinstance(value, Tensor) and has_varying_length(value):
        value = [Run(value)]
    if has_run(value):
        run = packed(value)
        return Steps(run.count, lambda index: item_of(run, index))
    return value if isinstance(value, Steps) else None


def item_in(items: Value, key: Value) -> Any:
    """An item or a slice of a list that holds a run, or of a range."""
    run = Run(items.tensor(), int) if type(items) is Range else packed(items)
    if not isinstance(key, slice):
        return item_of(run, key.item() if isinstance(key, Tensor) else key)
    return (list if type(items) is Range else type(items))([_sliced(run, key)])


def _sliced(run: Run, key: slice) -> Run:
    def cut(x: Tensor) -> Tensor:
        return x.flip(0) if key == slice(None, None, -1) else x[key]

    if run.lengths is None:
        return Run(_copy_of(cut(run.data), [run]), run.number)
    starts, lengths = cut(run.lengths.cumsum(0) - run.lengths), cut(run.lengths)
    shifts = (starts - lengths.cumsum(0) + lengths).repeat_interleave(lengths)
    places = shifts + torch.arange(shifts.shape[0])
    data = _copy_of(run.data.index_select(run.axis or 0, places), [run])
    return dataclasses.replace(run, data=data, lengths=lengths)


def repeated(item: Tensor, count: Number) -> Run:
    """The items of ``[item] * count``."""
    return Run(_copy_of(item.expand(torch.sym_max(count, 0), *item.shape).clone(), [item]))


def set_item(items: list[Value], index: Number, item: Value) -> None:
    """``items[index] = item``, for a list that holds a run."""
    count = length_of(items)
    is_inside = both(index < count, index >= -count)
    CURRENT.get().require_no_error(is_inside)
    place = index if CURRENT.get().known(index >= 0) else (index + count) % count
    items[:] = *item_in(items, slice(place)), item, *item_in(items, slice(place + 1, None))


def _reverse(items: list[Value]) -> None:
    items[:] = item_in(items, slice(None, None, -1))


def _pop(items: list[Value], index: Number = -1) -> Any:
    if not isinstance(index, int) or index not in (0, -1):
        return NotImplemented
    if type(items[index]) is not Run:
        return items.pop(index)
    popped = item_in(items, index)
    items[:] = item_in(items, slice(-1) if index else slice(1, None))
    return popped


def _insert(items: list[Value], index: Number, item: Value) -> Any:
    return items.insert(0, item) if isinstance(index, int) and not index else NotImplemented


#: The methods of a list that holds a run. Each returns ``NotImplemented`` for a place inside it.
METHODS: dict[str, Callable[..., Any]] = {
    "reverse": _reverse,
    "pop": _pop,
    "insert": _insert,
    **{name: getattr(list, name) for name in ("append", "extend", "copy", "clear")},
}


def stack(tensors: Sequence[Value], dim: int = 0) -> Tensor:
    if (run := packed(tensors)).inner:
        raise TypeError("The items of a list of lists whose length varies can only be read singly.")
    if run.axis is None:
        return run.data.movedim(0, dim)
    shape = list(run.data.shape)
    shape[run.axis : run.axis + 1] = run.count, shape[run.axis] // run.count
    return run.data.reshape(shape).movedim(run.axis, dim)


def cat(tensors: Sequence[Value], dim: int = 0) -> Tensor:
    def piece(item: Value) -> Tensor:
        if not isinstance(item, Run):
            return item
        axis = dim % len(item.item_shape())
        return item.data if item.axis == axis else _side_by_side(stack([item]), axis)

    return torch.cat([piece(item) for item in tensors], dim)


def _stack_along(rows: bool, tensors: Sequence[Value]) -> Tensor:
    """``vstack`` joins rows, and ``hstack`` columns."""
    if (rank := len(packed(tensors).item_shape())) > rows:
        return cat(tensors, int(rank > 1 and not rows))
    return stack(tensors)[:, None] if rows and not rank else stack(tensors)


def _pad_sequence(
    sequences: Sequence[Value], batch_first: bool, padding_value: float, padding_side: str
) -> Tensor:
    run = packed(sequences)
    if run.axis != 0 or run.lengths is None:
        return stack([run], 0 if batch_first else 1)
    lengths, ends = run.lengths[:, None], run.lengths.cumsum(0)[:, None]
    longest = lengths.max().item()
    assume(longest >= 0)
    steps = torch.arange(longest) - (longest - lengths if padding_side == "left" else 0)
    # The padding is one more row after the data.
    padding = run.data.new_full([1, *run.data.shape[1:]], padding_value)
    places = torch.where((steps >= 0) & (steps < lengths), ends - lengths + steps, -1)
    return torch.cat([run.data, padding])[places if batch_first else places.T]


def _is_ragged(items: Sequence[Value]) -> bool:
    """Whether the tensors differ in their length alone, and tracing cannot tell the longest."""
    layout = layout_of(items, lambda size: True)
    is_plain = all(isinstance(x, Tensor) and x.dim() and isinstance(x.shape[0], int) for x in items)
    return layout is not None and layout.axis == 0 and not is_plain


_JOINING: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("cat", "concat", "concatenate"), cat),
    "stack": stack,
    "hstack": functools.partial(_stack_along, False),
    "vstack": functools.partial(_stack_along, True),
    "pad_sequence": _pad_sequence,
}


def call_with_lists(
    function: Callable[..., Any], args: Sequence[Value], kwargs: dict[str, Value]
) -> Any:
    """A PyTorch call that is given such a list, or else ``NotImplemented``."""

    def holds_one(value: Value) -> bool:
        is_index = type(value) is tuple and any(type(x) is Range or has_run(x) for x in value)
        return is_index or has_run(value) or type(value) is Range

    def as_tensors(value: Value) -> Any:
        if type(value) is Range or has_run(value):
            return value.tensor() if type(value) is Range else stack(value)
        return tuple(map(as_tensors, value)) if holds_one(value) else value

    name = getattr(function, "__name__", "")
    is_ragged = name == "pad_sequence" and _is_ragged(args[0])
    if not is_ragged and not any(map(holds_one, (*args, *kwargs.values()))):
        return NotImplemented
    named = {"dim" if key == "axis" else key: value for key, value in kwargs.items()}
    if name in _JOINING:
        return _JOINING[name](*args, **named).clone()  # It may be a view of the list's data.
    if name in ("tensor", "as_tensor"):
        _refuse_changed_lists()
        rows = [dataclasses.replace(packed(args[0]), inner=None)] if has_run(args[0]) else args[0]
        data = as_tensors(rows)
        usual = torch.get_default_dtype() if data.is_floating_point() else data.dtype
        return data.to(kwargs.get("dtype") or usual, copy=True)
    if name in ("__getitem__", "__setitem__"):
        return function(*map(as_tensors, args))
    raise TypeError(f"{name} cannot be exported for a list whose length varies; stack and cat can.")
