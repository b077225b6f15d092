"""Give the inputs, the outputs and the dynamic axes the names that the reader chose."""

import warnings
from typing import Any

import onnx_ir as ir
import torch
from torch.export import Dim

from opferry.compat import programs
from opferry.exporter.request.declared_sizes import declared_sizes, is_frozen, traced_inputs
from opferry.exporter.request.options import Request


def give_names(program: torch.onnx.ONNXProgram, request: Request) -> None:
    model, options = program.model, request.options
    programs.rename_inputs(model, options["input_names"] or ())
    programs.rename_outputs(model, options["output_names"] or ())
    if names := _axis_names(program.exported_program, request):
        program.rename_axes(names)
    if not options["dynamo"]:
        _name_output_axes(model.graph, options["dynamic_axes"] or {})
    for domain, version in (options["custom_opsets"] or {}).items():
        if domain and domain in model.opset_imports:
            model.opset_imports[domain] = version


def _axis_names(program: Any, request: Request) -> dict[Any, str]:
    named = [each for each in declared_sizes(request) if isinstance(each.dim, str | Dim)]
    traced = {id(leaf): value for leaf, value in traced_inputs(program, request)} if named else {}
    names: dict[Any, str] = {}
    for _, tensor, axis, dim in named:
        size, name = traced[id(tensor)].shape[axis], getattr(dim, "__name__", dim)
        if not is_frozen(size) and (first := names.setdefault(str(size), name)) != name:
            message = f"The axes {first!r} and {name!r} always have one size, named {first!r}."
            warnings.warn(message, stacklevel=2)
    return names


def _name_output_axes(graph: ir.Graph, axes: dict[str, Any]) -> None:
    """An input's name is left alone: ONNX Runtime takes two axes of one name to be equal."""
    taken = {str(size) for value in graph.inputs for size in value.shape or ()}
    for value in graph.outputs:
        names = axes.get(value.name or "")
        if isinstance(names, dict) and value.shape is not None:
            value.shape = shape = value.shape.copy()
            for axis, name in names.items():
                if name not in taken and axis in range(len(shape)) and shape.is_dynamic(axis):
                    shape[axis] = name
                    taken.add(name)
