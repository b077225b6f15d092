"""Read a model in any of the forms that the public API accepts."""

import os
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

__all__ = ["ModelLike", "is_program", "load_model", "read_model"]

#: A path, bytes, a ``ModelProto`` or a ``torch.onnx.ONNXProgram``.
ModelLike = Any


def is_program(model: ModelLike) -> bool:
    """Recognise a ``torch.onnx.ONNXProgram`` without importing torch."""
    return isinstance(getattr(model, "model", None), ir.Model)


def load_model(model: ModelLike) -> onnx.ModelProto:
    """Return the model as a new ``ModelProto`` that holds its weights, external ones too."""
    if is_program(model):
        proto = ir.to_proto(model.model)
        folder = _folder_of(model.model)
    elif isinstance(model, onnx.ModelProto):
        proto, folder = onnx.ModelProto(), ""
        proto.CopyFrom(_checked(model, "The ModelProto"))
    else:
        proto, folder = read_model(model)
    try:
        onnx.load_external_data_for_model(proto, folder)
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise ValueError(f"Cannot read the model's external data: {reason}") from None
    return proto


def read_model(model: ModelLike) -> tuple[onnx.ModelProto, str]:
    """Parse a path or bytes, leaving external data on disk; also return the folder it lies in.

    A ``ModelProto`` comes back as it is, not copied.
    """
    if isinstance(model, onnx.ModelProto):
        return _checked(model, "The ModelProto"), ""
    if isinstance(model, str | os.PathLike):
        path = os.fsdecode(model)
        with open(path, "rb") as file:
            return _parse(file.read(), repr(path)), os.path.dirname(os.path.abspath(path))
    if isinstance(model, bytes | bytearray | memoryview):
        return _parse(bytes(model), "The bytes object"), ""
    raise TypeError(
        f"A model is a path, bytes, a ModelProto or an ONNXProgram, not {type(model).__name__}."
    )


def _parse(data: bytes, what: str) -> onnx.ModelProto:
    try:
        return _checked(onnx.ModelProto.FromString(data), what)
    except DecodeError:
        raise ValueError(f"{what} is not an ONNX model, or is truncated.") from None


def _checked(proto: onnx.ModelProto, what: str) -> onnx.ModelProto:
    # Protobuf accepts an empty file, and one that is cut between two fields.
    for field, present in (("graph", proto.HasField("graph")), ("opset", proto.opset_import)):
        if not present:
            raise ValueError(f"{what} is not an ONNX model, or is truncated: it has no {field}.")
    return proto


def _folder_of(model: ir.Model) -> str:
    tensors = (value.const_value for value in model.graph.initializers.values())
    return next((os.fspath(t.base_dir) for t in tensors if isinstance(t, ir.ExternalTensor)), "")
