"""Let torch-scatter and PyTorch Geometric count their groups at run time.

Both write ``int(index.max()) + 1 if index.numel() > 0 else 0``. Python's ``int`` must return a
number, and ``if`` must choose, so neither can be captured. While a model is captured, ``int``
gives a symbolic size in those packages and in the model's files that use them, and the test for
an empty index takes the general branch, which is then right for an empty index too.
"""

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from opferry.compat.tracing import FakeTensor
from opferry.exporter.registry import WHOLE_CAPTURE, capture_patch

_PACKAGES = ("torch_scatter", "torch_geometric")

# Functions whose test for an empty index only saves them from the maximum of nothing.
_NEEDLESS_TESTS = {
    "torch_scatter.scatter.scatter_sum",
    "torch_geometric.nn.aggr.base.__call__",
    "torch_geometric.nn.aggr.fused.forward",
    "torch_geometric.nn.conv.gat_conv.edge_update",
    "torch_geometric.utils._scatter.scatter",
    "torch_geometric.utils._scatter.scatter_argmax",
    "torch_geometric.utils.num_nodes.maybe_num_nodes",
}


class _LikeInt(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, int)


class _RunTimeInt(int, metaclass=_LikeInt):
    def __new__(cls, value: Any = 0, *args: Any, **kwargs: Any) -> Any:
        if isinstance(value, torch.SymInt):
            return value
        if not isinstance(value, FakeTensor):
            return int(value, *args, **kwargs)
        value = value.long()
        # In ONNX the maximum of nothing is the lowest integer; it stands for no groups.
        return value.masked_fill(value == torch.iinfo(torch.int64).min, -1).item()


def _is_theirs(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _PACKAGES
    is_code = isinstance(value, FunctionType | type)
    return is_code and str(value.__module__).partition(".")[0] in _PACKAGES


@capture_patch(WHOLE_CAPTURE)
@contextlib.contextmanager
def _run_time_int(model: torch.nn.Module) -> Iterator[None]:
    namespaces = [
        vars(module)
        for name, module in list(sys.modules.items())
        if name.startswith(_PACKAGES)
        if _is_theirs(module)
    ]
    for kind in {type(module) for module in model.modules()} if namespaces else ():
        namespace = getattr(kind.forward, "__globals__", {})
        if any(map(_is_theirs, list(namespace.values()))):
            namespaces.append(namespace)
    with contextlib.ExitStack() as stack:
        for namespace in namespaces:
            if "int" not in namespace:
                namespace["int"] = _RunTimeInt
                stack.callback(namespace.pop, "int")
        yield


def caller() -> str:
    """The module and name of the function that called a capture patch."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("opferry.", "torch.")):
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}" if frame else ""


@capture_patch(Tensor.numel)
def _numel(x: Tensor) -> Any:
    if caller() in _NEEDLESS_TESTS:
        count: Any = x.numel()
        return torch.sym_max(count, 1) if isinstance(count, torch.SymInt) else count
    return NotImplemented
