"""Give a model's state its names among the inputs and outputs, and its first values."""

import onnx_ir as ir
import torch

from opferry.exporter.state import stepper
from opferry.exporter.state.memory import Memory
from opferry.exporter.state.stepper import INPUT, OUTPUT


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
        parts = torch.view_as_real(present.resolve_conj()) if present.is_complex() else present
        value.const_value = ir.tensor(parts.detach(), name=value.name)
        model.graph.register_initializer(value)
