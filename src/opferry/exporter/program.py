"""The exported program, and how it is saved."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch

from opferry.compat.programs import OpenProgram
from opferry.ort.session import InferenceSession
from opferry.ort.torch_fallback import node_format

# In a model's metadata: it was exported for opferry.InferenceSession, not for plain ORT.
FALLBACK_KEY = "opferry.fallback"


def has_domain(model: ir.Model, domain: str) -> bool:
    return any(node.domain == domain for node in model.graph.all_nodes())


def needs_python(model: ir.Model) -> bool:
    return FALLBACK_KEY in model.metadata_props or has_domain(model, node_format.DOMAIN)


def call_nodes(program: torch.export.ExportedProgram) -> Iterator[torch.fx.Node]:
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from (node for node in module.graph.nodes if node.op == "call_function")


class Program(OpenProgram):
    """An ``ONNXProgram`` that can be called even if it holds native or fallback nodes."""

    def initialize_inference_session(self, initializer: Any = None) -> None:
        if initializer is not None:
            super().initialize_inference_session(initializer)
        elif needs_python(self.model) or has_domain(self.model, "opferry"):
            self.use_session(InferenceSession(self, allow_torch=True))
        else:
            super().initialize_inference_session()


def require_writable(f: Any) -> None:
    """Fail before the export, not after it."""
    if f is None or hasattr(f, "write"):
        return
    if Path(f).is_dir():
        raise IsADirectoryError(f"Cannot save the model as {str(f)!r}: that is a folder.")
    if not Path(f).resolve().parent.is_dir():
        raise FileNotFoundError(f"Cannot save the model as {str(f)!r}: its folder does not exist.")


def save(program: torch.onnx.ONNXProgram, f: Any, options: dict[str, Any]) -> None:
    """Write beside the destination and rename, so that a failure leaves the old files whole."""
    if hasattr(f, "write"):
        onnx.save(program.model_proto, f)
        return
    path = Path(f).resolve()
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        staged = Path(folder, path.name)
        program.save(
            staged,
            include_initializers=options["export_params"],
            keep_initializers_as_inputs=options["keep_initializers_as_inputs"],
            external_data=options["external_data"],
        )
        for data in Path(folder).iterdir():
            if data != staged and data.stat().st_size:
                os.replace(data, path.with_name(data.name))
        os.replace(staged, path)
