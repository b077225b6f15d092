"""Make an opaque Python function into an operator that exports."""

import functools
import inspect
import operator
import types
import typing
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opferry.compat.operators import OpOverload, pytree, schema
from opferry.exporter.registry import CUSTOM_OPS


def custom_op(
    name: str, shape: Callable[..., Any] | None = None, onnx: Callable[..., Any] | None = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make a function exportable as one operator, even if it calls NumPy or other outside code.

    The decorated function is used as before. Every parameter needs an annotation: one annotated
    ``torch.Tensor`` gets a tensor, and one annotated ``np.ndarray`` gets an array. Several results
    need a ``tuple[...]`` annotation. The function must not write to its arguments.

    :param name: ``"namespace::name"``. Defining a name again replaces it.
    :param shape: Takes the same arguments, as tensors without data, and returns empty tensors like
        the results. By default each result is like the first tensor.
    :param onnx: An onnxscript function, or a plain function that builds nodes, with the same
        arguments. Without one, the operator needs ``fallback=True``.
    :return: A decorator. The function that it returns takes the same arguments as the original.
    :raises ValueError: If ``name`` does not have the form ``"namespace::name"``.
    :raises TypeError: From the decorator, if a parameter of the function has no annotation.
    """
    parts = name.split("::") if isinstance(name, str) else []
    if len(parts) != 2 or not all(part.isidentifier() for part in parts):
        raise ValueError(f'custom_op needs a name such as "mylib::my_op", not {name!r}.')

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(function, eval_str=True)
        tensor_signature = _with_tensors(name, signature)
        array_names = {
            key
            for key, parameter in signature.parameters.items()
            if parameter.annotation != _as_tensor_type(parameter.annotation)
        }

        def run(*args: object, **kwargs: object) -> Any:
            bound = signature.bind(*args, **kwargs)
            for key in array_names & bound.arguments.keys():
                bound.arguments[key] = pytree.tree_map_only(
                    torch.Tensor, _as_array, bound.arguments[key]
                )
            return _fresh_tensors(function(*bound.args, **bound.kwargs))

        run.__signature__ = tensor_signature  # type: ignore[attr-defined]
        defined = torch.library.custom_op(name, run, mutates_args=())

        def overload() -> OpOverload:
            # Looked up anew each time, since defining the name again destroys this one.
            return operator.attrgetter(name.replace("::", "."))(torch.ops).default

        @defined.register_fake
        def fake(*args: object, **kwargs: object) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            like_results = shape or functools.partial(_like_first, overload())
            return like_results(*bound.args, **bound.kwargs)

        defined.register_autograd(functools.partial(_backward, run), setup_context=_save_arguments)
        CUSTOM_OPS[name] = onnx

        @functools.wraps(function)
        def call(*args: object, **kwargs: object) -> Any:
            if not pytree.tree_any(torch.is_tensor, (args, kwargs)):
                return function(*args, **kwargs)
            args, kwargs = pytree.tree_map_only(np.ndarray, torch.tensor, (args, kwargs))
            return overload()(*args, **kwargs)

        return call

    return decorate


def _as_tensor_type(annotation: Any) -> Any:
    generic, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if np.ndarray in (annotation, generic):
        return torch.Tensor
    converted = tuple(map(_as_tensor_type, arguments))
    if converted == arguments:
        return annotation
    if generic in (typing.Union, types.UnionType):
        return functools.reduce(operator.or_, converted)
    return generic[converted]  # type: ignore[index]


def _with_tensors(name: str, signature: inspect.Signature) -> inspect.Signature:
    """The signature as PyTorch sees it, where every array is a tensor."""
    parameters = []
    for parameter in signature.parameters.values():
        if parameter.annotation is parameter.empty:
            raise TypeError(
                f"{name}: annotate parameter {parameter.name!r}, as torch.Tensor, np.ndarray, "
                "int, float, bool or str."
            )
        parameters.append(parameter.replace(annotation=_as_tensor_type(parameter.annotation)))
    returns = signature.return_annotation
    returns = torch.Tensor if returns is signature.empty else _as_tensor_type(returns)
    return signature.replace(parameters=parameters, return_annotation=returns)


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    # A copy, since NumPy code often works in place, and some refuses a read-only array.
    return tensor.numpy(force=True).copy()


def _fresh_tensors(results: object) -> Any:
    """An operator's result may share no memory with an argument or another result."""
    if isinstance(results, tuple | list):
        return (list if isinstance(results, list) else tuple)(map(_fresh_tensors, results))
    if isinstance(results, np.ndarray | np.generic):
        return torch.from_numpy(np.array(results, order="C"))
    if isinstance(results, torch.Tensor):
        return results.clone(memory_format=torch.contiguous_format)
    return results


def _like_first(overload: OpOverload, /, *args: object, **kwargs: object) -> Any:
    first = next(filter(torch.is_tensor, pytree.tree_leaves((args, kwargs))))
    results = tuple(first.new_empty(first.shape) for _ in schema(overload).returns)
    return results[0] if len(results) == 1 else results


def _save_arguments(
    ctx: Any, inputs: object, output: object, keyword_only_inputs: Any = None
) -> None:
    ctx.arguments, ctx.keywords = inputs, keyword_only_inputs or {}


def _backward(run: Callable[..., Any], ctx: Any, *gradients: Tensor) -> Any:
    """Run the function again under autograd, so that it trains as it did before."""
    leaves, structure = pytree.tree_flatten(tuple(ctx.arguments))
    wanted = [isinstance(leaf, torch.Tensor) and leaf.requires_grad for leaf in leaves]
    leaves = [
        x.detach().requires_grad_() if want else x for x, want in zip(leaves, wanted, strict=True)
    ]
    with torch.enable_grad():
        results = run(*pytree.tree_unflatten(leaves, structure), **ctx.keywords)
    pairs = zip(pytree.tree_leaves(results), pytree.tree_leaves(gradients), strict=True)
    tracked = [(result, gradient) for result, gradient in pairs if result.requires_grad]
    if not tracked:
        raise RuntimeError("This custom_op computes outside PyTorch, so it has no gradient.")
    torch.autograd.backward([result for result, _ in tracked], [given for _, given in tracked])
    found = [leaf.grad if want else None for leaf, want in zip(leaves, wanted, strict=True)]
    by_argument = pytree.tree_unflatten(found, structure)
    # PyTorch wants one gradient for a list of numbers, and drops trailing default arguments.
    return tuple(
        gradient if isinstance(needed, list) or not isinstance(gradient, list) else None
        for gradient, needed in zip(by_argument, ctx.needs_input_grad, strict=False)
    )
