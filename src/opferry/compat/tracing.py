"""``torch.export``, its tensors without data, and its dynamic sizes."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo.exc import UserError
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch.export.dynamic_shapes import _combine_args, _DimHint, _tree_map_with_path
from torch.fx.experimental import _config as fx_config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.onnx._internal.exporter import _capture_strategies, _dynamic_shapes, _flags
from torch.utils._python_dispatch import _disable_current_modes

from opferry.compat.patching import patched

__all__ = ["FakeTensor", "FakeTensorMode", "UnsupportedOperatorException", "UserError"]

VALUE_NEEDED = (
    GuardOnDataDependentSymNode,
    DataDependentOutputException,
    DynamicOutputShapeException,
)
DimHint = _DimHint
#: A decorator under which ``torch.onnx.is_in_onnx_export()`` is true.
as_onnx_export = _flags.set_onnx_exporting_flag
shapes_from_axes = _dynamic_shapes.from_dynamic_axes_to_dynamic_shapes


def without_names(dynamic_shapes: Any) -> tuple[Any, bool]:
    """The shapes with a ``Dim`` for each string, and whether any size has a name."""
    return _dynamic_shapes.convert_str_to_export_dim(dynamic_shapes)


def visit_shapes(
    visit: Callable[[Any, Any, Any], None], model: torch.nn.Module, inputs: Any, shapes: Any
) -> None:
    """Call ``visit(path, leaf, dims)`` on each leaf of the inputs."""
    arguments = _combine_args(model, *inputs)
    by_name = shapes if isinstance(shapes, dict) else dict(zip(arguments, shapes, strict=True))
    _tree_map_with_path(visit, arguments, by_name, tree_name="inputs")


@contextlib.contextmanager
def symbolic_sizes(dynamic_shapes: Any) -> Iterator[None]:
    """Trace as ``torch.onnx.export`` does: sizes 0 and 1 stay dynamic, and RNNs become loops."""
    config: Any = fx_config
    with (
        config.patch(backed_size_oblivious=True),
        _capture_strategies._patch_dynamic_shape_rnn_decompositions(dynamic_shapes),
        warnings.catch_warnings(),
    ):
        # PyTorch trips over its own deprecations when it copies a program or traces a loop.
        warnings.filterwarnings("ignore", ".*(LeafSpec|_check_is_size)", FutureWarning)
        yield


def watching_ranges(note: Callable[[Any], None]) -> contextlib.AbstractContextManager[None]:
    """Call ``note(range)`` whenever tracing narrows the range of a size."""
    narrow = ShapeEnv._update_var_to_range

    def watched(self: ShapeEnv, symbol: Any, *args: Any, **kwargs: Any) -> None:
        narrow(self, symbol, *args, **kwargs)
        note(self.var_to_range[symbol])

    return patched(ShapeEnv, "_update_var_to_range", watched)


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Compute on real tensors in the middle of a capture."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def version_of(tensor: torch.Tensor) -> int:
    """How often the tensor has been written to."""
    return tensor._version


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts that hold a module's own buffers and parameters."""
    return module._buffers, module._parameters


def placeholder_values(program: torch.export.ExportedProgram, inputs: Any) -> Any:
    """What a call gives to each placeholder of the graph, the weights too."""
    return program._graph_module_flat_inputs(*inputs)
