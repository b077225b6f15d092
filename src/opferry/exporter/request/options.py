"""The arguments of an export, read as ``torch.onnx.export`` reads them."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.onnx import OperatorExportTypes, TrainingMode

from opferry.compat.operators import DropoutLayer, pytree
from opferry.compat.torchscript import held
from opferry.compat.tracing import shapes_beside_arguments
from opferry.compat.translation import DEFAULT_OPSET
from opferry.exporter.registry import overloads
from opferry.exporter.request import old_exporter
from opferry.exporter.request.structures import register_dataclasses, shapes_as_lists

Model = torch.nn.Module | torch.export.ExportedProgram

_OURS = ("fallback", "native", "exact", "stateful")
_STOCK = inspect.signature(torch.onnx.export)
_STOCK_DIAGNOSTICS = ("report", "profile", "verify", "dump_exported_program")


class Inputs(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def ordered_by(self, names: Iterable[str]) -> "Inputs":
        """With these keyword arguments first, in this order."""
        first = {name: self.kwargs[name] for name in names if name in self.kwargs}
        return Inputs(self.args, first | self.kwargs)

    def changed(self, change: Callable[[torch.Tensor], Any]) -> "Inputs":
        """With each tensor replaced."""
        return Inputs(*pytree.tree_map_only(torch.Tensor, change, tuple(self)))

    def sizes(self) -> str:
        tensors = filter(torch.is_tensor, pytree.tree_leaves(tuple(self)))
        return ", ".join([str(list(tensor.shape)) for tensor in tensors][:4])


def as_inputs(args: Any, kwargs: dict[str, Any] | None = None) -> Inputs:
    """A tensor, or a sequence of arguments in which a last dict holds the keyword arguments."""
    register_dataclasses((args, kwargs))
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    if not kwargs and args and isinstance(args[-1], dict):
        return Inputs(args[:-1], dict(args[-1]))
    return Inputs(args, dict(kwargs or {}))


def as_model(model: Any) -> Model:
    model = held(model)
    if not isinstance(model, Model):
        raise TypeError(
            "model must be a torch.nn.Module or a torch.export.ExportedProgram, not "
            f"{type(model).__name__}. Call a function from the forward method of a module."
        )
    return model


@dataclass
class Request:
    model: Model
    inputs: Inputs
    examples: Sequence[Inputs] = ()
    dynamic_shapes: Any = None
    translations: dict[Any, Any] = field(default_factory=dict)
    opset: int = DEFAULT_OPSET
    #: All of ``torch.onnx.export``'s, defaults filled in, and ``weight_names``.
    options: dict[str, Any] = field(default_factory=dict)
    fallback: bool = False
    native: bool = False
    exact: bool = True
    stateful: bool = False

    def translation_of(self, target: Any) -> Any:
        """The reader's own. By name, as a redefined operator is a new object."""
        return next((f for key, f in self.translations.items() if str(key) == str(target)), None)


def read_request(model: Model, args: Any, /, examples: Sequence[Any] = (), **given: Any) -> Request:
    model, ours = as_model(model), {name: given.pop(name) for name in _OURS if name in given}
    given = old_exporter.with_its_defaults(given)
    if isinstance(model, torch.onnx.ExportableModule) and _is_empty(args, given.get("kwargs")):
        args, given["kwargs"] = model.example_arguments()
        for name in ("input_names", "output_names", "dynamic_shapes"):
            given[name] = getattr(model, name)() if given.get(name) is None else given[name]
    options = _stock_options(model, given)

    is_one_argument = isinstance(args, list) and args and not options["dynamo"]
    inputs = as_inputs((args,) if is_one_argument else args, options["kwargs"])
    more = _read_examples(examples, inputs)
    dynamic_shapes = options["dynamic_shapes"]
    if isinstance(model, torch.export.ExportedProgram):
        if _is_empty(*inputs) and model.example_inputs:
            inputs = Inputs(*model.example_inputs)
    else:
        if options["training"] == TrainingMode.PRESERVE and any(map(_trains, model.modules())):
            warnings.warn("The model is in training mode: call model.eval() first.", stacklevel=3)
        by_axes = dynamic_shapes is None and options["dynamic_axes"]
        if by_axes or not options["dynamo"]:
            inputs, *more = (old_exporter.in_signature_order(model, x) for x in (inputs, *more))
        if not options["dynamo"]:
            names = options["input_names"] or ()
            more = [old_exporter.named_numbers_as_inputs(each, names)[0] for each in more]
            inputs, names = old_exporter.named_numbers_as_inputs(inputs, names)
            options["input_names"] = names
            options["weight_names"] = old_exporter.weight_names(model, inputs, names)
        if hasattr(dynamic_shapes, "dynamic_shapes"):  # A ShapesCollection or AdditionalInputs.
            dynamic_shapes = dynamic_shapes.dynamic_shapes(model, *inputs)
        inputs = _all_distinct(inputs, model)
        # Arguments that do not fit the model are for capture to report.
        with contextlib.suppress(TypeError):
            if by_axes:
                dynamic_shapes = old_exporter.shapes_from_axes(model, inputs, options)
            elif dynamic_shapes:
                arguments = shapes_beside_arguments(model, inputs, dynamic_shapes)
                dynamic_shapes = shapes_as_lists(arguments, dynamic_shapes)

    table = (options["custom_translation_table"] or {}).items()
    translations = {each: function for operator, function in table for each in overloads(operator)}
    opset = options["opset_version"] or DEFAULT_OPSET
    return Request(model, inputs, more, dynamic_shapes, translations, opset, options, **ours)


def _is_empty(args: Any, kwargs: Any) -> bool:
    return isinstance(args, tuple | list) and not args and not kwargs


def _stock_options(model: Model, given: dict[str, Any]) -> dict[str, Any]:
    bound = _STOCK.bind(model, **given)
    bound.apply_defaults()
    options = {**bound.arguments, "weight_names": {}}
    if not isinstance(options["training"], TrainingMode):
        raise TypeError(f"training must be a torch.onnx.TrainingMode, not {options['training']!r}.")
    names = [*(options["input_names"] or ()), *(options["output_names"] or ())]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"input_names and output_names hold {twice[0]!r} twice.")
    for name in _STOCK_DIAGNOSTICS:
        if options[name]:
            warnings.warn(f"{name}=True has no effect here: see opferry.diagnose.", stacklevel=4)
    if options["operator_export_type"] not in (None, OperatorExportTypes.ONNX):
        warnings.warn("operator_export_type has no effect here: see fallback=True.", stacklevel=4)
    if options["export_modules_as_functions"]:
        warnings.warn("export_modules_as_functions has no effect here.", stacklevel=4)
    return options


def _read_examples(examples: Sequence[Any], call: Inputs) -> list[Inputs]:
    """An example inherits the keyword arguments of the export that it leaves out."""
    if isinstance(examples, torch.Tensor | dict):
        raise TypeError("examples is a list of argument tuples, such as [(x1,), (x2,)].")
    read = []
    for example in examples or ():
        args, kwargs = as_inputs(example)
        if len(args) < len(call.args) and kwargs and isinstance(call.args[-1], dict):
            args, kwargs = (*args, kwargs), {}
        read.append(Inputs(args, call.kwargs | kwargs if len(args) <= len(call.args) else kwargs))
    return read


def _all_distinct(inputs: Inputs, model: torch.nn.Module) -> Inputs:
    """Capture takes a tensor that is passed twice for one input, and then ignores the other."""
    seen = set(map(id, (*model.parameters(), *model.buffers())))

    def distinct(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in seen:
            return tensor.detach().clone()
        seen.add(id(tensor))
        return tensor

    return inputs.changed(distinct)


def _trains(module: torch.nn.Module) -> bool:
    """Every new module is in training mode. That matters only to one that looks at the flag."""
    own_classes = (x for x in type(module).__mro__ if not x.__module__.startswith("torch."))
    members = (member for owner in (module, *own_classes) for member in vars(owner).values())
    methods = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    codes = (method.__code__ for method in methods if inspect.isfunction(method))
    return module.training and (
        isinstance(module, DropoutLayer | torch.nn.RReLU)
        or bool(getattr(module, "track_running_stats", False))
        or (isinstance(rate := getattr(module, "dropout", 0), int | float) and rate > 0)
        or any("training" in code.co_names for code in codes)
    )


def flat_inputs(inputs: Inputs, program: torch.export.ExportedProgram | None) -> list[Any]:
    """The leaves of a call, with keyword arguments in the order in which they were exported."""
    order = program.call_spec.in_spec.child(1).context if program else ()
    return pytree.tree_leaves((inputs.args, list(inputs.ordered_by(order).kwargs.values())))
