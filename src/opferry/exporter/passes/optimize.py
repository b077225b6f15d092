"""Passes over the whole model: its opset, the optimiser, the native kernels and its names."""

import onnx_ir as ir

from opferry.compat.optimizer import convert_opset, optimize_soundly
from opferry.graph.builder import OPSET
from opferry.graph.editing import ModelPass


class OpsetError(Exception):
    """The model cannot be brought to the opset that was asked for."""


class ConvertOpset(ModelPass):
    """Bring the model to an opset, or say why not."""

    def __init__(self, opset: int) -> None:
        self.opset = opset

    def rewrite(self, model: ir.Model) -> None:
        model.opset_imports.setdefault("", OPSET)
        reason = convert_opset(model, self.opset)
        if model.opset_imports[""] != self.opset:
            message = f"The model cannot be converted to opset {self.opset}. {reason}"
            raise OpsetError(message.strip())


class Optimize(ModelPass):
    """The stock exporter's optimiser, without the rules that change results."""

    def rewrite(self, model: ir.Model) -> None:
        optimize_soundly(model)


class UseNative(ModelPass):
    """As :func:`opferry.use_native_kernels`."""

    def rewrite(self, model: ir.Model) -> None:
        from opferry.ort.native.rewrite import rewrite_to_native

        rewrite_to_native(model)


class NameSubgraphsApart(ModelPass):
    """ONNX lets a subgraph use the name of a later outer value; ORT, which reorders, does not."""

    def rewrite(self, model: ir.Model) -> None:
        taken: set[str | None] = set()
        for graph in model.graphs():
            values = [*graph.inputs, *graph.initializers.values()]
            values += [value for node in graph for value in node.outputs]
            own = {value.name for value in values}
            for value in dict.fromkeys(values):
                if value.name and value.name in taken:
                    name = f"{value.name}_{len(taken)}"
                    while name in taken or name in own:
                        name += "_"
                    value.name = name
                    own.add(name)
            taken |= own
