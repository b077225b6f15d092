"""Compute as Python does the numbers that a model derives from sizes or from ``.item()``.

``torch.onnx`` holds floats as float32, so that ``math.floor(90 * 0.7)`` is 63, not Python's 62.
Each stays float32 for the translations that expect it, as a ``Cast`` behind which we can look.
Some runtimes lack float64, so it is used only where neither float32 nor integers give the same.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from opferry.compat.operators import pytree, sym_sqrt
from opferry.graph.builder import DOUBLE, FLOAT, INT64, Traced, constant, floor_divided, op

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
_ROUNDINGS: dict[Any, Callable[..., Traced]] = {
    math.floor: floor_divided,
    math.ceil: lambda a, b: (a + op.Mod(-a, b)) / b,
    math.trunc: lambda a, b: op.Div(a, b),
}
_SMALL = 1024  # The bound on a constant's numerator and denominator, so that no product rounds.
_SINGLES = (torch.float32, torch.float16, torch.bfloat16)
_TYPES = {torch.SymFloat: FLOAT, torch.SymInt: INT64, torch.SymBool: ir.DataType.BOOL}


def _example(argument: object) -> Any:
    return argument.meta.get("val") if isinstance(argument, torch.fx.Node) else argument


def _exact(value: Any, dtype: ir.DataType = DOUBLE) -> Traced:
    if not isinstance(value, ir.Value):
        return constant(value, dtype)
    cast = value.producer()
    is_rounded = cast is not None and cast.op_type == "Cast" and value.dtype == ir.DataType.FLOAT
    return op.Cast(cast.inputs[0] if cast and is_rounded else value, to=dtype)


def is_arithmetic(node: torch.fx.Node) -> bool:
    examples = [_example(each) for each in (node, *node.args)]
    has_digits = node.target is round and node.args[1:] not in ((), (None,))
    is_number = node.target in _ARITHMETIC and type(examples[0]) in _TYPES and not has_digits
    return is_number and any(isinstance(each, float | torch.SymFloat) for each in examples)


def arithmetic(node: torch.fx.Node, args: Sequence[Any]) -> Traced:
    operands = [value for value in args if value is not None]
    if node.target in _ROUNDINGS and (ratio := _as_ratio(_exact(operands[0]), may_round=True)):
        return _ROUNDINGS[node.target](*ratio)
    operands = [_exact(each, FLOAT if _ends_in_float32(node) else DOUBLE) for each in operands]
    return _ARITHMETIC[node.target](*operands).to(_TYPES[type(_example(node))])


def _ends_in_float32(node: torch.fx.Node) -> bool:
    """Whether a float only ever meets float32 or half tensors, and decides no size or branch."""
    if isinstance(_example(node), torch.Tensor):
        return _example(node).dtype in _SINGLES
    # A constant such as 0.1 would be rounded twice, which a later floor could make visible.
    is_exact = all(float(np.float32(each)) == each for each in node.args if isinstance(each, float))
    # A float from the data may be of any size, so that a sum of two loses one of them.
    is_float = isinstance(_example(node), torch.SymFloat) and _example(node).node.has_hint()
    return is_float and is_exact and all(map(_ends_in_float32, node.users))


def _as_ratio(value: Any, may_round: bool = False) -> tuple[Any, Any] | None:
    """A double as a quotient of integers, if no step rounded it but a last division."""
    node = value.producer()
    if value.dtype == INT64:
        return op.Identity(value), 1
    if (tensor := ir.convenience.get_const_tensor(value)) is not None:
        number = tensor.numpy().item()
        ratio = number.as_integer_ratio() if abs(number) < _SMALL else None
        return ratio if ratio and ratio[1] <= _SMALL else None
    if node is None or value.dtype != DOUBLE or node.op_type not in ("Cast", "Mul", "Div"):
        return None
    if node.op_type == "Cast":
        return _as_ratio(node.inputs[0], may_round)
    left, right = (_as_ratio(each) for each in node.inputs)
    if not (left and right) or (node.op_type == "Div" and not may_round):
        return None
    top, bottom = right if node.op_type == "Mul" else right[::-1]
    return left[0] * top, left[1] * bottom


def exact_arguments(node: torch.fx.Node, args: Sequence[Any]) -> list[Any]:
    """The arguments of an operator; if it works on float64, with Python floats unrounded."""
    examples = pytree.tree_leaves([_example(each) for each in (node, *node.all_input_nodes)])
    is_double = any(getattr(each, "dtype", None) == torch.float64 for each in examples)
    return [
        _exact(value) if is_double and isinstance(_example(traced), torch.SymFloat) else value
        for traced, value in zip(node.args, args, strict=True)
    ]


def _may_be_negative(argument: object) -> bool:
    number = _example(argument)
    if not isinstance(number, torch.SymInt):
        return number < 0
    env, expression = number.node.shape_env, number.node.expr
    # Take an input's size to be at least 1, so that a convolution's (n - 1) // 2 stays one node.
    sizes = expression.free_symbols & env.backed_var_to_val.keys()
    from_one = {size: size + 1 for size in sizes if env.bound_sympy(size).lower == 0}
    return bool(env.bound_sympy(expression.xreplace(from_one)).lower < 0)


def is_signed_division(node: torch.fx.Node) -> bool:
    """Python's ``//`` on sizes. ``torch.onnx`` rounds towards zero, and spoils ``-(-n // 3)``."""
    is_division = node.target is operator.floordiv and isinstance(_example(node), torch.SymInt)
    return is_division and any(map(_may_be_negative, node.args))
