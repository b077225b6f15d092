"""Matrix products: with a scaled term added, ``einsum``, by groups of rows, and the exponential."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opferry.compat.modules import grouped_mm
from opferry.exporter.ops.linalg.stacks import Batch, identities, not_finite, spoiled, steps
from opferry.exporter.registry import (
    aten,
    capture_patch,
    decomposition,
    for_float64,
    primitive,
    translation,
)
from opferry.graph.builder import DOUBLE, INT64, Traced, branch, constant, loop, op

_TERMS = 18  # For a norm of at most 1, the rest of Taylor's series is below 1e-17.
_MAX_HALVINGS = 1060.0  # Enough for any finite matrix, even if its norm overflows.


def add_product(
    multiply: Callable[..., Tensor], x: Tensor, a: Tensor, b: Tensor, beta: complex, alpha: complex
) -> Any:
    if beta == alpha == 1 and not a.is_complex():
        return NotImplemented
    product = multiply(a, b) if alpha == 1 else multiply(a, b) * alpha
    return product + (x if beta == 1 else x * beta) if beta else product


for_float64(aten.addmm.default)(functools.partial(add_product, torch.mm))
for_float64(aten.addmv.default)(functools.partial(add_product, torch.mv))
for_float64(aten.addbmm.default)(functools.partial(add_product, lambda a, b: a.bmm(b).sum(0)))


@decomposition(aten.einsum.default)
def einsum(equation: str, operands: Sequence[Tensor], *, path: object) -> Any:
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


def _in_pytorch(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    *runs, rest = x.tensor_split(ends.tolist())
    products = torch.cat([run @ weight for run, weight in zip(runs, weights, strict=True)])
    return functional.pad(products, (0, 0, 0, len(rest)))


@primitive(
    "(Tensor x, Tensor weights, Tensor ends) -> Tensor",
    lambda x, weights, _: x.new_empty(x.shape[0], weights.shape[2]),
    _in_pytorch,
)
def _grouped_product(x: Traced, weights: Traced, ends: Traced) -> Traced:
    """Runs of rows that each have their own matrix, as the experts of a mixture do.

    An idle expert is skipped, since picking its matrix would copy it.
    """

    def step(group: Traced, done: Traced) -> Traced:
        start, end = done.size(0), op.Gather(ends, group).to(INT64)
        return branch(
            start < end,
            lambda: op.Concat(done, x.slice(0, start, end) @ op.Gather(weights, group), axis=0),
            lambda: done,
        )

    nothing = op.Expand(constant(0, x.dtype), [0, weights.size(2)])
    done = loop(weights.size(0), step, nothing)
    return op.Pad(done, [0, 0, x.size(0) - done.size(0), 0])


@capture_patch("transformers::grouped_mm_fallback", grouped_mm)
def _grouped_mm(mat_a: Tensor, mat_b: Tensor, offs: Tensor | None = None, **options: object) -> Any:
    is_plain = all(option is None for option in options.values())
    if offs is None or (mat_a.dim(), mat_b.dim()) != (2, 3) or not is_plain:
        return NotImplemented
    return _grouped_product(mat_a, mat_b, offs)


@translation(aten.linalg_matrix_exp.default)
def matrix_exp(matrices: Traced) -> Traced:
    """By scaling and squaring."""
    batch, size = Batch(matrices), matrices.size(-1)
    invalid = not_finite(batch.stack)
    a = op.Where(invalid, 0.0, batch.stack)
    norm = op.Max(op.ReduceMax(op.ReduceL1(a, [1]), [2]), 1.0)
    halvings = op.Min(op.Ceil(op.Log(norm) / math.log(2)), _MAX_HALVINGS)
    small = a * op.Pow(constant(0.5), halvings)
    one = identities(a, size, size)
    term = lambda k, tail: one + small @ tail / (_TERMS - k).to(DOUBLE)  # noqa: E731
    series = loop(steps(_TERMS, a), term, one)
    most = op.Max(op.ReduceMax(halvings, keepdims=0), 0.0).to(size.dtype)
    power = loop(most, lambda k, x: op.Where(k.to(DOUBLE) < halvings, x @ x, x), series)
    return batch.restore(spoiled(invalid, power))
