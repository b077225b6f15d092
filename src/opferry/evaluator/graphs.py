"""Graphs and function calls, made ready for the evaluator to walk."""

from collections.abc import Mapping

import numpy as np
import onnx

from opferry.evaluator.kernels import Expected, key_of
from opferry.evaluator.reference import ReferenceKernel
from opferry.graph.loading import all_nodes


def opsets_of(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {key_of(entry.domain, "")[0]: entry.version for entry in proto.opset_import}


class Graph:
    """A graph or a function body: its constants, and one step for each node."""

    def __init__(self, proto: onnx.GraphProto | onnx.FunctionProto, opsets: Mapping[str, int]):
        declared = {info.name: Expected.of(info.type) for info in proto.value_info}
        self.constants: dict[str, np.ndarray] = {}
        if isinstance(proto, onnx.FunctionProto):
            self.inputs, self.outputs = list(proto.input), list(proto.output)
        else:
            self.inputs = [info.name for info in proto.input]
            self.outputs = [info.name for info in proto.output]
            declared |= {info.name: Expected.of(info.type) for info in proto.output}
            for tensor in proto.initializer:
                self.constants[tensor.name] = onnx.numpy_helper.to_array(tensor)
        self.output_types = [declared.get(name, Expected()) for name in self.outputs]
        # Models often declare an output of unknown shape as a scalar, and runtimes let them.
        for name, expected in zip(self.outputs, self.output_types, strict=True):
            if expected.shape == ():
                declared[name] = Expected(expected.dtype)
        self.steps = [Step(node, opsets, declared) for node in proto.node]


class Step:
    """One node, with whatever may run it."""

    def __init__(
        self, node: onnx.NodeProto, opsets: Mapping[str, int], declared: Mapping[str, Expected]
    ) -> None:
        self.node, self.opsets = node, opsets
        self.key = key_of(node.domain, node.op_type)
        self.inputs, self.outputs = list(node.input), list(node.output)
        self.declared = [declared.get(name, Expected()) for name in node.output]
        self.subgraphs = {a.name: Graph(a.g, opsets) for a in node.attribute if a.HasField("g")}
        self._reference: ReferenceKernel | None = None
        self._body: Graph | None = None

    def reference(self) -> ReferenceKernel:
        self._reference = self._reference or ReferenceKernel(self.node, self.opsets)
        return self._reference

    def body(self, function: onnx.FunctionProto) -> Graph:
        """The function's body, with this call's attributes in place of the references."""
        if self._body is None:
            body = onnx.FunctionProto()
            body.CopyFrom(function)
            given = {a.name: a for a in (*function.attribute_proto, *self.node.attribute)}
            for node in list(all_nodes(body.node)):
                _resolve(node, given)
            self._body = Graph(body, {**self.opsets, **opsets_of(function)})
        return self._body


def _resolve(node: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]) -> None:
    for index, attribute in reversed(list(enumerate(node.attribute))):
        name, reference = attribute.name, attribute.ref_attr_name
        if reference in given:
            attribute.CopyFrom(given[reference])
            attribute.name = name
        elif reference:
            del node.attribute[index]
