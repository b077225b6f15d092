"""Calls of NumPy on the model's tensors, traced as the same calls of PyTorch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from opferry.compat.operators import pytree
from opferry.compat.tracing import FakeTensor, TracedArray, on_tensors
from opferry.exporter.capture.control_flow.syntax.sources import as_model
from opferry.exporter.capture.control_flow.values import Value

_FROM_ARRAYS = (torch.as_tensor, torch.tensor, torch.asarray, float, int, bool, len)


def with_tensors(
    function: Callable[..., Any], args: Sequence[Value], kwargs: Mapping[str, Value]
) -> tuple[Callable[..., Any], Sequence[Value]]:
    """The function and the arguments that do the same with no array of NumPy's."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, FakeTensor) and function.__name__ == "numpy":
        return (lambda **_: TracedArray(owner.detach())), ()
    if type(owner) is TracedArray and function.__name__ in ("item", "tolist") and not args:
        return getattr(owner.tensor, function.__name__), ()
    if args and type(args[0]) is TracedArray:
        if function is torch.from_numpy:
            return (lambda array: array.tensor), args
        if any(function is each for each in _FROM_ARRAYS):
            return function, (args[0].tensor, *args[1:])
    leaves = pytree.tree_leaves((args, kwargs))
    if any(type(leaf) in (TracedArray, FakeTensor) for leaf in leaves):
        if twin := on_tensors(function):
            return (lambda *given, **named: as_model(twin, *given, **named)), args
        if str(getattr(function, "__module__", "")).startswith(("numpy", "scipy")):
            raise TypeError(f"PyTorch has no twin of {function}.")
    return function, args
