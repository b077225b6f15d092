"""Bring a model to the opset that was asked for, if that is 18 or later."""

import warnings

import onnx
import onnx_ir as ir

from opferry.compat.optimizer import convert_version
from opferry.graph.builder import OPSET


class OpsetError(Exception):
    """The model cannot be brought to the opset that was asked for."""

    def __init__(self, opset: int, reason: str) -> None:
        super().__init__(f"The model cannot be converted to opset {opset}, {reason}")

    def settle_for(self, opset: int) -> None:
        warnings.warn(f"{self} It is exported at opset {opset} instead.", stacklevel=2)


def oldest_format(opset: int) -> int:
    """The IR version that a file of this opset needs."""
    return onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])


def convert_opset(model: ir.Model, opset: int, or_later: bool) -> None:
    """Bring the model to an opset from 18 on. With ``or_later``, settle for one with its nodes."""
    version = max(opset, OPSET)
    if version > onnx.defs.onnx_opset_version():
        raise OpsetError(version, "which this version of onnx does not know.")
    for node in model.graph.all_nodes():
        is_newer = not node.domain and (node.version or 0) > version
        if is_newer and not onnx.defs.has(node.op_type, version):
            error = OpsetError(opset, f"which has no {node.op_type} operator.")
            if not or_later:
                raise error
            error.settle_for(version := node.version or version)
    model.opset_imports.setdefault("", OPSET)
    convert_version(model, version)
    model.ir_version = max(model.ir_version, oldest_format(version))
