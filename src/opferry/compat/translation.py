"""The inside of ``torch.onnx``: its translations, its walk over a graph, and its program."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime
import onnxscript
import torch
import torch.ao.quantization.fx._decomposed  # The stock registry looks for its operators once.
from torch.onnx._constants import ONNX_DEFAULT_OPSET
from torch.onnx._internal.exporter import _constants, _core, _onnx_program, _registration
from torch.onnx._internal.exporter._building import OpRecorder
from torch.utils import _pytree as pytree

from opferry.compat.logs import hide_missing_torchvision
from opferry.compat.patching import patched

DEFAULT_OPSET = ONNX_DEFAULT_OPSET
QUANTIZE_PER_TENSOR = torch.ops.quantized_decomposed.quantize_per_tensor.default
onnx_dtype = _core.torch_dtype_to_onnx_dtype


def stock_registry(opset: int) -> Any:
    return _stock_registry(max(opset, _constants.TORCHLIB_OPSET), "torchvision" in sys.modules)


@functools.cache
def _stock_registry(opset: int, with_torchvision: bool) -> Any:
    hide_missing_torchvision()
    return _registration.ONNXRegistry.from_torchlib(opset)


def to_onnx(program: torch.export.ExportedProgram, registry: Any) -> ir.Model:
    return _core._exported_program_to_onnx_program(program, registry=registry).model


def hand_in(nodes: list[ir.Node]) -> None:
    """Add nodes to the translation of the node that ``to_onnx`` is at."""
    tracer: Any = _core.current_tracer
    tracer.nodes.extend(nodes)


def call_onnxscript(node: torch.fx.Node, call: Callable[[], Any]) -> tuple[list[ir.Node], Any]:
    """The nodes that a translation written with onnxscript makes, and its result."""
    tracer: Any = _core.current_tracer
    recorder = _ExactRecorder(tracer.opset, node)  # type: ignore[abstract]
    with patched(_core, "current_tracer", recorder), onnxscript.evaluator.default_as(recorder):
        outputs = call()
    tracer.functions.update(recorder.functions)
    return recorder.nodes, outputs


class _ExactRecorder(OpRecorder):
    """Keeps the Python floats of a float64 operator in float64.

    The stock translations store a Python float as float32 and cast it afterwards, so that
    ``x * 0.1`` on float64 is right to seven digits only.
    """

    def __init__(self, opset: Any, node: torch.fx.Node) -> None:
        # A table of constants shared between nodes would confuse 0.0 with -0.0.
        super().__init__(opset, constant_farm={})
        values = pytree.tree_leaves([n.meta.get("val") for n in (node, *node.all_input_nodes)])
        self._is_double = any(
            getattr(value, "dtype", None) in (torch.float64, torch.complex128) for value in values
        )
        self._unrounded: dict[ir.Value, Any] = {}

    def eval_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        # The base class counts results by the return annotation, which a script need not have.
        self._result_count = len(function.function_ir.outputs)
        return super().eval_function(function, args, kwargs)

    def _call_op(
        self, op_signature: Any, named_inputs: Any, named_attrs: Any, num_outputs: int
    ) -> Any:
        return super()._call_op(
            op_signature, named_inputs, named_attrs, num_outputs or self._result_count
        )

    def eval(
        self, schema: onnx.defs.OpSchema, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if self._is_double and schema.name in ("Cast", "CastLike"):
            first = (
                self._unrounded.get(args[0], args[0]) if isinstance(args[0], ir.Value) else args[0]
            )
            if isinstance(first, float):
                exact = self.opset.Constant(value=ir.tensor(first, dtype=ir.DataType.DOUBLE))
                args = (exact, *args[1:])
        result: Any = super().eval(schema, args, kwargs)
        if schema.name == "Constant" and isinstance(kwargs.get("value_float"), float):
            self._unrounded[result] = kwargs["value_float"]
        return result


to_ort_value = _onnx_program._to_ort_value


def from_ort_value(value: onnxruntime.OrtValue) -> torch.Tensor:
    if value.element_type() == ir.DataType.UINT64:
        # ORT spells this type as NumPy's ulonglong, which PyTorch refuses.
        return torch.from_numpy(value.numpy().view("uint64"))
    return _onnx_program._from_ort_value(value)


class OpenProgram(torch.onnx.ONNXProgram):
    """An ``ONNXProgram`` whose session a subclass may choose."""

    def use_session(self, session: onnxruntime.InferenceSession) -> None:
        self._inference_session = session

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
        if self._inference_session is None:
            self.initialize_inference_session()
        session: Any = self._inference_session
        leaves = _onnx_program._process_args(args, kwargs)
        given = zip(self.model.graph.inputs, leaves, strict=False)
        feeds = {value.name: to_ort_value(x) for value, x in given}
        options = onnxruntime.RunOptions()
        options.log_severity_level = 3
        return tuple(map(from_ort_value, session.run_with_ort_values(None, feeds, options)))
