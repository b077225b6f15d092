"""Export PyTorch models to ONNX, and check that ONNX Runtime gives the same results."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opferry.comparing.report import ExportError, Finding, Report
    from opferry.evaluator.evaluator import Evaluator
    from opferry.exporter.api import diagnose, export
    from opferry.exporter.custom_op import custom_op
    from opferry.exporter.ops.scatter.extreme import scatter_max, scatter_min
    from opferry.ort.library import get_include, library_path
    from opferry.ort.native.rewrite import use_native_kernels
    from opferry.ort.session import InferenceSession
    from opferry.verifying import verify


# Each name is imported on first use, so that deployment never pays for torch.
_MODULES = {
    "exporter.api": ("diagnose", "export"),
    "verifying": ("verify",),
    "exporter.custom_op": ("custom_op",),
    "comparing.report": ("ExportError", "Finding", "Report"),
    "exporter.ops.scatter.extreme": ("scatter_max", "scatter_min"),
    "ort.library": ("get_include", "library_path"),
    "ort.native.rewrite": ("use_native_kernels",),
    "ort.session": ("InferenceSession",),
    "evaluator.evaluator": ("Evaluator",),
}


_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'opferry' has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"opferry.{_HOMES[name]}"), name)
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "onnxscript"):
            raise
        raise ModuleNotFoundError(
            f"opferry.{name} needs {error.name}. Install opferry with its 'torch' extra: "
            'pip install ".[torch]" in a clone.',
            name=error.name,
        ) from error


def __dir__() -> list[str]:
    return __all__
