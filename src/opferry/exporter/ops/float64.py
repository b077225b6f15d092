"""For operators that stock gives float32 constants, or a node with no float64 kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opferry.compat.decomposing import pytorch_decompositions
from opferry.compat.operators import OpOverload
from opferry.exporter.registry import Function, Operator, decomposition


def for_float64(operator: Operator) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        @decomposition(operator)
        def rule(x: Tensor, *args: Any, **kwargs: Any) -> Any:
            return function(x, *args, **kwargs) if x.dtype == torch.float64 else NotImplemented

        return function

    return decorate


def pytorchs_for_float64(*operators: OpOverload) -> None:
    """Prefer PyTorch's own decomposition to the stock translation."""
    for operator in operators:
        for_float64(operator)(pytorch_decompositions[operator])
