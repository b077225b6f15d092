"""Session options with opferry's libraries in them, made without spoiling the caller's."""

import functools
import re
import threading
from collections.abc import Iterable

import onnx
import onnx_ir as ir
import onnxruntime
from onnxruntime.capi import _pybind_state as ort_internals

_lock = threading.Lock()

# These read a float64 constant as float32, so that x * 1.00000001 becomes x, or fail on one.
_FLOAT32_ONLY = ("NoopElimination", "FuseReluClip")


def copy_of(options: onnxruntime.SessionOptions | None) -> onnxruntime.SessionOptions:
    """Copy every setting, but not the libraries or providers that were registered.

    ``SessionOptions`` cannot be copied, and its config entries cannot be listed. A session does
    return a copy of its options, though, and one that is never initialised is cheap.
    """
    if options is None:
        return onnxruntime.SessionOptions()
    if not isinstance(options, onnxruntime.SessionOptions):
        raise TypeError(
            f"sess_options must be an onnxruntime.SessionOptions, not {type(options).__name__}."
        )
    with _lock:
        copy = _load(options, _model(None)).session_options
        copy.enable_profiling = options.enable_profiling
        copy.intra_op_num_threads = options.intra_op_num_threads
    return copy


def register(
    options: onnxruntime.SessionOptions, libraries: Iterable[tuple[str, str, str]]
) -> None:
    """Register each ``(path, domain, op_type)`` unless the options know that operator already.

    ORT accepts a library twice, and then refuses to make any session from those options.
    """
    with _lock:
        for path, domain, op_type in libraries:
            try:
                _load(options, _model((domain, op_type)))
            except (ort_internals.Fail, ort_internals.InvalidGraph):
                options.register_custom_ops_library(path)


def unsafe_optimizers(model: ir.Model, options: onnxruntime.SessionOptions) -> list[str]:
    """The optimisers to turn off for this model. ORT takes them in place of the caller's list."""
    values = (value for node in model.graph.all_nodes() for value in node.inputs)
    if not any(value is not None and value.dtype == ir.DataType.DOUBLE for value in values):
        return []
    given = config_entry(options, "optimization.disable_specified_optimizers") or ""
    return [*_FLOAT32_ONLY, *filter(None, re.split("[;,]", given))]


def _load(options: onnxruntime.SessionOptions, model: bytes) -> ort_internals.InferenceSession:
    # Otherwise the throwaway session would write a profile and start threads.
    settings = options.enable_profiling, options.intra_op_num_threads
    options.enable_profiling, options.intra_op_num_threads = False, 1
    try:
        return ort_internals.InferenceSession(options, model, False, False)
    finally:
        options.enable_profiling, options.intra_op_num_threads = settings


@functools.cache
def _model(operator: tuple[str, str] | None) -> bytes:
    domain, op_type = operator or ("", "Identity")
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    node = onnx.helper.make_node(op_type, ["x"], ["y"], domain=domain)
    imports = [onnx.helper.make_opsetid(*pair) for pair in {domain: 1, "": 18}.items()]
    graph = onnx.helper.make_graph([node], "probe", [x], [y])
    return onnx.ModelProto(ir_version=10, opset_import=imports, graph=graph).SerializeToString()


def quiet_options() -> onnxruntime.SessionOptions:
    """For a session that logs nothing, and keeps no memory between runs."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.enable_cpu_mem_arena = 4, False
    return options


def config_entry(options: onnxruntime.SessionOptions | None, key: str) -> str | None:
    """The entry's value, if it is set."""
    try:
        return options.get_session_config_entry(key) if options is not None else None
    except RuntimeError:
        return None
