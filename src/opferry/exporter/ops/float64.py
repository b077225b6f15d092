"""For operators that stock gives float32 constants, or a node with no float64 kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opferry.exporter.registry import Function, Operator, decomposition, prefer_pytorchs


def for_float64(operator: Operator) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        @decomposition(operator)
        def rule(x: Tensor, *args: object, **kwargs: object) -> Any:
            return function(x, *args, **kwargs) if x.dtype == torch.float64 else NotImplemented

        return function

    return decorate


pytorchs_for_float64 = functools.partial(
    prefer_pytorchs, when=lambda x, *_, **__: x.dtype == torch.float64
)
