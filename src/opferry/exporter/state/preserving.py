"""Leave a model as it was: its Python objects, and the data in its tensors."""

import contextlib
import contextvars
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from opferry.compat.shapes import SYMBOLIC
from opferry.compat.tracing import FakeTensor
from opferry.exporter.diagnostics.origin import is_model
from opferry.exporter.state.snapshot import Snapshot

Save = Callable[[Tensor], None]
#: The functions that capture has seen the model call. Their globals are the model's too.
CALLED: contextvars.ContextVar[set[FunctionType]] = contextvars.ContextVar("called")


def contents(model: torch.nn.Module) -> dict[str, Any]:
    """The tensors and numbers of a model, by names such as ``layers.0.cache.keys``."""
    leaves = Snapshot([model]).leaves().items()
    return {name: x for name, x in leaves if isinstance(x, (Tensor, int, float, *SYMBOLIC))}


def is_equal(a: Any, b: Any) -> bool:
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
            if tensor in copies and not is_equal(data, copies[tensor]):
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
    model: torch.nn.Module,
    values: bool = False,
    later: Collection[Tensor] = frozenset(),
    but: Collection[object] = (),
) -> Iterator[Save]:
    """Restore all that the model holds, at any depth, and the globals that its code names.

    Capture runs on stand-ins for buffers and parameters. Anything else needs ``values``, which
    restores the data in those too. The data of a tensor in ``later`` is copied only when it is
    given to the function that this yields. The attributes of those in ``but`` stay as they become.
    """
    snapshot = Snapshot([model])
    forwards = [inspect.unwrap(inspect.getattr_static(x, "forward")) for x in model.modules()]
    for function in (*forwards, *snapshot.seen.values(), *CALLED.get(())):
        if type(function) is FunctionType and is_model(function.__code__.co_filename):
            snapshot.enter(function)
    for each in (part for owner in but for part in (owner, *vars(owner).values())):
        snapshot.holders.pop((id(each), 0), None)
    registered = {*model.parameters(), *model.buffers()}
    tensors = {x for x in snapshot.seen.values() if issubclass(type(x), Tensor)}
    tensors = set(filter(has_values, tensors | registered if values else tensors - registered))
    tensors |= {x.grad for x in tensors if x.is_leaf and has_values(x.grad)}
    try:
        with _tensors_preserved(tensors, later) as save:
            yield save
    finally:
        snapshot.restore()
