"""The habits of the TorchScript exporter, which scripts that pass ``dynamo=False`` rely on."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.onnx import TrainingMode

from opferry.compat.operators import pytree
from opferry.compat.tracing import shapes_of_leaves

_POSITIONAL = (
    *("export_params", "verbose", "training", "input_names", "output_names"),
    *("operator_export_type", "opset_version", "do_constant_folding", "dynamic_axes"),
    *("keep_initializers_as_inputs", "custom_opsets", "export_modules_as_functions"),
    "autograd_inlining",
)


def by_name(positional: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
    """The options, with those that follow ``f`` by position. Only the old exporter took such."""
    if len(positional) > len(_POSITIONAL):
        raise TypeError(f"export takes at most {3 + len(_POSITIONAL)} positional arguments.")
    given = dict(zip(_POSITIONAL, positional, strict=False))
    if twice := given.keys() & named.keys():
        raise TypeError(f"{min(twice)} is given twice, by position and by name.")
    return {"dynamo": False, **given, **named} if given else named


def with_its_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """The old exporter wrote one file, of the model in evaluation mode."""
    if given.get("dynamo", True):
        return {"training": TrainingMode.PRESERVE, **given}
    return {"training": TrainingMode.EVAL, "external_data": False, **given}


@contextlib.contextmanager
def in_mode(model: Any, mode: TrainingMode) -> Iterator[None]:
    if mode == TrainingMode.PRESERVE or not isinstance(model, torch.nn.Module):
        yield
        return
    before = {module: module.training for module in model.modules()}
    model.train(mode == TrainingMode.TRAINING)
    try:
        yield
    finally:
        model.train(before[model])
        for module, training in before.items():
            module.training = training


def in_signature_order(model: torch.nn.Module, inputs: Any) -> Any:
    """``input_names`` follows the parameters of ``forward``, however the call orders them."""
    parameters = inspect.signature(model.forward).parameters if inputs.kwargs else ()
    return inputs.ordered_by(parameters)


def named_numbers_as_inputs(inputs: Any, names: Sequence[str]) -> tuple[Any, list[str]]:
    """Make a tensor of each Python number that has a name. A flag stays a constant."""
    leaves, structure = pytree.tree_flatten(inputs)
    if len(names) <= sum(map(torch.is_tensor, leaves)):
        return inputs, list(names)
    places = (i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor | int | float))
    named = dict(zip(places, names, strict=False))
    for place in named:
        if type(leaves[place]) in (int, float):
            dtype = torch.int64 if isinstance(leaves[place], int) else torch.float64
            leaves[place] = torch.tensor(leaves[place], dtype=dtype)
    kept = [name for place, name in named.items() if torch.is_tensor(leaves[place])]
    return pytree.tree_unflatten(leaves, structure), [*kept, *names[len(named) :]]


def weight_names(model: torch.nn.Module, inputs: Any, names: Sequence[str]) -> dict[str, str]:
    """The ``input_names`` that the inputs leave over name the weights, by ``state_dict()``."""
    names = names[sum(map(torch.is_tensor, pytree.tree_leaves(inputs))) :]
    state = model.state_dict(keep_vars=True) if names else {}
    given = dict(zip(dict.fromkeys(map(id, state.values())), names, strict=False))  # Tied: one.
    return {key: given[id(tensor)] for key, tensor in state.items() if id(tensor) in given}


def shapes_from_axes(model: torch.nn.Module, inputs: Any, options: dict[str, Any]) -> Any:
    """``dynamic_axes`` as ``dynamic_shapes``. Its keys are input names, or else parameters."""
    axes = dict(options["dynamic_axes"])
    tensors = map(id, filter(torch.is_tensor, pytree.tree_leaves(inputs)))
    names = dict(zip(tensors, options["input_names"] or (), strict=False))

    def shape_of(parameter: str, leaf: Any) -> Any:
        name = names.get(id(leaf), parameter)
        given = axes.pop(name, None) if torch.is_tensor(leaf) else None
        if not given:
            return None
        if not all(isinstance(axis, int) and -leaf.dim() <= axis < leaf.dim() for axis in given):
            raise ValueError(
                f"dynamic_axes gives {name!r} the axes {list(given)}, but its shape is "
                f"{list(leaf.shape)}."
            )
        if isinstance(given, dict):
            return {axis % leaf.dim(): size for axis, size in given.items()}
        return {axis % leaf.dim(): torch.export.Dim.DYNAMIC for axis in given}

    shapes = shapes_of_leaves(shape_of, model, inputs)
    if unknown := [name for name in axes if name not in (options["output_names"] or ())]:
        message = f"dynamic_axes has keys that name no input or output, and are ignored: {unknown}."
        warnings.warn(message, stacklevel=4)
    return shapes
