"""Where PyTorch starts to differentiate, and how capture gets to see the backward pass."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import _vmap_internals
from torch._C import _functorch
from torch._decomp import decomposition_table
from torch._functorch import eager_transforms
from torch.autograd import forward_ad
from torch.export import _trace

from opferry.compat.operators import pytree
from opferry.compat.patching import patched

_ENGINE = "_engine_run_backward"
_BATCHED = torch._C.DispatchKey.FuncTorchBatched


@contextlib.contextmanager
def instead_of_differentiating(call: Callable[..., Any]) -> Iterator[None]:
    with (
        patched(torch.autograd, _ENGINE, call),
        patched(eager_transforms, "grad_increment_nesting", call),
        patched(eager_transforms, "jvp_increment_nesting", call),
        patched(forward_ad, "enter_dual_level", call),
        patched(_vmap_internals, "_vmap", call),
    ):
        yield


def _vmap(function: Callable[..., Any], *_: Any, **__: Any) -> Callable[..., Any]:
    """Batched gradients use an older ``vmap``, which needs data. It lets ``None`` through."""

    def batched(*args: Any) -> Any:
        results: list[Any] = []

        def tensors(*inputs: Any) -> list[torch.Tensor]:
            results.extend(function(*inputs))
            return [x for x in results if x is not None]

        stacked = iter(torch.vmap(tensors)(*args))
        return tuple(None if x is None else next(stacked) for x in results)

    return batched


def _jvp(func: Any, primals: Any, tangents: Any, argnums: Any, *, has_aux: bool, **_: Any) -> Any:
    """Forward mode freezes dynamic sizes. The backward pass of a backward pass is the same."""
    argnums = (argnums,) if isinstance(argnums, int) else argnums
    result, pull, *aux = eager_transforms._vjp_with_argnums(
        func, *primals, argnums=argnums, has_aux=has_aux
    )
    push = torch.func.vjp(pull, pytree.tree_map(torch.zeros_like, result))[1]
    return result, push(tangents)[0], *aux


def _join_batched(operator: Any, tensors: list[torch.Tensor], dim: int = 0) -> torch.Tensor:
    """``cat`` and ``stack`` under ``vmap``. PyTorch's own rules freeze dynamic sizes."""
    level: Any = _functorch.maybe_current_level()
    pairs = [_functorch._unwrap_batched(x, level) for x in tensors]
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_BATCHED)):
        sizes = [x.shape[axis] for x, axis in pairs if axis is not None]
        if not sizes:
            return operator(tensors, dim)
        moved = [
            x.expand(sizes[0], *x.shape) if axis is None else x.movedim(axis, 0)
            for x, axis in pairs
        ]
        joined = operator(moved, dim + (dim >= 0))
    return _functorch._add_batch_dim(joined, 0, level)


@contextlib.contextmanager
def _joins_batched() -> Iterator[None]:
    operators = torch.ops.aten.cat.default, torch.ops.aten.stack.default
    for operator in operators:
        operator.py_impl(_BATCHED)(functools.partial(_join_batched, operator))
    try:
        yield
    finally:
        for operator in operators:
            del operator.py_kernels[_BATCHED]
            operator._dispatch_cache.clear()


@contextlib.contextmanager
def traced_below_autograd(around_backward: Callable[[Any], Any]) -> Iterator[None]:
    """Record the operators that autograd calls. Each backward pass enters a context of its roots.

    ``torch.export`` records above autograd, where it misses what an operator saves for its
    backward pass.
    """
    make_fx, engine = _trace.make_fx, getattr(torch.autograd, _ENGINE)

    # These have a kernel and a composite form, and the later decomposition would skip them.
    twofold = torch.ops.aten.silu_backward.default, torch.ops.aten.mish_backward.default
    table = {operator: decomposition_table[operator] for operator in twofold}

    def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        with around_backward(roots):
            return engine(roots, *args, **kwargs)

    @functools.wraps(make_fx)
    def make_low_fx(*args: Any, **kwargs: Any) -> Any:
        kwargs.update(pre_dispatch=False, decomposition_table=table)
        return make_fx(*args, **kwargs)

    with (
        patched(_trace, "make_fx", make_low_fx),
        patched(torch.autograd, _ENGINE, run_backward),
        patched(_vmap_internals, "_vmap", _vmap),
        patched(eager_transforms, "_jvp_with_argnums", _jvp),
        _joins_batched(),
    ):
        yield


def forward_of(step: Any) -> tuple[str, str]:
    """The name of the first backward step that led to this one, and the stack that made that."""
    while "parent_" in step.metadata:
        step = step.metadata["parent_"]
    return step.name(), "".join(step.metadata.get("traceback_", ()))


def steps_so_far() -> int:
    """How many backward steps this thread has made."""
    return torch._C._autograd._get_sequence_nr()


def steps_from(roots: Iterable[Any], first: int = 0) -> dict[Any, int]:
    """The backward steps that the roots lead to, each with its number, from ``first`` on."""
    pending, found = list(roots), {}
    while pending:
        if (step := pending.pop()) and step not in found and step._sequence_nr() >= first:
            found[step] = step._sequence_nr()
            pending += (earlier for earlier, _ in step.next_functions)
    return found


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor whose history a write to this one extends."""
    return tensor if tensor._base is None else tensor._base


def computes(step: Any) -> bool:
    """Whether the step uses values of the forward pass. A view's step, or a weight's, does not."""
    return step.name().endswith("CopySlices") or any("_raw_saved_" in name for name in dir(step))


def only_warns(step: Any) -> bool:
    """The operator has no derivative, and PyTorch would go on without its share."""
    return step.name().endswith("WarnNotImplemented")


def is_in_functional_gradient() -> bool:
    """Inside ``torch.func.grad`` or one of its kin."""
    levels = _functorch.get_interpreter_stack() or ()
    return any(level.key().name in ("Grad", "Jvp") for level in levels)
