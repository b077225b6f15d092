"""Hand a rewritten model to ONNX Runtime without packing its weights into one protobuf."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from opferry.ort.options import config_entry
from opferry.ort.types import PLAIN_TYPES

# Shape inference must be able to read small constants, so they stay in the model.
_SMALL = 16 << 10
# Of external data, only what could be a shape: the caller's options may replace the rest.
_TINY = 128
_WORTH_SHARING = 64 << 20
_PROTOBUF_LIMIT = 1900 << 20
_FOLDER = "session.model_external_initializers_file_folder_path"


def external_tensors(model: ir.Model) -> list[ir.ExternalTensor]:
    tensors = [v.const_value for graph in model.graphs() for v in graph.initializers.values()]
    tensors += [a.value for node in model.graph.all_nodes() for a in node.attributes.values()]
    return [tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor)]


def check_readable(tensors: list[ir.ExternalTensor]) -> None:
    """Raise a one-line error if the data of one of these tensors is not where it should be."""
    for tensor in tensors:
        path = Path(os.path.abspath(tensor.path))
        if not path.is_relative_to(os.path.abspath(tensor.base_dir)):
            problem = "lies outside the model's folder"
        elif not path.is_file():
            problem = "does not exist"
        elif path.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
            problem = "is truncated"
        else:
            continue
        raise ValueError(
            f"Cannot read the model's external data: {str(path)!r}, which holds "
            f"{tensor.name!r}, {problem}."
        )


def hand_over(
    model: ir.Model, options: onnxruntime.SessionOptions | None
) -> tuple[bytes | str, Any]:
    """Return what to create the session from, and an object to keep for as long as the session.

    The model is used up. The weights travel in ``options``; ``None`` forbids that.
    """
    if (given := config_entry(options, _FOLDER)) is not None:
        ir.external_data.set_base_dir(model.graph, given)
    stored = (value for graph in model.graphs() for value in graph.initializers.values())
    weights = [(value, value.const_value) for value in stored if value.const_value is not None]
    folders, in_memory, embedded = set(), [], 0
    for value, tensor in weights:
        on_disk = isinstance(tensor, ir.ExternalTensor)
        if on_disk and options is not None and tensor.nbytes > _TINY:
            folders.add(os.path.abspath(tensor.base_dir))  # type: ignore[attr-defined]
        elif options is not None and value.graph is model.graph and _is_large_array(tensor):
            in_memory.append((value, tensor))
        else:
            embedded += tensor.nbytes
    if embedded > _PROTOBUF_LIMIT or len(folders) > 1:
        folder = tempfile.TemporaryDirectory(prefix="opferry-", ignore_cleanup_errors=True)
        path = os.path.join(folder.name, "model.onnx")
        ir.save(model, path, external_data="weights")
        return path, folder

    for value, tensor in weights:
        is_wanted = options is None or tensor.nbytes <= _TINY
        if is_wanted and isinstance(tensor, ir.ExternalTensor) and os.path.exists(tensor.path):
            value.const_value = _loaded(tensor)
    for node in model.graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if isinstance(attribute.value, ir.ExternalTensor):
                node.attributes[name] = ir.AttrTensor(name, _loaded(attribute.value))
    values = []
    for value, tensor in in_memory:
        values.append(ort_value(tensor.numpy()))
        shape = ir.Shape(tensor.shape.numpy())
        value.const_value = ir.ExternalTensor(
            "in-memory", 0, tensor.nbytes, tensor.dtype, shape=shape, name=value.name or ""
        )
    if options is not None and values:
        options.add_external_initializers([value.name for value, _ in in_memory], values)
    if options is not None and folders and given is None:
        options.add_session_config_entry(_FOLDER, folders.pop())
    return ir.to_proto(model).SerializeToString(), values


def as_inputs(graph: ir.Graph) -> dict[Any, onnxruntime.OrtValue]:
    """Make inputs of the weights of a large model, and return what to feed to them.

    ONNX Runtime copies an initializer, but reads an input where it lies.
    """
    arrays = {
        value: tensor.numpy()
        for value in graph.initializers.values()
        if (tensor := value.const_value) is not None and not value.is_graph_input()
        if not isinstance(tensor, ir.ExternalTensor) and _is_large_array(tensor)
    }
    if sum(array.nbytes for array in arrays.values()) < _WORTH_SHARING:
        return {}
    feeds = {}
    for value, array in arrays.items():
        del graph.initializers[value.name or ""]
        dtype = ir.TensorType(ir.DataType.from_numpy(array.dtype))
        value.const_value, value.type, value.shape = None, dtype, ir.Shape(array.shape)
        if array.flags.f_contiguous and not array.flags.c_contiguous:  # The optimiser's transpose.
            array = array.T
            source = ir.Value(name=f"{value.name}.T", type=dtype, shape=ir.Shape(array.shape))
            order = list(reversed(range(array.ndim)))
            graph[0].prepend(ir.node("Transpose", [source], {"perm": order}, outputs=[value]))
            value = source
        graph.inputs.append(value)
        feeds[value.name] = ort_value(array)
    return feeds


def ort_value(array: np.ndarray) -> onnxruntime.OrtValue:
    """Wrap an array without copying it. ORT itself knows no array of bfloat16 or float8."""
    array = np.asarray(array, order="C")
    bits = array.view(f"u{array.itemsize}")
    dtype = ir.DataType.from_numpy(array.dtype)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, int(dtype))


def _is_large_array(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype in PLAIN_TYPES and tensor.nbytes > _SMALL


def _loaded(tensor: ir.ExternalTensor) -> ir.TensorProtocol:
    check_readable([tensor])
    return ir.external_data.convert_tensors_from_external([tensor])[0]
