"""Capture patches for torch-cluster's Python wrappers, which branch on the data."""

from typing import Any

import torch
from torch import Tensor

from opferry.compat.operators import assume
from opferry.exporter.integrations.point_operators import pointers, whole
from opferry.exporter.registry import capture_patch


def _clouds(
    x: Tensor, y: Tensor, batch_x: Tensor | None, batch_y: Tensor | None, batch_size: int | None
) -> list[Any]:
    points = [each.unsqueeze(1) if each.dim() == 1 else each for each in (x, y)]
    if batch_x is None or batch_y is None or (isinstance(batch_size, int) and batch_size == 1):
        # Given no pointers, the C++ aborts the process on an empty cloud.
        return [*points, whole(x), whole(y)]
    return [*points, *pointers(batch_size, batch_x, batch_y)]


@capture_patch("torch_cluster.fps")
def _fps(src: Tensor, batch: Tensor | None, ratio: Any, ptr: Any, **options: Any) -> Tensor:
    if not isinstance(ratio, Tensor):
        ratio = src.new_tensor(0.5 if ratio is None else ratio)
    if ptr is None:
        ptr = whole(src) if batch is None else pointers(options["batch_size"], batch)[0]
    elif isinstance(ptr, list):
        ptr = torch.tensor(ptr, device=src.device)
    return torch.ops.torch_cluster.fps(src, ptr, ratio, options["random_start"])


@capture_patch("torch_cluster.knn")
def _knn(k: int, cosine: bool, num_workers: int, **clouds: Any) -> Tensor:
    return torch.ops.torch_cluster.knn(*_clouds(**clouds), k, cosine, num_workers)


@capture_patch("torch_cluster.radius")
def _radius(r: float, max_num_neighbors: int, num_workers: int, **clouds: Any) -> Tensor:
    return torch.ops.torch_cluster.radius(*_clouds(**clouds), r, max_num_neighbors, num_workers)


@capture_patch("torch_cluster.nearest")
def _nearest(x: Tensor, y: Tensor, batch_x: Tensor | None, batch_y: Tensor | None) -> Tensor:
    # On the CPU the original calls SciPy, for what is a search for one neighbour.
    neighbours = torch.ops.torch_cluster.knn(*_clouds(y, x, batch_y, batch_x, None), 1, False, 1)[1]
    assume(neighbours.shape[0] == x.shape[0])
    return neighbours
