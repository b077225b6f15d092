"""Take the general path wherever PyTorch Geometric looks at its data to pick a quicker one."""

import sys
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from opferry.compat.patching import patched
from opferry.exporter.ops.scatter.extreme import group_count
from opferry.exporter.ops.scatter.segments import with_trailing_axes
from opferry.exporter.registry import capture_patch, during_capture


@during_capture
def _one_product_for_each_relation(model: torch.nn.Module, stack: ExitStack) -> None:
    backend = sys.modules.get("torch_geometric.backend")
    if backend:
        stack.enter_context(patched(backend, "use_segment_matmul", False))


@capture_patch("torch_geometric.utils.to_dense_batch")
def _to_dense_batch(
    x: Tensor, batch: Tensor | None, fill_value: Any, max_num_nodes: Any, batch_size: int | None
) -> tuple[Tensor, Tensor]:
    """Each cell reads its node: the original writes to slices whose bounds capture cannot prove."""
    if batch is None:
        batch = x.new_zeros(x.shape[0], dtype=torch.int64)
    graphs = group_count(batch) if batch_size is None else batch_size
    counts = batch.new_zeros(graphs).index_add(0, batch, torch.ones_like(batch))
    width = group_count(counts - 1) if max_num_nodes is None else max_num_nodes
    places = torch.arange(width, device=x.device)
    mask = places < counts[:, None]
    nodes = torch.where(mask, (counts.cumsum(0) - counts)[:, None] + places, 0)
    fill = torch.as_tensor(fill_value, dtype=x.dtype, device=x.device)
    return torch.where(with_trailing_axes(mask, x.dim() + 1), x[nodes], fill), mask
