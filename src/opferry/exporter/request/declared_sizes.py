"""The sizes that the reader declared dynamic, and the symbols that stand for them."""

from typing import Any, NamedTuple

import torch
from torch.export import Dim

from opferry.compat.tracing import DimHint, shapes_of_leaves
from opferry.exporter.request.options import Request, flat_inputs


class Declared(NamedTuple):
    name: str
    tensor: torch.Tensor
    axis: int
    dim: Any


def is_hint(dim: Any, hint: Any) -> bool:
    return isinstance(dim, DimHint) and dim.type == hint.type


def declared_sizes(request: Request) -> list[Declared]:
    found: list[Declared] = []
    shapes = request.dynamic_shapes

    def note(name: str, tensor: Any, dims: Any) -> None:
        if isinstance(tensor, torch.Tensor) and dims:
            for axis, dim in dims.items() if isinstance(dims, dict) else enumerate(dims):
                if isinstance(dim, str | Dim | DimHint) and not is_hint(dim, Dim.STATIC):
                    found.append(Declared(name, tensor, axis % tensor.dim(), dim))

    if isinstance(request.model, torch.nn.Module) and isinstance(shapes, dict | tuple | list):
        shapes_of_leaves(note, request.model, request.inputs, shapes)
    return found


def traced_inputs(program: torch.export.ExportedProgram, request: Request) -> list[tuple[Any, Any]]:
    """Each leaf of the example inputs, with the symbolic value that stands for it."""
    placeholders = program.graph.find_nodes(op="placeholder")
    specs = program.graph_signature.input_specs
    traced = [
        node.meta.get("val")
        for node, spec in zip(placeholders, specs, strict=True)
        if spec.kind.name == "USER_INPUT"
    ]
    return list(zip(flat_inputs(request.inputs, program), traced, strict=True))


def is_frozen(size: int | torch.SymInt) -> bool:
    return isinstance(size, int) or size.node.shape_env.bound_sympy(size.node.expr).is_singleton()
