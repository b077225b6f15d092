"""The precision of Fourier transforms."""

import string
from typing import Any

import numpy as np
import onnx_ir as ir

from opferry.exporter.passes.missing_types import retyped, types_of
from opferry.graph.builder import FLOAT, INT64, Traced, constant, emit, op
from opferry.graph.editing import fixed_array, replace, respell, standard_nodes

_LARGEST_MATRIX = 960  # It takes 4 MB once the runtime has built it.


def mend_fourier_transforms(model: ir.Model) -> None:
    """Keep float32's digits in a Fourier transform whose size is not known to be a power of two.

    For such a size ONNX Runtime multiplies by a chirp, whose angles reach pi times the size. In
    float32 that leaves four digits of a 400-point transform, and two of a 44,100-point one. A small
    transform becomes a matrix product, which is also faster. Any other runs in float64.
    """
    for node in standard_nodes(model, "DFT", "STFT"):
        _mend(node, model)


def _mend(node: ir.Node, model: ir.Model) -> None:
    opset = model.opset_imports[""]
    size, axis = _size(node, opset), _axis(node, opset)
    is_narrow = types_of(node, model).get("T1", ir.DataType.DOUBLE) != ir.DataType.DOUBLE
    if size is not None and size.bit_count() <= 1:
        return
    if not is_narrow:
        if node.attributes.get_int("inverse") and not node.attributes.get_int("onesided"):
            respell(node, _as_forward, axis=axis)
        return
    length = size if node.op_type == "STFT" else _length(node.inputs[0], axis)
    if size and size <= _LARGEST_MATRIX and length and axis is not None and _parts(node):
        respell(node, _as_product, size=size, length=length, axis=axis)
    else:
        replace(node, lambda: retyped(node, model, {"T1": ir.DataType.DOUBLE}))


def _parts(node: ir.Node) -> int | None:
    """1 for a real input and 2 for a complex one. The stock STFT leaves that axis out."""
    x = node.inputs[0]
    return 1 if node.op_type == "STFT" and x and x.shape and len(x.shape) == 2 else _length(x, -1)


def _as_product(
    node: ir.Node, x: Traced, *others: Any, size: int, length: int, axis: int
) -> Traced:
    signal, rank = x.to(FLOAT), x.rank
    inverse = node.attributes.get_int("inverse", 0)
    onesided = node.attributes.get_int("onesided", int(node.op_type == "STFT"))
    if node.op_type == "STFT":
        hop = (node.inputs[1] and _number(node.inputs[1])) or op.Reshape(others[0], []).to(INT64)
        signal = signal if rank == 3 else op.Unsqueeze(signal, [2])
        signal, rank = _frames(signal, size, hop, *others[1:]), 4

    angles = np.arange(size) * (2 * np.pi / size) * (1 if inverse else -1)
    cos, sin = np.cos(angles), np.where(2 * np.arange(size) == size, 0, np.sin(angles))
    turns = np.array([[cos, sin], [-sin, cos]])[: _parts(node)] / (size if inverse else 1)
    to_real = inverse and onesided
    rows = min(length, size // 2 + 1 if to_real else size)
    columns = size // 2 + 1 if onesided and not inverse else size
    # The file holds one turn of the circle, and the runtime builds the matrix when it loads.
    steps = op.Mod(op.Unsqueeze(op.Range(0, rows, 1), [1]) * op.Range(0, columns, 1), size)
    matrix = op.Gather(constant(turns[:, : 1 if to_real else 2], FLOAT), steps, axis=2)
    if to_real:  # Each frequency but the lowest and the highest stands for its mirror image too.
        matrix = matrix * (2.0 - (2 * np.arange(rows) % size == 0))[:, None]

    axis %= rank
    before, after = string.ascii_lowercase[:axis], string.ascii_lowercase[axis : rank - 2]
    # An Einsum, since a quantiser would take the matrix of a MatMul for a weight.
    return op.Einsum(
        signal.slice(axis, 0, rows) if rows < length else signal,
        op.Transpose(matrix, perm=[2, 0, 3, 1]),
        equation=f"{before}w{after}x,wxyz->{before}y{after}z",
    ).to(x.dtype)


def _as_forward(node: ir.Node, x: Traced, *others: Any, axis: int | None) -> Traced:
    """An inverse transform by conjugates, since ONNX Runtime holds its ``1 / size`` in float32."""
    attributes = {**node.attributes, "inverse": 0}
    signal = x if _parts(node) == 1 else x * [1, -1]
    (result,) = emit("DFT", [signal, *others], attributes, [x.dtype])
    return result * [1, -1] / result.size(axis if axis is not None else others[1]).to(x.dtype)


def _frames(
    signal: Traced, size: int, hop: int | Traced, window: Traced | None = None, _: object = None
) -> Traced:
    starts = op.Range(0, signal.size(1) - (size - 1), hop)
    frames = op.Gather(signal, op.Unsqueeze(starts, [1]) + op.Range(0, size, 1), axis=1)
    return frames if window is None else frames * op.Unsqueeze(window.to(FLOAT), [1])


def _axis(node: ir.Node, opset: int) -> int | None:
    """For an STFT, that of its frames."""
    if node.op_type == "STFT":
        return 2
    if len(node.inputs) > 2 and node.inputs[2] is not None:
        return _number(node.inputs[2])
    return node.attributes.get_int("axis", 1) if opset < 20 else -2


def _size(node: ir.Node, opset: int) -> int | None:
    x, second, third, fourth = (*node.inputs, None, None, None)[:4]
    if node.op_type == "STFT":
        return _length(third, 0) if fourth is None else _number(fourth)
    if second is not None:
        return _number(second)
    length = _length(x, _axis(node, opset))
    to_real = node.attributes.get_int("inverse") and node.attributes.get_int("onesided")
    return 2 * (length - 1) if length and to_real else length


def _number(value: ir.Value) -> int | None:
    return None if (array := fixed_array(value)) is None else array.item()


def _length(value: ir.Value | None, axis: int | None) -> int | None:
    size = None if value is None or value.shape is None or axis is None else value.shape[axis]
    return size if isinstance(size, int) else None
