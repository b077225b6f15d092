"""The sizes that the reader declared dynamic, and what tracing made of them."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import onnx_ir as ir
import torch
from torch.export import Dim
from torch.export.dynamic_shapes import _combine_args, _DimHint, _tree_map_with_path
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

from opferry.exporter import advice, origin
from opferry.exporter.report import Finding
from opferry.exporter.request import Request, flat_inputs


class Declared(NamedTuple):
    name: str
    tensor: torch.Tensor
    axis: int
    dim: Any


def relaxed(dynamic_shapes: Any) -> Any:
    """Let a size freeze without an error, so that capture goes on. We report it afterwards."""

    def relax(dim: Any) -> Any:
        if isinstance(dim, str):
            return Dim.AUTO
        return Dim.AUTO(dim.min, dim.max) if _is_hint(dim, Dim.DYNAMIC) else dim

    return pytree.tree_map(relax, dynamic_shapes)


def _is_hint(dim: Any, hint: _DimHint) -> bool:
    return isinstance(dim, _DimHint) and dim.type == hint.type


def declared_sizes(request: Request) -> list[Declared]:
    found: list[Declared] = []
    shapes = request.dynamic_shapes
    if not isinstance(request.model, torch.nn.Module) or not isinstance(
        shapes, dict | tuple | list
    ):
        return found

    def note(path: Any, tensor: Any, dims: Any) -> None:
        if isinstance(tensor, torch.Tensor) and dims:
            name = path[0].key + pytree.keystr(path[1:])
            for axis, dim in dims.items() if isinstance(dims, dict) else enumerate(dims):
                if isinstance(dim, str | Dim | _DimHint) and not _is_hint(dim, Dim.STATIC):
                    found.append(Declared(name, tensor, axis % tensor.dim(), dim))

    arguments = _combine_args(request.model, *request.inputs)
    by_name = shapes if isinstance(shapes, dict) else dict(zip(arguments, shapes, strict=True))
    _tree_map_with_path(note, arguments, by_name, tree_name="inputs")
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


@contextlib.contextmanager
def watch_freezing() -> Iterator[dict[int, origin.Origin]]:
    """Note where tracing first pins a symbolic size to each number."""
    places: dict[int, origin.Origin] = {}
    narrow = ShapeEnv._update_var_to_range

    def watched(self: ShapeEnv, symbol: Any, *args: Any, **kwargs: Any) -> None:
        narrow(self, symbol, *args, **kwargs)
        value = self.var_to_range[symbol].lower
        if (
            value.is_Integer
            and self.var_to_range[symbol].is_singleton()
            and int(value) not in places
        ):
            lowered = origin.tagged(fx_traceback.get_current_meta())
            places[int(value)] = lowered or origin.Origin(
                "", origin.source_of_frame(sys._getframe())
            )

    with mock.patch.object(ShapeEnv, "_update_var_to_range", watched):
        yield places


def is_frozen(size: int | torch.SymInt) -> bool:
    return isinstance(size, int) or size.node.shape_env.bound_sympy(size.node.expr).is_singleton()


def pin_frozen_sizes(model: ir.Model) -> None:
    """Write a frozen size as a number, so that a runtime refuses any other."""
    for value in model.graph.inputs:
        for axis, size in enumerate(getattr(value.meta["node"].meta["val"], "shape", ())):
            if value.shape is not None and is_frozen(size):
                value.shape[axis] = int(size)


def frozen_sizes(
    program: torch.export.ExportedProgram, request: Request, places: dict[int, origin.Origin]
) -> list[Finding]:
    wanted = [each for each in declared_sizes(request) if not _is_hint(each.dim, Dim.AUTO)]
    traced = {id(leaf): value for leaf, value in traced_inputs(program, request)} if wanted else {}
    frozen: dict[int, list[str]] = {}
    for name, tensor, axis, _ in wanted:
        if is_frozen(traced[id(tensor)].shape[axis]):
            frozen.setdefault(tensor.shape[axis], []).append(f"axis {axis} of {name}")
    return [
        Finding(
            "capture",
            *places.get(size, origin.Origin()),
            f"A size declared dynamic is frozen to the constant {size}: {', '.join(axes)}.",
            advice.FROZEN_SIZE,
        )
        for size, axes in frozen.items()
    ]
