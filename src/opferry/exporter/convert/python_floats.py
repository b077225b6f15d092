"""Compute in float64 the Python floats that a model derives from sizes or from ``.item()``.

``torch.onnx`` holds them as float32, so that ``math.floor(90 * 0.7)`` is 63, not Python's 62.
Each stays float32 for the translations that expect it, as a ``Cast`` behind which we can look.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch

from opferry.compat.operators import pytree, sym_sqrt
from opferry.graph.builder import Traced, constant, op

_DOUBLE = ir.DataType.DOUBLE
_AS_THEY_ARE = "add sub mul truediv neg abs lt le gt ge"
_ARITHMETIC: dict[Any, Callable[..., Traced]] = {
    **{getattr(operator, name): getattr(operator, name) for name in _AS_THEY_ARE.split()},
    operator.eq: op.Equal,
    operator.ne: lambda a, b: ~op.Equal(a, b),
    operator.pow: op.Pow,
    math.pow: op.Pow,
    math.floor: op.Floor,
    math.ceil: op.Ceil,
    math.trunc: lambda a: a,  # The cast to an integer does it.
    round: op.Round,
    torch.sym_float: lambda a: a,
    torch.sym_max: op.Max,
    torch.sym_min: op.Min,
    sym_sqrt: op.Sqrt,
}
_TYPES = {
    torch.SymFloat: ir.DataType.FLOAT,
    torch.SymInt: ir.DataType.INT64,
    torch.SymBool: ir.DataType.BOOL,
}


def _example(argument: Any) -> Any:
    return argument.meta.get("val") if isinstance(argument, torch.fx.Node) else argument


def _exact(value: Any) -> Traced:
    if not isinstance(value, ir.Value):
        return constant(value, _DOUBLE)
    cast = value.producer()
    is_rounded = cast is not None and cast.op_type == "Cast" and value.dtype == ir.DataType.FLOAT
    return op.Cast(cast.inputs[0] if cast and is_rounded else value, to=_DOUBLE)


def is_arithmetic(node: torch.fx.Node) -> bool:
    examples = [_example(each) for each in (node, *node.args)]
    return (
        node.target in _ARITHMETIC
        and type(examples[0]) in _TYPES
        and not (node.target is round and node.args[1:] not in ((), (None,)))
        and any(isinstance(each, float | torch.SymFloat) for each in examples)
    )


def arithmetic(node: torch.fx.Node, args: Any) -> Traced:
    operands = [_exact(value) for value in args if value is not None]
    return _ARITHMETIC[node.target](*operands).to(_TYPES[type(_example(node))])


def exact_arguments(node: torch.fx.Node, args: Any) -> list[Any]:
    """The arguments of an operator; if it works on float64, with Python floats unrounded."""
    examples = pytree.tree_leaves([_example(each) for each in (node, *node.all_input_nodes)])
    is_double = any(getattr(each, "dtype", None) == torch.float64 for each in examples)
    return [
        _exact(value) if is_double and isinstance(_example(traced), torch.SymFloat) else value
        for traced, value in zip(node.args, args, strict=True)
    ]
