"""The precision of Fourier transforms."""

import onnx_ir as ir

from opferry.exporter.passes.retype import retyped, types_of
from opferry.graph.editing import NodePass, replace


class WidenFourierTransforms(NodePass):
    """Run a Fourier transform in float64 unless its size is known to be a power of two.

    For any other size ONNX Runtime multiplies by a chirp, whose angles reach pi times the size. In
    float32 that leaves four digits of a 400-point transform, and two of a 44,100-point one.
    """

    op_types = ("DFT", "STFT")

    def rewrite_node(self, node: ir.Node, model: ir.Model) -> None:
        size = _size(node, model.opset_imports[""])
        is_narrow = types_of(node, model).get("T1", ir.DataType.DOUBLE) != ir.DataType.DOUBLE
        if is_narrow and (size is None or size.bit_count() > 1):
            replace(node, lambda: retyped(node, model, {"T1": ir.DataType.DOUBLE}))


def _size(node: ir.Node, opset: int) -> int | None:
    x, second, third, fourth = (*node.inputs, None, None, None)[:4]
    if node.op_type == "STFT":
        return _length(third, 0) if fourth is None else _number(fourth)
    if second is not None:
        return _number(second)
    if third is not None:
        return _length(x, _number(third))
    return _length(x, node.attributes.get_int("axis", 1) if opset < 20 else -2)


def _number(value: ir.Value) -> int | None:
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy().item()


def _length(value: ir.Value | None, axis: int | None) -> int | None:
    size = None if value is None or value.shape is None or axis is None else value.shape[axis]
    return size if isinstance(size, int) else None
