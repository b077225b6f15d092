"""Read a model in any of the forms that the public API accepts."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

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


def load_ir(model: ModelLike) -> ir.Model:
    """Return the model as a new ``onnx_ir.Model``, without copying or loading its weights."""
    if is_program(model):
        return model.model.clone()
    proto, folder = read_model(model)
    try:
        result = ir.serde.deserialize_model(densified(proto))
    except ir.serde.SerdeError as error:
        raise ValueError(f"The model is not valid ONNX: {_root_cause(error)}") from error
    for graph in (result.graph, *(function.graph for function in result.functions.values())):
        graph.sort()  # ONNX Runtime takes the nodes in any order, and its tools leave them so.
        ir.external_data.set_base_dir(graph, folder or os.getcwd())
    return result


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).partition("\n")[0]


def read_model(model: ModelLike) -> tuple[onnx.ModelProto, str]:
    """Parse a path or bytes, leaving external data on disk; also return the folder it lies in.

    A ``ModelProto`` comes back as it is, not copied.
    """
    if isinstance(model, onnx.ModelProto):
        return _checked(model, "The ModelProto"), ""
    if isinstance(model, str | os.PathLike):
        path = os.fsdecode(model)
        with open(path, "rb") as file:
            proto = _parse(file.read(), repr(path))
        return proto, _data_folder(proto, path)
    if isinstance(model, bytes | bytearray | memoryview):
        return _parse(bytes(model), "The bytes object"), ""
    raise TypeError(
        f"A model is a path, bytes, a ModelProto or an ONNXProgram, not {type(model).__name__}."
    )


def _data_folder(proto: onnx.ModelProto, path: str) -> str:
    """Follow a linked model if its data files are links into the same place, as in a cache."""
    folder, target = os.path.realpath(os.path.dirname(path)), Path(path).resolve().parent
    if not os.path.islink(path):
        return folder
    nodes = list(all_nodes(proto.graph.node))
    graphs = [proto.graph, *(graph for node in nodes for graph in _subgraphs(node))]
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    tensors += [attribute.t for node in nodes for attribute in node.attribute]
    entries = [e for tensor in tensors for e in tensor.external_data if e.key == "location"]
    files = [Path(folder, entry.value).resolve() for entry in entries]
    if not all(file.is_relative_to(target) for file in files):
        return folder
    for entry, file in zip(entries, files, strict=True):
        entry.value = str(file.relative_to(target))
    return str(target)


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These nodes, and those of their subgraphs at any depth."""
    for node in nodes:
        yield node
        for graph in _subgraphs(node):
            yield from all_nodes(graph.node)


def densified(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model itself, or a copy with dense constants if it has sparse ones.

    Neither ``onnx_ir`` nor ``onnx.reference`` reads a sparse constant.
    """
    if not any(_sparse_parts(model)):
        return model
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    graphs, attributes = _sparse_parts(copy)
    for graph in graphs:
        graph.initializer.extend(_dense(tensor) for tensor in graph.sparse_initializer)
        graph.ClearField("sparse_initializer")
    for attribute in attributes:
        name = attribute.name.removeprefix("sparse_")
        attribute.CopyFrom(onnx.helper.make_attribute(name, _dense(attribute.sparse_tensor)))
    return copy


def _sparse_parts(
    model: onnx.ModelProto,
) -> tuple[list[onnx.GraphProto], list[onnx.AttributeProto]]:
    nodes = [node for body in (model.graph, *model.functions) for node in all_nodes(body.node)]
    graphs = [model.graph, *(graph for node in nodes for graph in _subgraphs(node))]
    constants = (a for node in nodes if node.op_type == "Constant" for a in node.attribute)
    return (
        [graph for graph in graphs if graph.sparse_initializer],
        [attribute for attribute in constants if attribute.HasField("sparse_tensor")],
    )


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    cells = indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)
    dense.put(cells, values)
    return onnx.numpy_helper.from_array(dense, sparse.values.name)


def _subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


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
