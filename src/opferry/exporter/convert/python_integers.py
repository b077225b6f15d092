"""Python's ``//`` on sizes. ``torch.onnx`` rounds towards zero, which spoils ``-(-n // 3)``."""

import operator
from typing import Any

import torch

from opferry.graph.builder import Traced, op, trace


def _may_be_negative(argument: Any) -> bool:
    number: Any = argument.meta.get("val") if isinstance(argument, torch.fx.Node) else argument
    if not isinstance(number, torch.SymInt):
        return number < 0
    env, expression = number.node.shape_env, number.node.expr
    # Take an input's size to be at least 1, so that a convolution's (n - 1) // 2 stays one node.
    sizes = expression.free_symbols & env.backed_var_to_val.keys()
    from_one = {size: size + 1 for size in sizes if env.bound_sympy(size).lower == 0}
    return bool(env.bound_sympy(expression.xreplace(from_one)).lower < 0)


def is_signed_division(node: torch.fx.Node) -> bool:
    is_division = node.target is operator.floordiv and isinstance(
        node.meta.get("val"), torch.SymInt
    )
    return is_division and any(map(_may_be_negative, node.args))


def signed_division(args: Any) -> Traced:
    dividend, divisor = trace(args)
    return (dividend - op.Mod(dividend, divisor)) / divisor
