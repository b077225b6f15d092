"""Passes over the whole model: its opset, the optimiser and the native kernels."""

import warnings

import onnx
import onnx_ir as ir

from opferry.compat.optimizer import convert_opset, optimize_soundly
from opferry.graph.builder import OPSET
from opferry.graph.editing import ModelPass, NodePass
from opferry.ort.native.rewrite import rewrite_to_native


class OpsetError(Exception):
    """The model cannot be brought to the opset that was asked for."""

    def __init__(self, opset: int, reason: str) -> None:
        super().__init__(f"The model cannot be converted to opset {opset}, {reason}")

    def settle_for(self, opset: int) -> None:
        warnings.warn(f"{self} It is exported at opset {opset} instead.", stacklevel=2)


def oldest_format(opset: int) -> int:
    """The IR version that a file of this opset needs."""
    return onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])


class ConvertOpset(ModelPass):
    """Bring the model to an opset from 18 on. With ``or_later``, settle for one with its nodes."""

    def __init__(self, opset: int, or_later: bool) -> None:
        self.opset, self.or_later = opset, or_later

    def rewrite(self, model: ir.Model) -> None:
        opset = max(self.opset, OPSET)
        if opset > onnx.defs.onnx_opset_version():
            raise OpsetError(opset, "which this version of onnx does not know.")
        for node in model.graph.all_nodes():
            is_newer = not node.domain and (node.version or 0) > opset
            if is_newer and not onnx.defs.has(node.op_type, opset):
                error = OpsetError(self.opset, f"which has no {node.op_type} operator.")
                if not self.or_later:
                    raise error
                error.settle_for(opset := node.version or opset)
        model.opset_imports.setdefault("", OPSET)
        convert_opset(model, opset)
        model.ir_version = max(model.ir_version, oldest_format(opset))


class Optimize(ModelPass):
    """The stock exporter's optimiser, without the rules that change results."""

    def rewrite(self, model: ir.Model) -> None:
        optimize_soundly(model)


class CountEveryLoop(NodePass):
    """Give a ``Loop`` the largest trip count. ONNX Runtime's quantisation tools need one."""

    op_types = ("Loop",)

    def rewrite_node(self, node: ir.Node, model: ir.Model) -> None:
        if node.inputs[0] is None:
            count = ir.node("Constant", [], {"value": ir.tensor(2**63 - 1, ir.DataType.INT64)})
            count.outputs[0].name = f"{node.outputs[0].name}_trips"
            node.prepend(count)
            node.replace_input_with(0, count.outputs[0])


class UseNative(ModelPass):
    """As :func:`opferry.use_native_kernels`."""

    def rewrite(self, model: ir.Model) -> None:
        rewrite_to_native(model)
