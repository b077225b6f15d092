"""``searchsorted`` and ``bucketize``: all values take each step of a binary search together."""

from typing import Any

import torch
from torch import Tensor

from opferry.exporter.ops.order.axes import comparable, filled, flattened
from opferry.exporter.registry import aten, decomposition, primitive
from opferry.graph.builder import INT64, Traced, constant, loop, op


def bisect(rows: Traced, values: Traced, right: bool) -> Traced:
    """Where ``values`` belong in the last axis of ``rows``, which has the same rank."""
    rows, values = comparable(rows), comparable(values)
    # A finished search may point just past its row.
    spare = op.Concat(op.Shape(rows, end=-1), [1], axis=0)
    padded = op.Concat(rows, op.Expand(constant(0, rows.dtype), spare), axis=-1)

    def halve(_: Traced, start: Traced, width: Traced, widest: Traced) -> list[Traced]:
        half = width / 2
        probe = op.GatherElements(padded, start + half, axis=-1)
        # Negated, so that NaN goes to the end.
        beyond = (~(probe > values if right else probe >= values) & (width > 0)).to(INT64)
        return [start + beyond * (half + 1), (width - beyond) / 2, widest / 2]

    length = rows.size(-1)
    start, width = filled(values, 0), op.Expand(length, op.Shape(values))
    return loop(64, halve, start, width, length, proceed=lambda *state: state[-1] > 0)[0]


@primitive(
    "(Tensor rows, Tensor values, bool right) -> Tensor",
    lambda rows, values, right: values.new_empty(values.shape, dtype=torch.int64),
)
def _binary_search(rows: Traced, values: Traced, right: bool) -> Traced:
    found = bisect(rows, flattened(values) if rows.rank == 1 else values, right)
    return op.Reshape(found, op.Shape(values), allowzero=1)


@decomposition(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(rows: Tensor, values: Tensor | float, *, out_int32: bool, **how: Any) -> Tensor:
    dtype = torch.result_type(rows, values)
    if not isinstance(values, Tensor):
        values = rows.new_full((), values, dtype=dtype)
    if (sorter := how.get("sorter")) is not None:
        rows = rows.gather(-1, sorter)
    right = how["right"] or how.get("side") == "right"
    found = _binary_search(rows.to(dtype), values.to(dtype), right)
    return found.int() if out_int32 else found


@decomposition(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(values: Tensor | float, boundaries: Tensor, **options: bool) -> Tensor:
    return searchsorted(boundaries, values, **options)
