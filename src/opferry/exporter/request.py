"""The arguments of an export, read as ``torch.onnx.export`` reads them."""

import inspect
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from opferry.compat.operators import DropoutLayer, pytree
from opferry.compat.tracing import shapes_from_axes
from opferry.compat.translation import DEFAULT_OPSET
from opferry.exporter.registry import overloads

Model = torch.nn.Module | torch.export.ExportedProgram

_STOCK = inspect.signature(torch.onnx.export)
_STOCK_DIAGNOSTICS = ("report", "profile", "verify", "dump_exported_program")


class Inputs(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def sizes(self) -> str:
        tensors = filter(torch.is_tensor, pytree.tree_leaves(tuple(self)))
        return ", ".join([str(list(tensor.shape)) for tensor in tensors][:4])


def as_inputs(args: Any, kwargs: dict[str, Any] | None = None) -> Inputs:
    """A tensor, or a sequence of arguments in which a last dict holds the keyword arguments."""
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    if not kwargs and args and isinstance(args[-1], dict):
        return Inputs(args[:-1], dict(args[-1]))
    return Inputs(args, dict(kwargs or {}))


def require_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise TypeError(
            "model must be a torch.nn.Module or a torch.export.ExportedProgram, not "
            f"{type(model).__name__}. Call a function from the forward method of a module."
        )


@dataclass
class Request:
    model: Model
    inputs: Inputs
    fallback: bool
    native: bool
    exact: bool
    stateful: bool
    examples: list[Inputs]
    dynamic_shapes: Any
    translations: dict[Any, Any]
    opset: int
    options: dict[str, Any]  # All of torch.onnx.export's, defaults filled in.

    def translation_of(self, target: Any) -> Any:
        """The reader's own. By name, as a redefined operator is a new object."""
        return next((f for key, f in self.translations.items() if str(key) == str(target)), None)


def read_request(
    model: Model,
    args: Any,
    /,
    *,
    fallback: bool = False,
    native: bool = False,
    exact: bool = True,
    stateful: bool = False,
    examples: Sequence[Any] = (),
    **given: Any,
) -> Request:
    require_model(model)
    bound = _STOCK.bind(model, **given)
    bound.apply_defaults()
    options = bound.arguments
    if not options["dynamo"]:
        raise ValueError("opferry builds on torch.export, so dynamo=False is not available.")
    for name in _STOCK_DIAGNOSTICS:
        if options[name]:
            warnings.warn(f"{name}=True has no effect here: see opferry.diagnose.", stacklevel=3)

    inputs = as_inputs(args, options["kwargs"])
    if isinstance(model, torch.export.ExportedProgram):
        if not inputs.args and not inputs.kwargs and model.example_inputs:
            inputs = Inputs(*model.example_inputs)
    else:
        inputs = _all_distinct(inputs, model)
        if model.training and any(map(_differs_in_training, model.modules())):
            warnings.warn("The model is in training mode: call model.eval() first.", stacklevel=3)

    dynamic_shapes = options["dynamic_shapes"]
    if dynamic_shapes is None and options["dynamic_axes"] and isinstance(model, torch.nn.Module):
        dynamic_shapes, new_args, new_kwargs = shapes_from_axes(
            model,
            *inputs,
            dynamic_axes=options["dynamic_axes"],
            input_names=options["input_names"],
            output_names=set(options["output_names"] or ()),
        )
        inputs = Inputs(new_args, new_kwargs or {})

    translations = {
        overload: function
        for operator, function in (options["custom_translation_table"] or {}).items()
        for overload in overloads(operator)
    }
    opset = options["opset_version"] or DEFAULT_OPSET
    return Request(
        model=model,
        inputs=inputs,
        fallback=fallback,
        native=native,
        exact=exact,
        stateful=stateful,
        examples=[as_inputs(example) for example in examples],
        dynamic_shapes=dynamic_shapes,
        translations=translations,
        opset=opset,
        options=options,
    )


def _all_distinct(inputs: Inputs, model: torch.nn.Module) -> Inputs:
    """Capture takes a tensor that is passed twice for one input, and then ignores the other."""
    seen = set(map(id, (*model.parameters(), *model.buffers())))

    def distinct(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in seen:
            return tensor.detach().clone()
        seen.add(id(tensor))
        return tensor

    return Inputs(*pytree.tree_map_only(torch.Tensor, distinct, tuple(inputs)))


def _differs_in_training(module: torch.nn.Module) -> bool:
    """Every new module is in training mode; only dropout and running statistics care."""
    return (
        isinstance(module, DropoutLayer | torch.nn.RReLU)
        or bool(getattr(module, "track_running_stats", False))
        or bool(getattr(module, "dropout", 0))
    )


def flat_inputs(inputs: Inputs, program: torch.export.ExportedProgram | None) -> list[Any]:
    """The leaves of a call, with keyword arguments in the order in which they were exported."""
    order = list(program.call_spec.in_spec.child(1).context if program else ())
    names = sorted(
        inputs.kwargs, key=lambda name: order.index(name) if name in order else len(order)
    )
    return pytree.tree_leaves((inputs.args, [inputs.kwargs[name] for name in names]))
