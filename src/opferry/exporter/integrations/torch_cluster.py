"""Capture patches for torch-cluster, whose operators become fallback nodes under their own names.

Its C++ cannot run on tensors without data, and its Python wrappers branch on the data.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opferry.compat.operators import assume
from opferry.exporter.registry import REAL_NAMES, capture_patch


def _define(name: str, arguments: str, shape: Callable[..., Any], tags: Any = ()) -> None:
    """Define an operator like torch-cluster's, that has a shape function too."""
    qualified = f"opferry_torch_cluster::{name}"
    torch.library.define(qualified, f"({arguments}) -> Tensor", tags=tags)
    torch.library.register_fake(qualified, lambda x, *_: x.new_empty(shape(x), dtype=torch.int64))

    @torch.library.impl(qualified, "default")
    def run(*args: Any) -> Tensor:
        if name == "fps" and args[-1]:
            # Its random start comes from C's generator, and the export check watches PyTorch's.
            torch.rand(())
        return getattr(torch.ops.torch_cluster, name)(*args)

    operator = getattr(torch.ops.opferry_torch_cluster, name).default
    REAL_NAMES[operator] = f"torch_cluster::{name}"
    capture_patch(f"torch_cluster::{name}")(operator)


def _some() -> torch.SymInt:
    return torch.library.get_ctx().new_dynamic_size()


_CLOUDS = "Tensor x, Tensor y, Tensor? ptr_x, Tensor? ptr_y"
_define(
    "fps",
    "Tensor src, Tensor ptr, Tensor ratio, bool random_start",
    lambda x: [_some()],
    torch.Tag.nondeterministic_seeded,
)
_define("knn", f"{_CLOUDS}, int k, bool cosine, int num_workers", lambda x: [2, _some()])
_define(
    "radius", f"{_CLOUDS}, float r, int max_num_neighbors, int num_workers", lambda x: [2, _some()]
)
_define("grid", "Tensor pos, Tensor size, Tensor? start, Tensor? end", lambda x: [x.shape[0]])


def _pointers(batch_size: int | None, *batches: Tensor) -> list[Tensor]:
    """For each sorted batch vector, where each example starts, and where the last one ends."""
    count: Any = batch_size
    if count is None:
        count = torch.cat([batches[0].new_zeros(1), *batches]).max().item() + 1
        assume(count >= 1)
    pointers = []
    for batch in batches:
        index = batch.long() + 1
        sizes = index.new_zeros(count + 1).scatter_add(0, index, torch.ones_like(index))
        pointers.append(sizes.cumsum(0))
    return pointers


def _whole(cloud: Tensor) -> Tensor:
    return torch.arange(2, device=cloud.device) * cloud.shape[0]


def _clouds(x: Tensor, y: Tensor, batch_x: Any, batch_y: Any, batch_size: int | None) -> list[Any]:
    points = [each.unsqueeze(1) if each.dim() == 1 else each for each in (x, y)]
    if batch_x is None or batch_y is None or (isinstance(batch_size, int) and batch_size == 1):
        # Given no pointers, the C++ aborts the process on an empty cloud.
        return [*points, _whole(x), _whole(y)]
    return [*points, *_pointers(batch_size, batch_x, batch_y)]


@capture_patch("torch_cluster.fps")
def _fps(
    src: Tensor, batch: Any, ratio: Any, random_start: bool, batch_size: int | None, ptr: Any
) -> Tensor:
    if not isinstance(ratio, Tensor):
        ratio = src.new_tensor(0.5 if ratio is None else ratio)
    if ptr is None and batch is not None:
        (ptr,) = _pointers(batch_size, batch)
    elif ptr is None:
        ptr = _whole(src)
    elif isinstance(ptr, list):
        ptr = torch.tensor(ptr, device=src.device)
    return torch.ops.torch_cluster.fps(src, ptr, ratio, random_start)


@capture_patch("torch_cluster.knn")
def _knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Any,
    batch_y: Any,
    cosine: bool,
    num_workers: int,
    batch_size: int | None,
) -> Tensor:
    clouds = _clouds(x, y, batch_x, batch_y, batch_size)
    return torch.ops.torch_cluster.knn(*clouds, k, cosine, num_workers)


@capture_patch("torch_cluster.radius")
def _radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Any,
    batch_y: Any,
    max_num_neighbors: int,
    num_workers: int,
    batch_size: int | None,
) -> Tensor:
    clouds = _clouds(x, y, batch_x, batch_y, batch_size)
    return torch.ops.torch_cluster.radius(*clouds, r, max_num_neighbors, num_workers)


@capture_patch("torch_cluster.nearest")
def _nearest(x: Tensor, y: Tensor, batch_x: Any, batch_y: Any) -> Tensor:
    # On the CPU the original calls SciPy, for what is a search for one neighbour.
    neighbours = _knn(y, x, 1, batch_y, batch_x, False, 1, None)[1]
    assume(neighbours.shape[0] == x.shape[0])
    return neighbours
