"""Find the standard nodes for which ONNX Runtime has no kernel at their types."""

import functools
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime
from onnxruntime.capi import _pybind_state as ort_internals

from opferry.graph.editing import every_node, subgraphs
from opferry.ort.options import quiet_options
from opferry.ort.types import (
    formals,
    infer_types,
    inline_functions,
    named_values,
    schema_of,
    type_name,
)

_ORIGIN = "opferry.origin"
_T = ir.DataType
_OPEN = 2**31 - 1


def nodes_without_kernel(model: ir.Model) -> list[ir.Node]:
    """The nodes that would make ONNX Runtime say "Could not find an implementation" on the CPU.

    Subgraphs and local functions are searched too. The model is not changed.
    """
    copy = model.clone()
    originals = every_node(model)
    for index, node in enumerate(every_node(copy)):
        node.metadata_props[_ORIGIN] = str(index)
    inline_functions(copy, keep=lambda function: False)
    infer_types(copy, is_served=lambda node: False)
    missing = (node for node in copy.graph.all_nodes() if lacks_kernel(node, copy))
    return [originals[i] for i in sorted({int(node.metadata_props[_ORIGIN]) for node in missing})]


def lacks_kernel(node: ir.Node, model: ir.Model, providers: Sequence[Any] | None = None) -> bool:
    """Whether this is a standard node, with known types, that none of the providers can run."""
    schema = schema_of(node, model)
    if schema is None or node.op_type == "Constant" or not onnx.defs.has(node.op_type, node.domain):
        return False
    if subgraphs(node) or not all(isinstance(x.type, ir.TensorType) for x in named_values(node)):
        return False
    if _has_only_a_stub(node):
        return True
    types = {(f.typeStr, type_name(v.dtype)) for v, f in formals(node, schema) if v.dtype}
    for (first, last), accepted in _cpu_kernels().get((node.domain, node.op_type), ()):
        # A kernel with no last version serves only the version that it was written for.
        if first <= schema.since_version <= (first if last == _OPEN else last) and all(
            name not in accepted or actual in accepted[name] for name, actual in types
        ):
            return False
    # ORT may yet widen float16, or expand the node into others. Only ORT knows, so ask it.
    for ranked in (True, False):
        alone = _alone(node, model, ranked)
        refused = _refused(alone, providers) if providers else _refused_on_cpu(alone)
        if refused is not None:
            return refused
    return False  # The node is invalid, which the real session will report with its name.


def _has_only_a_stub(node: ir.Node) -> bool:
    """These kernels are registered, and say only when they run that they cannot."""
    dtype = node.inputs[0].dtype if node.inputs and node.inputs[0] is not None else None
    if node.op_type in ("GRU", "LSTM"):
        return dtype == _T.DOUBLE
    if node.op_type not in ("ScatterElements", "ScatterND"):
        return False
    reduction = node.attributes.get_string("reduction", "none")
    if node.op_type == "ScatterElements" and dtype == _T.FLOAT16:
        return reduction in ("add", "mul")
    return dtype in (_T.FLOAT16, _T.BFLOAT16) and reduction != "none"


@functools.cache
def _cpu_kernels() -> dict[tuple[str, str], list[tuple[tuple[int, int], dict[str, list[str]]]]]:
    kernels: dict[tuple[str, str], list[Any]] = {}
    for kernel in ort_internals.get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider":
            entry = kernel.version_range, kernel.type_constraints
            kernels.setdefault((kernel.domain, kernel.op_name), []).append(entry)
    return kernels


def _alone(node: ir.Node, model: ir.Model, ranked: bool) -> bytes:
    """A model of this node only, the same for all nodes of one operator, types and attributes.

    Some expansions need ranks. Some shape inference, as of ``Resize``, fails on ranks alone.
    """
    proto = ir.serde.serialize_node(node)
    for field in ("name", "doc_string", "metadata_props"):
        proto.ClearField(field)
    graph = onnx.GraphProto(name="probe")
    for side in ("input", "output"):
        names = getattr(proto, side)
        for index, value in enumerate(getattr(node, f"{side}s")):
            if value is not None and value.name and value.dtype is not None:
                names[index] = f"{side}{index}"
                shape = [None] * len(value.shape) if ranked and value.shape is not None else None
                info = onnx.helper.make_tensor_value_info(names[index], value.dtype, shape)
                getattr(graph, side).append(info)
    graph.node.append(proto)
    domains = sorted({"", node.domain} & set(model.opset_imports))
    imports = [onnx.helper.make_opsetid(d, model.opset_imports[d]) for d in domains]
    return onnx.ModelProto(ir_version=10, opset_import=imports, graph=graph).SerializeToString()


def _refused(model: bytes, providers: Sequence[Any] = ("CPUExecutionProvider",)) -> bool | None:
    """``None`` if loading failed before ORT looked for a kernel."""
    options = quiet_options()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        onnxruntime.InferenceSession(model, options, providers, enable_fallback=0)
    except ort_internals.NotImplemented:
        return True
    except Exception:
        return None
    return False


_refused_on_cpu = functools.lru_cache(maxsize=1024)(_refused)
