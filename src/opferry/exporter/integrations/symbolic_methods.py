"""A ``torch.autograd.Function`` with a ``symbolic`` method exports as the nodes that it builds.

Its ``forward`` serves only to tell the types and sizes of the results, so it may call NumPy.
"""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype
from torch import Tensor

from opferry.comparing.report import summary
from opferry.compat.operators import pytree
from opferry.compat.patching import patched
from opferry.compat.shapes import example_value
from opferry.compat.torchscript import Built, forgetting_new_sizes
from opferry.compat.tracing import untraced
from opferry.exporter.convert import symbolics
from opferry.exporter.ops.nn.windows import scalar
from opferry.exporter.registry import during_capture, primitive
from opferry.graph.builder import Traced


@dataclass
class _Call:
    forward: Callable[..., Any]
    leaves: list[Any]  # The arguments, with the class in place of each tensor and dynamic size.
    structure: Any
    built: Built

    def slots(self) -> list[Any]:
        return [leaf for leaf in self.leaves if leaf is Tensor or leaf is torch.SymInt]

    def in_order(self, tensors: Iterable[object], sizes: Iterable[object]) -> list[Any]:
        given = {Tensor: iter(tensors), torch.SymInt: iter(sizes)}
        return [next(given[slot]) for slot in self.slots()]

    def run(self, tensors: list[Tensor], sizes: list[Any]) -> list[Tensor]:
        given = iter(self.in_order([each.clone() for each in tensors], sizes))
        leaves = [next(given) if x is Tensor or x is torch.SymInt else x for x in self.leaves]
        results = self.forward(*pytree.tree_unflatten(leaves, self.structure))
        return [each.clone() for each in pytree.tree_leaves(results)]


_CALLS: list[_Call] = []


def _inferred(call: _Call, tensors: list[Tensor], sizes: list[Any]) -> list[Any]:
    """Each result's type and sizes by ONNX's rules, with None for what they leave open."""
    model = ir.from_proto(call.built.model)
    named: dict[str | None, Any] = {}
    for value, given in zip(model.graph.inputs, call.in_order(tensors, sizes), strict=True):
        shape = getattr(given, "shape", ())
        named |= {f"size {size}": size for size in shape}
        value.shape = ir.Shape([n if isinstance(n, int) else f"size {n}" for n in shape])
    for node in model.graph:
        for value in () if node.domain else node.outputs:
            value.shape = None
    inferred = onnx.shape_inference.infer_shapes(ir.to_proto(model), data_prop=True)
    return [
        (to_torch_dtype(x.dtype), [n if type(n) is int else named.get(str(n)) for n in x.shape])
        if x.dtype and x.shape is not None
        else None
        for x in ir.from_proto(inferred).graph.outputs
    ]


def _without_data(call: _Call, tensors: list[Tensor], sizes: list[Any]) -> list[Any]:
    with forgetting_new_sizes() as is_new:
        results = call.run(tensors, sizes)
        return [(x.dtype, [None if is_new(n) else n for n in x.shape]) for x in results]


def _on_made_up_data(call: _Call, tensors: list[Tensor], sizes: list[Any]) -> list[Any]:
    kinds = [(x.dtype, [example_value(n) for n in x.shape]) for x in tensors]
    with untraced():
        made_up = [torch.rand(shape).to(dtype) for dtype, shape in kinds]
        results = call.run(made_up, [example_value(n) for n in sizes])
        return [(x.dtype, [None] * x.dim()) for x in results]


def _like_results(tensors: list[Tensor], sizes: list[Any], key: int) -> list[Tensor]:
    call = _CALLS[key]
    kinds = _inferred(call, tensors, sizes)
    if not all(kind and all(size is not None for size in kind[1]) for kind in kinds):
        try:
            kinds = _without_data(call, tensors, sizes)
        except Exception:
            if not all(kinds):
                kinds = _on_made_up_data(call, tensors, sizes)
    new_size = torch.library.get_ctx().new_dynamic_size
    return [
        torch.empty([new_size() if size is None else size for size in shape], dtype=dtype)
        for dtype, shape in kinds
    ]


@primitive(
    "(Tensor[] tensors, SymInt[] sizes, int key) -> Tensor[]",
    _like_results,
    lambda tensors, sizes, key: _CALLS[key].run(tensors, sizes),
)
def _symbolic_method(tensors: list[Traced], sizes: list[Any], key: int) -> list[Traced]:
    call = _CALLS[key]
    return symbolics.splice(call.built.model, call.in_order(tensors, map(scalar, sizes)))


def _replacement(function: Any) -> Any:
    original = function.forward
    takes_context = function.setup_context is torch.autograd.Function.setup_context

    def plain(*args: object) -> Any:
        context: Any = torch.autograd.function.FunctionCtx()
        context.needs_input_grad = (False,) * len(args)
        return original(context, *args) if takes_context else original(*args)

    @functools.wraps(original)
    def forward(*given: object) -> Any:
        args = given[takes_context:]
        leaves, structure = pytree.tree_flatten(args)
        tensors, sizes = ([x for x in leaves if isinstance(x, t)] for t in (Tensor, torch.SymInt))
        try:
            with untraced():
                examples = symbolics.sizes_as_tensors(args)
            built = symbolics.build(function.symbolic, examples)
        except Exception as error:
            warnings.warn(
                f"The symbolic method of {function.__name__} fails, so its forward is exported "
                f"instead. {summary(error)}",
                stacklevel=3,
            )
            return original(*given)
        slots = [next((t for t in (Tensor, torch.SymInt) if isinstance(x, t)), x) for x in leaves]
        _CALLS.append(_Call(plain, slots, structure, built))
        results = _symbolic_method(tensors, sizes, len(_CALLS) - 1)
        return results[0] if built.is_single else tuple(results)

    return staticmethod(forward)


def _subclasses(parent: type) -> Iterator[Any]:
    children: list[type] = parent.__subclasses__()
    return itertools.chain(children, *map(_subclasses, children))


@during_capture
def _symbolic_methods(model: torch.nn.Module, stack: ExitStack) -> None:
    """It is ``forward`` that is replaced, since a module often keeps ``apply`` under a name."""
    functions = {f for f in _subclasses(torch.autograd.Function) if hasattr(f, "symbolic")}
    for function, forward in [(f, _replacement(f)) for f in functions]:
        stack.enter_context(patched(function, "forward", forward))
