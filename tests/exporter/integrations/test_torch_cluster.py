"""Unedited models on the real torch-cluster, as standard nodes and as native ones."""

import functools
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import torch_geometric
from exporting import assert_matches, export, native_runner, plain_runner
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric import nn

import opferry

cluster = pytest.importorskip("torch_cluster", reason="`make extensions` builds it")
fps, knn, radius = cluster.fps, cluster.knn, cluster.radius

pytestmark = pytest.mark.filterwarnings("ignore:.*(fall|fell)")
both_routes = pytest.mark.parametrize("native", [False, True], ids=["standard", "native"])


def cloud(n, examples):
    torch.manual_seed(n)
    return torch.rand(n, 3), torch.arange(n) * examples // n


def runner(native, *case):
    return native_runner(*case) if native else plain_runner(export(*case))


def set_abstraction(pos, batch):
    """The first layer of PointNet++."""
    chosen = fps(pos, batch, ratio=0.25, random_start=False)
    row, col = radius(pos, pos[chosen], 0.4, batch, batch[chosen], max_num_neighbors=16)
    return chosen, row, col, pos[col] - pos[chosen][row]


def without_batches(pos, batch):
    centres = pos[fps(pos, random_start=False)]
    return radius(pos[:, 0], centres[:, 0], 0.1), cluster.nearest(pos, centres)


def graphs(pos, batch):
    return (
        cluster.knn_graph(pos, 2, batch, batch_size=4),
        cluster.radius_graph(pos, 0.3, batch, loop=True, flow="target_to_source"),
    )


def maybe_empty(pos, batch):
    few = pos[pos[:, 0] > 0.97]
    return knn(few, pos, 2), radius(pos, few, 0.5)


@both_routes
@pytest.mark.parametrize(
    "function",
    [
        set_abstraction,
        *(pytest.param(f, marks=pytest.mark.slow) for f in (without_batches, graphs, maybe_empty)),
    ],
)
def test_matches_at_other_sizes_and_numbers_of_clouds(function, native):
    code = fps.__code__
    run = runner(native, function, cloud(20, 2), [[0], [0]])
    assert fps.__code__ is code
    for inputs in (cloud(20, 2), cloud(7, 1), cloud(1, 1), cloud(150, 4), cloud(1500, 1)):
        assert_matches(run(*inputs), function(*inputs))


def searches(x, batch):
    y, batch_y = x[::2] + 0.125, batch[::2].clone()
    return knn(x, y, 7, batch, batch_y), radius(x, y, 0.5 * x.shape[1] ** 0.5, batch, batch_y, 9)


@functools.cache
def exported_searches(route, width, dtype):
    case = searches, [torch.ones(20, width, dtype=dtype), torch.arange(20) // 10], [[0], [0]]
    if route != "twin":
        return runner(route == "native", *case)
    program = export(*case, native=True, input_names=["x", "batch"])
    run = opferry.Evaluator(program).run
    return lambda x, batch: map(
        torch.from_numpy, run(None, {"x": x.numpy(), "batch": batch.numpy()})
    )


@pytest.mark.slow
@pytest.mark.parametrize("route", ["standard", "native", "twin"])
@pytest.mark.parametrize(
    ("width", "dtype"),
    [
        (3, torch.float32),
        pytest.param(10, torch.float32, marks=pytest.mark.slow),
        pytest.param(2, torch.float64, marks=pytest.mark.slow),
    ],
)
@settings(max_examples=25)
@given(seed=st.integers(0, 2**32), size=st.integers(3, 400), steps=st.sampled_from([0, 4, 16]))
def test_the_same_neighbours_are_kept_among_ties_and_beyond_the_limit(
    route, width, dtype, seed, size, steps
):
    torch.manual_seed(seed)
    x = torch.rand(size, width, dtype=dtype)
    x = ((x * steps).round() / steps if steps else x) + 100 * (seed % 3 == 0)
    batch = torch.randint(3, (size,)).sort().values
    assert_matches(exported_searches(route, width, dtype)(x, batch), searches(x, batch))


@pytest.mark.slow
@both_routes
def test_a_random_start_stays_random_and_passes_the_check(native):
    def function(pos, batch):
        return pos[fps(pos, batch, ratio=0.25)], fps(pos, batch, ratio=0.25)

    pos, batch = cloud(40, 2)
    program = export(function, (pos, batch), [[0], [0]], native=native, check=True)
    draws = [program(pos, batch)[1] for _ in range(300)]
    assert all(batch[chosen].tolist() == [0] * 5 + [1] * 5 for chosen in draws)
    assert {int(first) for chosen in draws for first in chosen[::5]} == set(range(40))


@pytest.fixture
def pyg_lib(monkeypatch):
    """PyG 2.8 calls pyg-lib, which is not on PyPI. Its kernels are torch-cluster's, moved there."""
    if torch_geometric.typing.WITH_KNN:
        yield
        return
    real = torch.ops.torch_cluster

    def within(x, y, ptr_x, ptr_y, r, count, workers, skip):
        pairs = real.radius(x, y, ptr_x, ptr_y, r, count + skip, workers)
        pairs = pairs[:, pairs[0] != pairs[1]] if skip else pairs
        return pairs[
            :, torch.arange(pairs.shape[1]) - torch.searchsorted(pairs[0], pairs[0]) < count
        ]

    clouds = "Tensor x, Tensor y, Tensor? ptr_x, Tensor? ptr_y"
    library = torch.library.Library("pyg", "FRAGMENT")
    for name, arguments, kernel in (
        ("knn", f"{clouds}, int k, bool cosine, int num_workers", real.knn),
        (
            "radius",
            f"{clouds}, float r, int count, int num_workers, bool ignore_same_index",
            within,
        ),
        (
            "fps",
            "Tensor src, Tensor ptr, float ratio, bool random_start",
            lambda x, ptr, ratio, start: real.fps(x, ptr, torch.tensor(ratio), start),
        ),
    ):
        library.define(f"{name}({arguments}) -> Tensor")
        library.impl(name, kernel, "CPU")
        monkeypatch.setattr(torch_geometric.typing, f"WITH_{name.upper()}", True)
    yield
    library._destroy()


class PointNet2(torch.nn.Module):
    def __init__(self):
        super().__init__()
        widths = ([3, 16, 16], [19, 16, 16])
        self.layers = torch.nn.ModuleList(
            nn.PointNetConv(nn.MLP(each), add_self_loops=False) for each in widths
        )

    def forward(self, pos, batch):
        x, given = None, (pos, batch)
        for layer, r in zip(self.layers, (0.3, 0.5), strict=True):
            chosen = nn.fps(pos, batch, 0.5, random_start=False)
            row, col = nn.radius(pos, pos[chosen], r, batch, batch[chosen], max_num_neighbors=8)
            x = layer((x, None), (pos, pos[chosen]), torch.stack([col, row]))
            pos, batch = pos[chosen], batch[chosen]
        return nn.global_max_pool(x, batch), nn.knn_interpolate(x, pos, given[0], batch, given[1])


class DGCNN(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.DynamicEdgeConv(nn.MLP([6, 16, 16]), 5)
        self.second = nn.DynamicEdgeConv(nn.MLP([32, 8]), 5)

    def forward(self, pos, batch):
        return nn.global_max_pool(self.second(self.first(pos, batch), batch), batch)


class Graphs(torch.nn.Module):
    def forward(self, pos, batch):
        return nn.radius_graph(pos, 0.4, batch, max_num_neighbors=6), nn.knn_graph(pos, 3)


@pytest.mark.parametrize("native", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize(
    "network", [DGCNN, *(pytest.param(n, marks=pytest.mark.slow) for n in (PointNet2, Graphs))]
)
def test_networks_of_pytorch_geometric(network, native, pyg_lib):
    example, model = cloud(60, 2), network().eval()
    program = export(model, example, [[0], [0]], native=native, check=True)
    run = program if native else plain_runner(program)
    for inputs in (cloud(300, 3), cloud(17, 1)):
        assert_matches(run(*inputs), model(*inputs))


@pytest.mark.slow
def test_standard_nodes_search_16000_points_in_little_memory(tmp_path):
    def function(pos, batch):
        return *set_abstraction(pos * 3, batch)[:3], knn(pos, pos, 16)

    pos, batch = cloud(16_000, 1)
    program = export(function, cloud(20, 2), [[0], [0]], input_names=["pos", "batch"])
    onnx.save(program.model_proto, tmp_path / "m.onnx")
    np.savez(tmp_path / "feeds.npz", pos=pos.numpy(), batch=batch.numpy())
    script = """if True:
        import re, numpy as np, onnxruntime
        session = onnxruntime.InferenceSession("m.onnx")
        np.savez("results.npz", *session.run(None, dict(np.load("feeds.npz"))))
        print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    """
    peak = int(subprocess.check_output([sys.executable, "-c", script], timeout=300, cwd=tmp_path))
    assert peak < 300 * 1024  # KiB. The table of all distances alone would take 1 GB.
    results = map(torch.from_numpy, np.load(tmp_path / "results.npz").values())
    assert_matches(results, function(pos, batch))


def voxels(pos):
    return cluster.grid_cluster(pos, torch.full((3,), 0.3))


def test_without_the_fallback_the_operator_is_named():
    with pytest.raises(opferry.ExportError, match="torch_cluster::grid"):
        export(voxels, [torch.rand(5, 3)])


def test_a_fallback_node_needs_only_the_package_to_be_imported(tmp_path):
    pos, _ = cloud(40, 3)
    export(voxels, [pos], fallback=True, f=tmp_path / "m.onnx", input_names=["pos"])
    np.savez(tmp_path / "feeds.npz", pos=pos.numpy())
    script = """if True:
        import numpy as np, opferry, pytest
        with pytest.raises(RuntimeError, match="torch_cluster::grid .* Import the package"):
            opferry.InferenceSession("m.onnx", allow_torch=True)
        import torch_cluster
        session = opferry.InferenceSession("m.onnx", allow_torch=True)
        np.savez("results.npz", *session.run(None, dict(np.load("feeds.npz"))))
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300, cwd=tmp_path)
    results = map(torch.from_numpy, np.load(tmp_path / "results.npz").values())
    assert_matches(results, voxels(pos))
