"""Save an exported program, with its weights and inputs as the options ask."""

import contextlib
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import torch

from opferry.comparing.report import Caution
from opferry.graph.writing import Destination, write_model


def _weights(program: Any, graph: ir.Graph, options: dict[str, Any]) -> list[ir.Value]:
    signature = program.exported_program.graph_signature
    names = {*signature.parameters, *signature.buffers} - {*signature.non_persistent_buffers}
    names |= {*options["weight_names"].values()}
    weights = (value for name, value in graph.initializers.items() if name in names)
    return [value for value in weights if options["dynamo"] or value.uses()]


@contextlib.contextmanager
def weights_kept_apart(program: torch.onnx.ONNXProgram, options: dict[str, Any]) -> Iterator[None]:
    """No pass may fold a weight into a constant if it is to be an input, or to have a name."""
    graph = program.model.graph
    weights = _weights(program, graph, options)
    if options["export_params"] and not options["keep_initializers_as_inputs"]:
        weights = [value for value in weights if value.name in options["weight_names"]]
    graph.inputs.extend(weights)
    yield
    del graph.inputs[len(graph.inputs) - len(weights) :]


def _as_saved(program: torch.onnx.ONNXProgram, options: dict[str, Any]) -> ir.Model:
    model = program.model.clone()
    graph = model.graph
    # An initializer that is an input already is the first value of some state, and stays.
    stored = [value for value in graph.initializers.values() if not value.is_graph_input()]
    if not options["dynamo"]:
        # Scripts for the old exporter do not feed an input that the model ignores.
        for value in list(graph.inputs):
            if not (value.uses() or value.is_graph_output() or value.is_initializer()):
                graph.inputs.remove(value)
    if not options["export_params"]:
        graph.inputs.extend(w for w in _weights(program, graph, options) if w in stored)
        for value in stored:
            del graph.initializers[value.name or ""]
            tensor, value.const_value = value.const_value, None
            if not value.is_graph_input():
                graph.append(ir.node("Constant", [], {"value": tensor}, outputs=[value]))
        graph.sort()
    elif options["keep_initializers_as_inputs"]:
        graph.inputs.extend(stored)
    return model


def unpassable_types(model: ir.Model) -> list[Caution]:
    """``session.run`` passes only NumPy's own types, and so no bfloat16 and no float of 8 bits."""
    ends = (*model.graph.inputs, *model.graph.outputs)
    types = {value.name: value.dtype.numpy() for value in ends if value.dtype}
    odd = ", ".join(f"{name} ({kind})" for name, kind in types.items() if kind.isbuiltin == 2)
    fix = "Take and return float32 and cast inside forward, or call session.run_with_ort_values."
    return [Caution(f"ONNX Runtime's session.run cannot pass {odd}. {fix}")] if odd else []


def save(program: torch.onnx.ONNXProgram, f: Destination, options: dict[str, Any]) -> None:
    write_model(_as_saved(program, options), f, options["external_data"])
