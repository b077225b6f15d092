"""Run a model one node at a time, so that each value can be seen and few are held at once."""

from collections.abc import Container, Iterator
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import onnxruntime

from opferry.graph.editing import subgraphs
from opferry.ort.session import InferenceSession

Held = dict[ir.Value, np.ndarray]


def quiet_options() -> onnxruntime.SessionOptions:
    """For a session that logs nothing, and keeps no memory between runs."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.enable_cpu_mem_arena = 4, False
    return options


def _reads(nodes: list[ir.Node]) -> set[ir.Value]:
    """The values of their own graph that the nodes read, in their subgraphs too."""
    inner = (each for node in nodes for graph in subgraphs(node) for each in graph.all_nodes())
    values = (value for node in (*nodes, *inner) for value in node.inputs)
    return {value for value in values if value is not None and value.graph is nodes[0].graph}


def leading_to(last: ir.Node, known: Container[ir.Value]) -> list[ir.Node]:
    """The nodes, in order, that it takes to get from the known values to this node's results."""
    found, waiting = {last}, [last]
    while waiting:
        sources = (value.producer() for value in _reads([waiting.pop()]) if value not in known)
        waiting += (new := {node for node in sources if node is not None} - found)
        found |= new
    return [node for node in last.graph or () if node in found] if len(found) > 1 else [last]


def run_in_steps(model: ir.Model, held: Held, joined: Container[ir.Node]) -> Iterator[ir.Value]:
    """Yield each value once it is in ``held``, where the caller may replace it.

    ``held`` starts with the inputs. A node in ``joined`` runs with each node that reads it.
    """
    results = {n: [v for v in n.outputs if v.name] for n in model.graph if n not in joined}
    known = {value for values in results.values() for value in values}
    pieces = [leading_to(node, known) for node in results]
    last_reader = {value: piece for piece in pieces for value in _reads(piece)}
    for piece, outputs in zip(pieces, results.values(), strict=True):
        held.update(zip(outputs, _run(model, piece, outputs, held), strict=True))
        yield from (value for value in outputs if isinstance(held[value], np.ndarray))
        for value in [value for value in held if last_reader.get(value, piece) is piece]:
            del held[value]


def _run(model: ir.Model, nodes: list[ir.Node], outputs: list[ir.Value], held: Held) -> list:
    inputs = [value for value in _reads(nodes) if value in held]
    weights = [value for value in _reads(nodes) if value.is_initializer() and value not in held]
    graph = ir.GraphView(inputs, outputs, nodes=nodes, initializers=weights, name="piece").clone()
    graph.opset_imports.update(model.opset_imports)
    for value, array in zip(graph.inputs, map(held.get, inputs), strict=True):
        if isinstance(array, np.ndarray):  # A sequence keeps the type that the model gives it.
            value.type = ir.TensorType(ir.DataType.from_numpy(array.dtype))
            value.shape, value.const_value = ir.Shape(array.shape), None
    version, functions = max(model.ir_version, 4), list(model.functions.values())
    piece = SimpleNamespace(model=ir.Model(graph, ir_version=version, functions=functions))
    feeds = {value.name or "": held[value] for value in inputs}
    return InferenceSession(piece, quiet_options()).run(None, feeds)
