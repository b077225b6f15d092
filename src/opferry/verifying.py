"""``verify``, which needs PyTorch only if its reference is a PyTorch model."""

import os
import sys
from typing import Any

import onnx
import onnxruntime

from opferry.comparing.files import compare_files
from opferry.comparing.report import Report
from opferry.graph.loading import is_program

_FILES = (str, os.PathLike, bytes, onnx.ModelProto, onnxruntime.InferenceSession)


def verify(
    model: Any, exported: Any, *more_args: Any, rtol: float | None = None, atol: float | None = None
) -> Report:
    """Compare an export in ONNX Runtime with the PyTorch model, or with another ONNX file.

    :param model: The reference: a PyTorch model, or an ONNX model in any form that ``exported``
        may have. With two ONNX models it needs no PyTorch, and a mismatch names the layers that
        lost the accuracy. See :doc:`/shipping`.
    :param exported: An ``ONNXProgram``, ours or from ``torch.onnx.export``: against PyTorch its
        example inputs are tried, and a mismatch names the first wrong operator. Or a path, bytes,
        a ``ModelProto`` or an ``onnxruntime.InferenceSession``.
    :param more_args: Further inputs, one tuple of arguments for each call. A dict at the end of a
        tuple holds keyword arguments. The tensors of a single call may be given bare.
    :param rtol: The relative tolerance. :doc:`/checking` gives the defaults.
    :param atol: The absolute tolerance.
    :return: A :class:`Report`, whose ``ok`` is true if the results agree on every input. A mismatch
        is a :class:`Finding` in the report, and not an exception.
    :raises TypeError: If ``model`` is not a model.
    :raises ValueError: If there are no inputs to try, a file is not an ONNX model, or the
        reference file cannot run on the inputs.
    """
    if not all(value is None or value >= 0 for value in (rtol, atol)):
        raise ValueError(f"rtol and atol must be zero or more, not {rtol} and {atol}.")
    if sys.modules.get("torch") and not (isinstance(model, _FILES) or is_program(model)):
        from opferry.exporter import api

        return api.verify(model, exported, more_args, api.Tolerance(rtol, atol))
    return compare_files(model, exported, more_args, rtol, atol)
