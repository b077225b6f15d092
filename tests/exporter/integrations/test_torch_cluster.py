"""Unedited models on the real torch-cluster."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from exporting import assert_matches, export

import opferry

cluster = pytest.importorskip("torch_cluster", reason="`make extensions` builds it")
fps, knn, radius = cluster.fps, cluster.knn, cluster.radius

pytestmark = pytest.mark.filterwarnings("ignore:.*(fall|fell)")


def cloud(n, examples):
    torch.manual_seed(n)
    return torch.rand(n, 3), torch.arange(n) * examples // n


def set_abstraction(pos, batch):
    """The first layer of PointNet++."""
    chosen = fps(pos, batch, ratio=0.25, random_start=False)
    row, col = radius(pos, pos[chosen], 0.4, batch, batch[chosen], max_num_neighbors=16)
    return chosen, row, col, pos[col] - pos[chosen][row]


def without_batches(pos, batch):
    centres = pos[fps(pos, random_start=False)]
    return (
        knn(pos, centres, 3),
        radius(pos[:, 0], centres[:, 0], 0.1),
        cluster.nearest(pos, centres),
    )


def graphs(pos, batch):
    return (
        cluster.knn_graph(pos, 2, batch),
        cluster.radius_graph(pos, 0.3, batch, loop=True, flow="target_to_source"),
        knn(pos, pos + 0.1, k=2, batch_x=batch, batch_y=batch, batch_size=4),
        cluster.grid_cluster(pos, torch.full((3,), 0.3)),
    )


def maybe_empty(pos, batch):
    few = pos[pos[:, 0] > 0.97]
    return knn(few, pos, 2), knn(pos, few, 2), radius(few, pos, 0.5), radius(pos, few, 0.5)


@pytest.mark.parametrize("function", [set_abstraction, without_batches, graphs, maybe_empty])
def test_matches_at_other_sizes_and_numbers_of_clouds(function):
    code = fps.__code__
    program = export(function, cloud(20, 2), [[0], [0]], fallback=True)
    assert fps.__code__ is code
    nodes = [node for node in program.model.graph if node.domain == "opferry.torch"]
    assert nodes and all(node.op_type.startswith("torch_cluster.") for node in nodes)
    for inputs in (cloud(20, 2), cloud(7, 1), cloud(1, 1), cloud(150, 4)):
        assert_matches(program(*inputs), function(*inputs))


@pytest.mark.parametrize("random_start", [True, False])
def test_the_export_check_accepts_it(random_start):
    def function(pos, batch):
        chosen = fps(pos, batch, ratio=0.25, random_start=random_start)
        row, col = radius(pos, pos[chosen], 0.4, batch, batch[chosen])
        return chosen, pos[col] - pos[chosen][row]

    pos, batch = cloud(40, 2)
    program = export(function, (pos, batch), [[0], [0]], fallback=True, check=True)
    draws = [program(pos, batch)[0] for _ in range(10)]
    assert all(batch[chosen].tolist() == [0] * 5 + [1] * 5 for chosen in draws)
    assert (len({tuple(chosen.tolist()) for chosen in draws}) > 1) == random_start


def test_without_the_fallback_the_operator_is_named():
    with pytest.raises(opferry.ExportError, match="torch_cluster::knn"):
        export(lambda x: knn(x, x, 2), [torch.rand(5, 3)])


def test_a_new_process_needs_only_to_import_the_package(tmp_path):
    pos, batch = cloud(40, 3)
    names = ["pos", "batch"]
    export(set_abstraction, (pos, batch), fallback=True, f=tmp_path / "m.onnx", input_names=names)
    np.savez(tmp_path / "feeds.npz", pos=pos.numpy(), batch=batch.numpy())
    script = """if True:
        import numpy as np, opferry, pytest
        with pytest.raises(RuntimeError, match="torch_cluster::fps .* Import the package"):
            opferry.InferenceSession("m.onnx", allow_torch=True)
        import torch_cluster
        session = opferry.InferenceSession("m.onnx", allow_torch=True)
        np.savez("results.npz", *session.run(None, dict(np.load("feeds.npz"))))
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300, cwd=tmp_path)
    results = map(torch.from_numpy, np.load(tmp_path / "results.npz").values())
    assert_matches(results, set_abstraction(pos, batch))
