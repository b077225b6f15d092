"""All that a model holds: name it, replace it, and leave it as it was."""

import collections
import contextlib
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from opferry.compat.tracing import FakeTensor

#: A dict, list, deque or set. That of an object is its ``__dict__``.
Holder = Any
Entries = list[tuple[Any, Any]]
Save = Callable[[Tensor], None]

_CONTAINERS = (dict, list, collections.deque, set)
_PLAIN = frozenset({type(None), bool, int, float, str})
_TABLES = ("_modules", "_buffers", "_parameters")  # A reader's name for an attribute skips these.


def entries(holder: Holder) -> Entries:
    """Read past the methods of a subclass, which may compute or import what they return."""
    if isinstance(holder, dict):
        is_ordered = isinstance(holder, collections.OrderedDict)
        return list((collections.OrderedDict if is_ordered else dict).items(holder))  # type: ignore[arg-type]
    return list(enumerate(holder))


def holds(holder: Holder, saved: Entries) -> bool:
    return len(holder) == len(saved) and all(
        now[1] is then[1] and (now[0] is then[0] or now[0] == then[0])
        for now, then in zip(entries(holder), saved, strict=False)
    )


def refill(holder: Holder, saved: Entries) -> None:
    holder.clear()
    if isinstance(holder, dict):
        for key, value in saved:
            holder[key] = value
    else:
        (holder.update if isinstance(holder, set) else holder.extend)(value for _, value in saved)


def _holder_of(value: Any) -> Holder | None:
    """Objects of the standard library, such as a logger, lead to the whole process."""
    kind = type(value)
    if issubclass(kind, _CONTAINERS):
        return value
    package = str(kind.__module__).partition(".")[0]
    is_closed = package in sys.stdlib_module_names or package == "sympy"
    if issubclass(kind, Tensor | type | types.ModuleType) or not kind.__dictoffset__:
        return None
    return None if is_closed and kind is not types.SimpleNamespace else vars(value)


def _join(prefix: str, key: Any) -> str:
    if isinstance(key, str) and key in _TABLES:
        return prefix
    return f"{prefix}.{key}" if prefix else str(key)


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, tuple):
        for place, item in enumerate(value):
            yield from _leaves(_join(name, place), item)
    else:
        yield name, value


def holders(root: Any) -> list[tuple[str, Holder]]:
    """Every container that can be reached from ``root``, under its shortest name."""
    found, seen = [("", _holder_of(root))], {id(root)}
    for prefix, holder in found:
        for key, value in entries(holder):
            for name, leaf in () if type(value) in _PLAIN else _leaves(_join(prefix, key), value):
                if id(leaf) not in seen and (inner := _holder_of(leaf)) is not None:
                    seen.add(id(leaf))
                    found.append((name, inner))
    return found


def contents(model: torch.nn.Module) -> dict[str, Any]:
    """The tensors and numbers of a model, by names such as ``layers.0.cache.keys``."""
    return {
        name: leaf
        for prefix, holder in holders(model)
        for key, value in entries(holder)
        for name, leaf in _leaves(_join(prefix, key), value)
        if isinstance(leaf, Tensor | int | float | torch.SymInt | torch.SymFloat | torch.SymBool)
    }


def install(model: torch.nn.Module, values: Mapping[str, Any]) -> None:
    """Put ``values`` in the places that ``contents`` names."""

    def replaced(name: str, value: Any) -> Any:
        if not isinstance(value, tuple):
            return values.get(name, value)
        items = [replaced(_join(name, place), item) for place, item in enumerate(value)]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(type(value), "_make", type(value))(items)

    for prefix, holder in holders(model):
        wanted = [(key, replaced(_join(prefix, key), value)) for key, value in entries(holder)]
        if not holds(holder, wanted):
            refill(holder, wanted)


def is_same(a: Any, b: Any) -> bool:
    """Equal, if NaN equals NaN."""
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        return type(a) is type(b) and (a == b or (a != a and b != b))
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def has_values(tensor: Any) -> bool:
    is_dense = isinstance(tensor, Tensor) and tensor.layout == torch.strided
    is_real = is_dense and not (isinstance(tensor, FakeTensor) or tensor.is_meta)
    is_real = is_real and not hasattr(tensor, "__tensor_flatten__")  # Such as torchao's weights.
    return is_real and not (is_lazy(tensor) or tensor.is_nested or tensor.is_quantized)


@contextlib.contextmanager
def _tensors_preserved(tensors: Iterable[Tensor], later: Collection[Tensor]) -> Iterator[Save]:
    saved = {
        x: (x.data, x.requires_grad, x.is_leaf, x.grad if x.is_leaf else None) for x in tensors
    }
    copies = {x: x.detach().clone() for x in saved if x not in later}

    def save(tensor: Tensor) -> None:
        copies[tensor] = saved[tensor][0].clone()

    try:
        yield save
    finally:
        for tensor, (data, required_grad, was_leaf, grad) in saved.items():
            if not tensor.is_set_to(data):
                tensor.data = data
            if tensor in copies and not is_same(data, copies[tensor]):
                data.copy_(copies[tensor])
            if was_leaf and not tensor.is_leaf:
                with contextlib.suppress(RuntimeError):  # A view follows its base.
                    tensor.detach_()
            if was_leaf and tensor.is_leaf and tensor.requires_grad != required_grad:
                tensor.requires_grad_(required_grad)
            if was_leaf and tensor.is_leaf and tensor.grad is not grad:
                tensor.grad = grad


@contextlib.contextmanager
def preserved(
    model: torch.nn.Module, values: bool = False, later: Collection[Tensor] = frozenset()
) -> Iterator[Save]:
    """Restore all that the model holds, at any depth.

    Capture runs on stand-ins for buffers and parameters. Anything else needs ``values``, which
    restores the data in those too. The data of a tensor in ``later`` is copied only when it is
    given to the function that this yields.
    """
    saved = [(holder, entries(holder)) for _, holder in holders(model)]
    held = [leaf for _, items in saved for _, value in items for _, leaf in _leaves("", value)]
    generators = [(each, each.get_state()) for each in held if type(each) is torch.Generator]
    registered = {*model.parameters(), *model.buffers()}
    tensors = set(filter(torch.is_tensor, held))
    tensors = tensors | registered if values else tensors - registered
    tensors |= {x.grad for x in tensors if x.is_leaf and x.grad is not None}
    try:
        with _tensors_preserved(filter(has_values, tensors), later) as save:
            yield save
    finally:
        for holder, items in saved:
            if not holds(holder, items):
                refill(holder, items)
        for generator, state in generators:
            generator.set_state(state)
