"""Runs of rows that each have their own matrix, as the experts of a mixture do."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opferry.compat.modules import grouped_mm
from opferry.exporter.registry import capture_patch, primitive
from opferry.graph.builder import INT64, Traced, branch, constant, loop, op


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
    """An idle expert is skipped, since picking its matrix would copy it."""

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
def _grouped_mm(mat_a: Tensor, mat_b: Tensor, offs: Tensor | None = None, **options: Any) -> Any:
    is_plain = all(option is None for option in options.values())
    if offs is None or (mat_a.dim(), mat_b.dim()) != (2, 3) or not is_plain:
        return NotImplemented
    return _grouped_product(mat_a, mat_b, offs)
