"""``torch.export``, its tensors without data, and its dynamic sizes."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import _numpy
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._export import non_strict_utils
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch.export import _trace
from torch.export.dynamic_shapes import _combine_args, _DimHint, _IntWrapper, _tree_map_with_path
from torch.fx.experimental import _config as fx_config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.onnx._internal.exporter import _flags
from torch.utils import _pytree
from torch.utils._python_dispatch import _disable_current_modes

from opferry.compat.decomposing import without_wrong_shapes
from opferry.compat.patching import patched

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "TransformGetItemToIndex",
    "UnsupportedOperatorException",
]

VALUE_NEEDED = (
    GuardOnDataDependentSymNode,
    DataDependentOutputException,
    DynamicOutputShapeException,
)
DimHint, WrappedInt = _DimHint, _IntWrapper
_FLAG = "_is_onnx_exporting"


@contextlib.contextmanager
def as_onnx_export() -> Iterator[None]:
    """Make ``torch.onnx.is_in_onnx_export()`` true in this thread."""
    kind, thread = type(_flags), threading.get_ident()
    flag = property(lambda _: threading.get_ident() == thread or vars(_flags)[_FLAG])
    _flags.__class__ = type(kind.__name__, (kind,), {_FLAG: flag})
    try:
        yield
    finally:
        _flags.__class__ = kind


def without_constraints(dynamic_shapes: Any) -> Any:
    """The shapes with every dynamic axis left free. Capture applies what was declared itself."""

    def free(dim: object) -> object:
        is_static = isinstance(dim, _DimHint) and dim.type == torch.export.Dim.STATIC.type
        is_dynamic = isinstance(dim, str | torch.export.Dim | _DimHint) and not is_static
        return torch.export.Dim.AUTO if is_dynamic else dim

    return _pytree.tree_map(free, dynamic_shapes)


def arguments_by_name(model: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Each that ``**kwargs`` takes has its own name too, as PyTorch gives it from 2.14 on."""
    arguments, kwargs = dict(_combine_args(model, args, kwargs)), kwargs or {}
    if kwargs.keys() - arguments.keys():
        arguments.popitem()
    return arguments | kwargs


def shapes_of_leaves(
    visit: Callable[..., Any], model: torch.nn.Module, inputs: Any, *shapes: Any
) -> Any:
    """``visit(name, leaf, *dims)`` of each leaf of the inputs, laid out as ``dynamic_shapes``."""
    arguments = arguments_by_name(model, *inputs)
    paths = {id(leaf): path for path, leaf in _pytree.tree_leaves_with_path(arguments)}
    by_name = (s if isinstance(s, dict) else dict(zip(arguments, s, strict=True)) for s in shapes)

    def with_name(_: Any, leaf: Any, *dims: Any) -> Any:
        path: Any = paths.get(id(leaf))
        return visit(path[0].key + _pytree.keystr(path[1:]) if path else "", leaf, *dims)

    return _tree_map_with_path(with_name, arguments, *by_name, tree_name="inputs")


def shapes_beside_arguments(model: torch.nn.Module, inputs: Any, shapes: Any) -> Any:
    """The arguments by name or by position, as ``shapes`` has them."""
    arguments = arguments_by_name(model, *inputs)
    return dict(arguments) if isinstance(shapes, dict) else list(arguments.values())


@contextlib.contextmanager
def symbolic_sizes() -> Iterator[None]:
    """Trace as ``torch.onnx.export`` does, so that sizes of 0 and 1 stay dynamic."""
    config: Any = fx_config
    combine = _combine_args if torch.__version__ >= "2.14" else arguments_by_name
    with (
        config.patch(backed_size_oblivious=True),
        without_wrong_shapes(),
        patched(_trace, "_combine_args", combine),
        patched(non_strict_utils, "_combine_args", combine),
        # We settle the conditions on sizes, so PyTorch need not solve them.
        patched(_trace, "produce_guards_and_solve_constraints", lambda **_: None),
        warnings.catch_warnings(),
    ):
        # PyTorch and torchvision trip over their own deprecations.
        warnings.filterwarnings(
            "ignore", ".*(LeafSpec|_check_is_size|unbacked_symint)", FutureWarning
        )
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


def placeholder_values(program: torch.export.ExportedProgram, inputs: Any) -> Any:
    """What a call gives to each placeholder of the graph, the weights too."""
    return program._graph_module_flat_inputs(*inputs)


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """ONNX holds a complex value as a last axis of two reals."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


TracedArray = _numpy.ndarray


def on_tensors(function: object) -> Callable[..., Any] | None:
    """The twin of a function of NumPy that takes a ``TracedArray``, if PyTorch has one."""
    path = f"{getattr(function, '__module__', 'numpy')}.{getattr(function, '__name__', '')}"
    package, *names = path.split(".")
    twin: object = _numpy
    for name in names:
        twin = getattr(twin, name, None)
    return twin if package == "numpy" and callable(twin) else None
