"""The exported model under test: load it in ONNX Runtime, feed it, and explain its errors."""

import re
import traceback
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import onnx_ir as ir
import onnxruntime
import torch
from torch import Tensor
from torch.export.graph_signature import ConstantArgument

from opferry.comparing.report import Finding, Stage, one_line
from opferry.compat.tracing import as_real
from opferry.compat.translation import from_ort_value, to_ort_value
from opferry.exporter.checking.inputs.deadline import after
from opferry.exporter.diagnostics import advice
from opferry.exporter.diagnostics.origin import Origin, origin_of_onnx
from opferry.exporter.program.assumptions import EXPORTED_FOR
from opferry.exporter.program.onnx_program import carried, has_domain, needs_python
from opferry.exporter.request.options import Inputs, flat_inputs
from opferry.graph.loading import is_program, load_ir
from opferry.ort.library import library_path
from opferry.ort.missing_kernels import nodes_without_kernel
from opferry.ort.options import quiet_options
from opferry.ort.session import InferenceSession
from opferry.ort.weights import as_inputs, hand_over

_FATAL_ONLY = 4
_STATUS_PREFIX = re.compile(r"^\[ONNXRuntimeError\] : \d+ : \w+ : |.*Status Message: ", re.S)
_CPP_LOCATION = re.compile(r"\S+\.(cc|h):\d+ .*?\) (const )?(\[with .*?\] )?")


class Subject:
    """An ``ONNXProgram``, a model in any other form, or a session that the reader made."""

    def __init__(self, exported: Any) -> None:
        self.session = exported if isinstance(exported, onnxruntime.InferenceSession) else None
        self.model = None if self.session else load_ir(exported)
        self.program = exported.exported_program if is_program(exported) else None
        if self.model is None:
            sides = exported.get_inputs(), exported.get_outputs()
        else:
            graph = self.model.graph
            sides = [value for value in graph.inputs if not value.is_initializer()], graph.outputs
        self.input_names, self.output_names = ([value.name for value in side] for side in sides)
        self.output_count = len(self.output_names)

    def load(self) -> Any:
        self.session = self.session or self._new_session()
        return self.session

    def close(self) -> None:
        """Free the session now. A forked process that collects it as garbage would hang."""
        self.session = None

    def _new_session(self, is_unfused: bool = False) -> onnxruntime.InferenceSession:
        assert self.model is not None
        options = quiet_options()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # Packing copies every weight, to speed up runs that never come.
        options.add_session_config_entry("session.disable_prepacking", "1")
        # By default it computes between QuantizeLinear nodes in integers, and rounds each bias.
        options.add_session_config_entry("session.disable_quant_qdq", str(int(is_unfused)))
        model = self.model.clone()
        fed = as_inputs(model.graph)
        session: Any
        if needs_python(model):
            session = InferenceSession(SimpleNamespace(model=model), options, allow_torch=True)
        else:
            if has_domain(model, "opferry"):
                options.register_custom_ops_library(library_path())
            source, weights = hand_over(model, options)
            session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
            session.weights = weights
        session.opferry_fed = fed
        return session

    def feeds(self, inputs: Inputs) -> dict[str, Any]:
        if self.program is None and set(inputs.kwargs) <= set(self.input_names):
            inputs = inputs.ordered_by(self.input_names)
        specs = self.program.graph_signature.input_specs if self.program else ()
        values = carried(flat_inputs(inputs, self.program), specs, len(self.input_names))
        if len(values) != len(self.input_names):
            raise ValueError(
                f"The exported model takes {len(self.input_names)} inputs "
                f"({', '.join(self.input_names)}), but {len(values)} were given."
            )
        return dict(zip(self.input_names, values, strict=True))

    def misfit(self, inputs: Inputs) -> str:
        """Why the exported model cannot stand for this call, if it cannot."""
        try:
            self.feeds(inputs)
        except ValueError as error:
            return str(error)
        specs = self.program.graph_signature.input_specs if self.program else ()
        arguments = [spec.arg for spec in specs if spec.kind.name == "USER_INPUT"]
        leaves = flat_inputs(inputs, self.program)
        pairs = zip(arguments, leaves, strict=True) if len(arguments) == len(leaves) else ()
        for argument, leaf in pairs:
            is_constant = isinstance(argument, ConstantArgument)
            if is_constant and (torch.is_tensor(leaf) or leaf != argument.value):
                return f"{argument.name} is the constant {argument.value!r} in the exported model."
        return ""

    def outputs_among(self, leaves: list[Any], tensor: type = Tensor) -> list[Any]:
        """Those leaves of PyTorch's result that the ONNX model returns too."""
        specs = self.program.graph_signature.output_specs if self.program else ()
        return carried(leaves, specs, self.output_count, tensor)

    def run(
        self, feeds: dict[str, Any], session: Any = None, seconds: float | None = None
    ) -> list[Tensor]:
        options = onnxruntime.RunOptions()
        options.log_severity_level = _FATAL_ONLY
        values = {name: to_ort_value(as_tensor(x).contiguous()) for name, x in feeds.items()}
        session = session or self.load()
        values |= getattr(session, "opferry_fed", {})
        try:
            with after(seconds, lambda: setattr(options, "terminate", True)):
                results = session.run_with_ort_values(None, values, options)
        except Exception as error:
            if options.terminate:
                raise TimeoutError from error
            raise
        return [from_ort_value(result) for result in results]

    def showing(self, extra: Sequence[ir.Value]) -> Any:
        """A session that returns the outputs, followed by the ``extra`` values of the graph."""
        if self.model is None:
            return self.load()
        self.session = None  # Two sessions would hold the weights twice.
        outputs = self.model.graph.outputs
        outputs.extend(extra)
        try:
            return self._new_session(is_unfused=True)  # So that each operator is judged alone.
        finally:
            del outputs[self.output_count :]

    def explain(self, stage: Stage, error: Exception) -> list[Finding]:
        traceback.clear_frames(error.__traceback__)  # They hold the session.
        lacks_one = stage == "load" and "NOT_IMPLEMENTED" in str(error)
        if lacks_one and self.model and (missing := nodes_without_kernel(self.model)):
            return list(dict.fromkeys(no_kernel(node, error) for node in missing))
        text = _CPP_LOCATION.sub("", _STATUS_PREFIX.sub("", str(error)))
        node = self._node_named_in(str(error))
        called = origin_of_onnx(node) if node else Origin()
        fix = advice.UNKNOWN_NODE if "is not a registered function" in text else advice.BAD_NODE
        if node and node.name and node.name.startswith("opferry: "):  # It enforces a condition.
            text = node.name.removeprefix("opferry: ")
            fix = advice.RULED_OUT if EXPORTED_FOR in node.name else fix
        where = f" at a {node.op_type} node" if node else ""
        message = f"ONNX Runtime cannot {stage} the model{where}: {one_line(RuntimeError(text))}"
        return [Finding(stage, *called, message, fix, error)]

    def _node_named_in(self, text: str) -> ir.Node | None:
        words = set(re.findall(r"[^\s'\"(),]+", text))
        nodes = list(self.model.graph.all_nodes()) if self.model else []
        words |= set(re.findall(r"Name:'(.*?)' Status", text))
        by_name = (node for node in nodes if node.name in words or f"Name:{node.name}" in words)
        by_type = (node for node in nodes if f"{node.domain}:{node.op_type}" in words)
        by_value = (node for node in nodes if any(f"({v.name})" in text for v in node.outputs))
        return next(by_name, None) or next(by_type, None) or next(by_value, None)


def as_tensor(leaf: Any) -> Tensor:
    """A tensor or a number, as the ONNX model holds it."""
    return as_real(torch.as_tensor(leaf).detach())


def no_kernel(node: ir.Node, error: Exception | None = None) -> Finding:
    types = dict.fromkeys(v.dtype.numpy().name for v in node.inputs if v is not None and v.dtype)
    message = (
        f"ONNX Runtime could not find an implementation for {node.op_type} on {', '.join(types)}."
    )
    return Finding("load", *origin_of_onnx(node), message, advice.NO_KERNEL, error)
