"""The names in a file: the reader's for its values and axes, and those of the model's modules."""

import dataclasses
import warnings
from typing import Any

import onnx_ir as ir
import torch
from torch.export import Dim

from opferry.compat.tracing import as_real
from opferry.exporter.diagnostics.origin import OPERATOR_KEY, SOURCE_KEY, origin_of_onnx
from opferry.exporter.passes.scatters import FROM_ZERO
from opferry.exporter.request.declared_sizes import declared_sizes, is_frozen, traced_inputs
from opferry.exporter.request.options import Request
from opferry.exporter.state import stepper
from opferry.exporter.state.memory import Memory
from opferry.exporter.state.stepper import INPUT, OUTPUT
from opferry.graph.editing import give_free_name, subgraphs, values_of

_MODULES = "pkg.torch.onnx.name_scopes"
_PRIVATE = ("pkg.torch.", "pkg.onnxscript.", "namespace", OPERATOR_KEY, SOURCE_KEY, FROM_ZERO)


def give_names(
    program: torch.onnx.ONNXProgram, request: Request, usual: dict[ir.Value, str]
) -> None:
    """The reader's names come before the ``usual`` ones."""
    model, options = program.model, request.options
    graph, stored, weights = model.graph, model.graph.initializers, options["weight_names"]
    wanted = dict(zip(graph.inputs, options["input_names"] or (), strict=False))
    wanted |= {stored[key]: name for key, name in weights.items() if key in stored}
    wanted |= dict(zip(graph.outputs, options["output_names"] or (), strict=False))
    _rename(model, {x: name for x, name in usual.items() if name not in wanted.values()} | wanted)
    if names := _axis_names(program.exported_program, request):
        program.rename_axes(names)
    if not options["dynamo"]:
        _name_output_axes(model.graph, options["dynamic_axes"] or {})
    for domain, version in (options["custom_opsets"] or {}).items():
        if domain and domain in model.opset_imports:
            model.opset_imports[domain] = version


def _rename(model: ir.Model, wanted: dict[ir.Value, str]) -> None:
    """Any other value that has one of the names gives it up."""
    names = set(wanted.values())
    values = [value for graph in model.graphs() for value in values_of(graph)]
    taken = {*names, *(value.name for value in values)}
    for value in values:
        if value.name in names:
            give_free_name(value, taken)
    for value, name in wanted.items():
        value.name = name


def _axis_names(program: Any, request: Request) -> dict[Any, str]:
    if isinstance(request.model, torch.export.ExportedProgram) and request.dynamic_shapes:
        request = dataclasses.replace(request, model=request.model.module())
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


def keep_only_module_names(model: ir.Model) -> None:
    """Take paths, source lines and class names out of the model. A node keeps its modules' names.

    Findings still name the reader's line, which each node holds in memory alone.
    """
    for node in model.graph.all_nodes():
        node.meta[SOURCE_KEY] = origin_of_onnx(node)
        known = node.metadata_props.keys() & {_MODULES, OPERATOR_KEY, SOURCE_KEY}
        for inner in (each for graph in subgraphs(node) for each in graph):
            for key in known:  # For the nodes that a rule or a pass put there.
                inner.metadata_props.setdefault(key, node.metadata_props[key])
    for graph in model.graphs():
        for part in (graph, *graph, *values_of(graph)):
            part.doc_string = None
            for key in part.metadata_props.keys() - {_MODULES}:
                if key.startswith(_PRIVATE):
                    del part.metadata_props[key]


def name_state(model: ir.Model, memory: Memory | None) -> None:
    """The state comes after the model's own inputs and outputs."""
    names = memory.state if memory else []
    inputs, outputs = list(model.graph.inputs), list(model.graph.outputs)
    for place, name in enumerate(names, -len(names)):
        # A result may be the state itself, or an input, and must keep its own name.
        copy = ir.node("Identity", [outputs[place]], name=OUTPUT + name)
        value = copy.outputs[0]
        value.type, value.shape = outputs[place].type, outputs[place].shape
        model.graph.append(copy)
        model.graph.outputs[len(outputs) + place] = value
        inputs[place].name, value.name = INPUT + name, OUTPUT + name


def add_defaults(model: ir.Model, memory: Memory) -> None:
    """An input that is also an initializer need not be fed. No pass may fold it, so it is late."""
    inputs = {value.name: value for value in model.graph.inputs}
    for name, present in zip(memory.state, stepper.first_state(memory), strict=True):
        value = inputs[INPUT + name]
        value.const_value = ir.tensor(as_real(present).detach(), name=value.name)
        model.graph.register_initializer(value)
