"""The inside of ``torch.onnx.ONNXProgram``."""

from typing import Any

import onnx_ir as ir
import onnxruntime
import torch
from torch.onnx._internal.exporter import _onnx_program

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
