"""The exported program, and how it is saved."""

import os
import tempfile
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime
import torch
from torch.onnx._internal.exporter import _onnx_program

from opferry.ort import fallback_format
from opferry.ort.session import InferenceSession

# In a model's metadata: it was exported for opferry.InferenceSession, not for plain ORT.
FALLBACK_KEY = "opferry.fallback"


def has_domain(model: ir.Model, domain: str) -> bool:
    return any(node.domain == domain for node in model.graph.all_nodes())


def needs_python(model: ir.Model) -> bool:
    return FALLBACK_KEY in model.metadata_props or has_domain(model, fallback_format.DOMAIN)


def from_ort_value(value: onnxruntime.OrtValue) -> torch.Tensor:
    if value.element_type() == ir.DataType.UINT64:
        # ORT spells this type as NumPy's ulonglong, which PyTorch refuses.
        return torch.from_numpy(value.numpy().view("uint64"))
    return _onnx_program._from_ort_value(value)


class Program(torch.onnx.ONNXProgram):
    """An ``ONNXProgram`` that can be called even if it holds native or fallback nodes."""

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
        if self._inference_session is None:
            self.initialize_inference_session()
        session: Any = self._inference_session
        given = zip(
            self.model.graph.inputs, _onnx_program._process_args(args, kwargs), strict=False
        )
        feeds = {value.name: _onnx_program._to_ort_value(x) for value, x in given}
        options = onnxruntime.RunOptions()
        options.log_severity_level = 3
        return tuple(map(from_ort_value, session.run_with_ort_values(None, feeds, options)))

    def initialize_inference_session(self, initializer: Any = None) -> None:
        if initializer is not None:
            super().initialize_inference_session(initializer)
        elif needs_python(self.model) or has_domain(self.model, "opferry"):
            self._inference_session = InferenceSession(self, allow_torch=True)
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
