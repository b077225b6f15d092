"""The matrix exponential, by scaling and squaring."""

import math

import torch

from opferry.exporter.ops.linalg.stacks import Batch, identities, not_finite, spoiled, steps
from opferry.exporter.registry import translation
from opferry.graph.builder import DOUBLE, Traced, constant, loop, op

aten = torch.ops.aten

_TERMS = 18  # For a norm of at most 1, the rest of Taylor's series is below 1e-17.
_MAX_HALVINGS = 1060.0  # Enough for any finite matrix, even if its norm overflows.


@translation(aten.linalg_matrix_exp.default)
def matrix_exp(matrices: Traced) -> Traced:
    batch, size = Batch(matrices), matrices.size(-1)
    invalid = not_finite(batch.stack)
    a = op.Where(invalid, 0.0, batch.stack)
    norm = op.Max(op.ReduceMax(op.ReduceL1(a, [1]), [2]), 1.0)
    halvings = op.Min(op.Ceil(op.Log(norm) / math.log(2)), _MAX_HALVINGS)
    small = a * op.Pow(constant(0.5), halvings)
    one = identities(a, size, size)
    series = loop(
        steps(_TERMS, a), lambda k, tail: one + small @ tail / (_TERMS - k).to(DOUBLE), one
    )
    most = op.Max(op.ReduceMax(halvings, keepdims=0), 0.0).to(size.dtype)
    power = loop(most, lambda k, x: op.Where(k.to(DOUBLE) < halvings, x @ x, x), series)
    return batch.restore(spoiled(invalid, power))
