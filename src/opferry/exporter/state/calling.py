"""Call a model on real tensors."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from opferry.compat import messages
from opferry.compat.operators import pytree
from opferry.exporter.diagnostics import origin
from opferry.exporter.request.options import Inputs
from opferry.exporter.state.preserving import preserved

Outcome = TypeVar("Outcome")


def copied(tree: Any, keep_gradients: bool = False) -> Any:
    def copy(tensor: Tensor) -> Tensor:
        return tensor.detach().clone().requires_grad_(keep_gradients and tensor.requires_grad)

    return pytree.tree_map_only(Tensor, copy, tree)


def call(model: torch.nn.Module, inputs: Inputs) -> Any:
    """Call the model on copies of the inputs."""
    args, kwargs = copied(tuple(inputs), torch.is_grad_enabled())
    return origin.call_model(model, *args, **kwargs)


def with_gradients_if_needed(run: Callable[[Inputs], Outcome], inputs: Inputs) -> Outcome:
    """Run without gradients, which saves memory, unless the outcome's ``error`` asks for them."""

    def lacks_gradients(outcome: Any) -> bool:
        return bool(outcome.error and messages.says(outcome.error, messages.NO_GRADIENT))

    def tracked(x: Tensor) -> Tensor:
        return x.detach().requires_grad_(x.is_floating_point() or x.is_complex())

    with torch.no_grad():
        outcome = run(inputs)
    with torch.enable_grad():
        if lacks_gradients(outcome):
            outcome = run(inputs)
        if lacks_gradients(outcome):  # Inputs that the check has made carry no requires_grad.
            outcome = run(inputs.changed(tracked))
    return outcome


def initialise_lazy_layers(model: torch.nn.Module, inputs: Inputs) -> None:
    """A lazy layer gets its weights in its first call. The file and the model are to share them."""
    lazy = [
        x for x in model.modules() if any(map(is_lazy, (*x.parameters(False), *x.buffers(False))))
    ]
    if lazy:
        with (
            preserved(model, values=True, but=lazy),
            torch.no_grad(),
            contextlib.suppress(Exception),
        ):
            call(model, inputs)
