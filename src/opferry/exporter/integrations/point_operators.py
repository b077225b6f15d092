"""The operators that torch-cluster and pyg-lib have in common. PyTorch Geometric uses either.

Their C++ cannot run on tensors without data, so capture calls a stand-in with a shape function.
The export check, and a fallback node, still run the real operator.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opferry.compat.operators import OpOverload, assume
from opferry.exporter.ops.points.clouds import (
    farthest_points,
    nearest_neighbors,
    radius_neighbors,
    some_count,
)
from opferry.exporter.registry import REAL_NAMES, Unsupported, capture_patch, decomposition

#: The pointers of a batch of clouds, or none for a single cloud.
Bounds = Tensor | None


def _call(operator: OpOverload, *args: Any, **kwargs: object) -> Tensor:
    """The C++ trusts that a batch vector is as long as its cloud, so the two sizes are one."""
    clouds = 1 if len(args) < 4 or not isinstance(args[3], Tensor) else 2
    for points, bounds in zip(args[:clouds], args[clouds:], strict=False):
        if hasattr(bounds, "opferry_rows"):
            assume(points.shape[0] == bounds.opferry_rows)
    return operator(*args, **kwargs)


def _stand_in(
    real: str, arguments: str, shape: Callable[..., Any], rule: Callable[..., Tensor] | None = None
) -> None:
    package, name = real.split("::")
    qualified = f"opferry_{real}"
    tags = [torch.Tag.nondeterministic_seeded] if name == "fps" else []
    torch.library.define(qualified, f"({arguments}) -> Tensor", tags=tags)
    torch.library.register_fake(qualified, lambda x, *_: x.new_empty(shape(x), dtype=torch.int64))

    @torch.library.impl(qualified, "default")
    def run(*args: object) -> Tensor:
        if name == "fps" and args[-1]:
            # Its random start comes from C's generator, and the export check watches PyTorch's.
            torch.rand(())
        return getattr(getattr(torch.ops, package), name)(*args)

    operator = getattr(getattr(torch.ops, f"opferry_{package}"), name).default
    REAL_NAMES[operator] = real
    capture_patch(real)(functools.partial(_call, operator))
    if rule:
        decomposition(operator)(rule)


def whole(cloud: Tensor) -> Tensor:
    """The pointers of a single cloud."""
    return torch.arange(2, device=cloud.device) * cloud.shape[0]


def pointers(batch_size: int | None, *batches: Tensor) -> list[Tensor]:
    """For each sorted batch vector, where each example starts, and where the last one ends."""
    count: Any = batch_size
    if count is None:
        count = torch.cat([batches[0].new_zeros(1), *batches]).max().item() + 1
        assume(count >= 1)
    results = []
    for batch in batches:
        index = batch.long() + 1
        sizes = index.new_zeros(count + 1).scatter_add(0, index, torch.ones_like(index))
        results.append(sizes.cumsum(0))
    return results


def _points(x: Tensor) -> Tensor:
    rows = x.unsqueeze(1) if x.dim() == 1 else x.flatten(1)
    return rows if x.dtype == torch.float64 else rows.float()


def _clouds(x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None) -> list[Tensor]:
    if ptr_x is None or ptr_y is None:
        ptr_x, ptr_y = whole(x), whole(y)
    return [_points(x), _points(y), ptr_x.long(), ptr_y.long()]


def _fps(src: Tensor, ptr: Tensor, ratio: Tensor | float, random_start: bool) -> Tensor:
    sizes = ptr.long().diff()
    counts, starts = (sizes.float() * ratio).ceil().long(), torch.zeros_like(sizes)
    if random_start:
        starts = torch.minimum((torch.rand_like(sizes.float()) * sizes).long(), sizes - 1)
    return farthest_points(_points(src), ptr.long(), counts, starts)


def _knn(x: Tensor, y: Tensor, ptr_x: Bounds, ptr_y: Bounds, k: int, cosine: bool, _: int) -> Any:
    if cosine:
        raise Unsupported("the cosine distance has no kernel on a CPU to be checked against")
    return nearest_neighbors(*_clouds(x, y, ptr_x, ptr_y), k)


def _radius(x: Tensor, y: Tensor, ptr_x: Bounds, ptr_y: Bounds, *options: Any) -> Tensor:
    r, count, _, skip = (*options, False)[:4]
    return radius_neighbors(*_clouds(x, y, ptr_x, ptr_y), count, r, skip)


def _nearest(x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None) -> Tensor:
    queries, neighbours = nearest_neighbors(*_clouds(y, x, ptr_y, ptr_x), 1)
    return queries.new_zeros(x.shape[0]).scatter(0, queries, neighbours)


_CLOUDS = "Tensor x, Tensor y, Tensor? ptr_x, Tensor? ptr_y"
_KNN = f"{_CLOUDS}, SymInt k, bool cosine, int num_workers"
_RADIUS = f"{_CLOUDS}, float r, SymInt max_num_neighbors, int num_workers"
# The shapes of the results.
_samples, _pairs = (lambda x: [some_count()]), (lambda x: [2, some_count()])
_one_each = lambda x: x.shape[:1]  # noqa: E731
_GRID = "Tensor pos, Tensor size, Tensor? start, Tensor? end"
for _package, _ratio in (("torch_cluster", "Tensor"), ("pyg", "float")):
    _FPS = f"Tensor src, Tensor ptr, {_ratio} ratio, bool random_start"
    _stand_in(f"{_package}::fps", _FPS, _samples, _fps)
    _stand_in(f"{_package}::knn", _KNN, _pairs, _knn)
_stand_in("torch_cluster::radius", _RADIUS, _pairs, _radius)
_stand_in("torch_cluster::grid", _GRID, _one_each)
_stand_in("pyg::radius", f"{_RADIUS}, bool ignore_same_index", _pairs, _radius)
_stand_in("pyg::nearest", _CLOUDS, _one_each, _nearest)
_stand_in("pyg::grid_cluster", _GRID, _one_each)


@capture_patch("torch_geometric.index.index2ptr")
def _index2ptr(index: Tensor, size: int | None) -> Tensor:
    result: Any = pointers(size, index)[0]
    result = result if index.dtype == torch.int64 else result.int()
    result.opferry_rows = index.shape[0]
    return result


@capture_patch("torch_geometric.nn.pool._batch_to_ptr")
def _batch_to_ptr(batch: Tensor | None, batch_size: int | None) -> Tensor | None:
    return None if batch is None else _index2ptr(batch, batch_size)
