"""Matrix products with a scaled term added, and ``einsum``."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opferry.exporter.ops.float64 import for_float64
from opferry.exporter.registry import decomposition

aten = torch.ops.aten


def _add_product(
    multiply: Callable[..., Tensor], x: Tensor, a: Tensor, b: Tensor, *, beta: Any, alpha: Any
) -> Any:
    if beta == alpha == 1:
        return NotImplemented
    return multiply(a, b) * alpha + (x * beta if beta else 0)


for_float64(aten.addmm.default)(functools.partial(_add_product, torch.mm))
for_float64(aten.addmv.default)(functools.partial(_add_product, torch.mv))
for_float64(aten.addbmm.default)(functools.partial(_add_product, lambda a, b: a.bmm(b).sum(0)))


@decomposition(aten.einsum.default)
def einsum(equation: str, operands: Sequence[Tensor], *, path: Any) -> Any:
    """ONNX wants every ellipsis to stand for as many axes, and to appear in the result."""
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    spans = {i: operands[i].dim() - len(term) + 3 for i, term in enumerate(terms) if "..." in term}
    widest = max(spans.values(), default=0)
    if widest and arrow and "..." not in result:
        return torch.einsum(f"{inputs}->...{result}", *operands).sum(list(range(widest)))
    if len(set(spans.values())) < 2:
        return NotImplemented
    padded = list(operands)
    for i, span in spans.items():
        for _ in range(widest - span):
            padded[i] = padded[i].unsqueeze(terms[i].index("..."))
    return torch.einsum(equation, padded)
