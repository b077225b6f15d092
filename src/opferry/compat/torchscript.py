"""TorchScript's functions and modules, and the ``symbolic`` functions of its exporter."""

import contextlib
import inspect
import re
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import onnx
import torch
from torch.onnx._internal.torchscript_exporter import registration
from torch.onnx._internal.torchscript_exporter._globals import GLOBALS
from torch.onnx._internal.torchscript_exporter.jit_utils import GraphContext
from torch.utils import _pytree as pytree

from opferry.compat.patching import patched
from opferry.compat.tracing import untraced

ScriptFunction, ScriptMethod = torch._C.ScriptFunction, torch._C.ScriptMethod
parse_schema = torch._C.parse_schema


def python_original(function: Any) -> Callable[..., Any] | None:
    """The function that ``torch.jit.script`` was given. A traced one has none."""
    return getattr(function, "_torchdynamo_inline", None)


def signature_of(script: Any) -> inspect.Signature:
    """That of a script function or method. A method's begins with the module."""
    kind = inspect.Parameter
    return inspect.Signature(
        [
            kind(
                re.sub(r"\W", "_", each.name),
                kind.POSITIONAL_OR_KEYWORD,
                default=each.default_value if each.has_default_value() else kind.empty,
            )
            for each in script.schema.arguments
        ]
    )


class Holder(torch.nn.Module):
    """A module that calls a script module or function, neither of which torch.export takes."""

    def __init__(self, script: Any) -> None:
        super().__init__()
        self.script, self.training = script, getattr(script, "training", False)

        def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
            return module.script(*args, **kwargs)

        if isinstance(script, ScriptFunction):
            first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
            signature = inspect.Signature([first, *signature_of(script).parameters.values()])
        else:
            signature = signature_of(script.forward)
        forward.__signature__ = signature  # type: ignore[attr-defined]
        self.forward = types.MethodType(forward, self)


def held(model: Any) -> Any:
    return Holder(model) if isinstance(model, torch.jit.ScriptModule | ScriptFunction) else model


def owner_of(method: Any) -> torch.jit.ScriptModule:
    return torch.jit._recursive.wrap_cpp_module(method.owner)


class Built(NamedTuple):
    model: onnx.ModelProto  # It has an input for each tensor among the arguments.
    is_single: bool


def registered_symbolic(name: str) -> Callable[..., Any] | None:
    """The newest that ``register_custom_op_symbolic`` was given for an operator."""
    group = registration.registry.get_function_group(name)
    given = group._functions._overrides if group else {}
    return given[max(given)] if given else None


def run_symbolic(
    symbolic: Callable[..., Any], args: Sequence[Any], opset: int, all_values: bool = False
) -> Built:
    """With ``all_values``, numbers arrive as constants of the graph, as ``parse_args`` expects."""
    graph: Any = torch._C.Graph()
    context = GraphContext(graph, graph.block(), opset, None, {}, {}, set())  # type: ignore[arg-type]

    def as_input(tensor: torch.Tensor) -> Any:
        sizes: Any = [size if isinstance(size, int) else None for size in tensor.shape]
        kind: Any = torch._C.TensorType.get()
        return graph.addInput().setType(kind.with_dtype(tensor.dtype).with_sizes(sizes))

    def as_value(argument: Any) -> Any:
        leaves = pytree.tree_leaves(argument)
        if argument is None:
            return context.op("prim::Constant").setType(torch._C.OptionalType.ofTensor())
        if isinstance(argument, torch._C.Value | str):
            return argument
        if any(isinstance(leaf, torch._C.Value) for leaf in leaves):
            return context.op("prim::ListConstruct", *map(as_value, argument))
        is_float = any(isinstance(leaf, float) for leaf in leaves)
        number = torch.tensor(argument, dtype=torch.float64 if is_float else None)
        return context.op("Constant", value_t=number)

    given = pytree.tree_map_only(torch.Tensor, as_input, list(args))
    with untraced(), patched(GLOBALS, "_export_onnx_opset_version", opset):
        results = symbolic(context, *(map(as_value, given) if all_values else given))
        is_single = not isinstance(results, tuple | list)
        for result in [results] if is_single else results:
            if not isinstance(result, torch._C.Value):
                raise TypeError(f"it returned {type(result).__name__}, not a result of g.op")
            graph.registerOutput(result)
        torch._C._jit_pass_dce_allow_deleting_nodes_with_side_effects(graph)
        torch._C._jit_pass_onnx_scalar_type_analysis(graph, True, opset)
        kind = torch.onnx.OperatorExportTypes.ONNX
        proto = graph._export_onnx({}, opset, {}, False, kind, True, True, {}, False, "", {})[0]
    return Built(onnx.load_from_string(proto), is_single)


@contextlib.contextmanager
def forgetting_new_sizes() -> Iterator[Callable[[Any], bool]]:
    """In a fake kernel, let data-dependent sizes arise unbound. Yields a test for such a size."""
    sizes: Any = torch.library.get_ctx()._shape_env
    known = set(sizes.var_to_range)
    with sizes.ignore_fresh_unbacked_symbols():
        yield lambda size: not isinstance(size, int) and not size.node.expr.free_symbols <= known
