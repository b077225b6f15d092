"""The native kernels on what the exporters really write."""

import io

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from native_cases import awkward_values, session
from torch_geometric.nn import GCNConv, SAGEConv

import opferry

ANY = torch.export.Dim.DYNAMIC
FEATURES = 8


class Network(torch.nn.Module):
    def __init__(self, *parts):
        super().__init__()
        self.parts = parts
        self.layers = torch.nn.ModuleList(p for p in parts if isinstance(p, torch.nn.Module))
        self.eval()

    def forward(self, x, edges):
        results = [part(x, edges) for part in self.parts]
        return tuple(r for each in results for r in (each if isinstance(each, tuple) else [each]))


def graph(nodes=11, edges=40, awkward=False):
    rng = np.random.default_rng(nodes)
    shape = (nodes, FEATURES)
    x = awkward_values(rng, shape, np.float32) if awkward else rng.standard_normal(shape, "f")
    return torch.from_numpy(x), torch.from_numpy(rng.integers(nodes, size=(2, edges)))


def stock(network):
    program = torch.onnx.export(network, graph(), dynamic_shapes=({0: ANY}, {1: ANY}))
    return opferry.use_native_kernels(program)


def torchscript(network):
    file, axes = io.BytesIO(), {"x": {0: "nodes"}, "edges": {1: "count"}}
    options = {"input_names": list(axes), "dynamic_axes": axes, "opset_version": 18}
    torch.onnx.export(network, graph(), file, dynamo=False, **options)
    return opferry.use_native_kernels(file.getvalue())


def native(network):
    shapes = ({0: ANY}, {1: ANY})
    return opferry.export(network, graph(), dynamic_shapes=shapes, native=True).model_proto


def afterwards(network):
    program = opferry.export(network, graph(), dynamic_shapes=({0: ANY}, {1: ANY}), check=False)
    return opferry.use_native_kernels(program)


def assert_matches_eager(model, network, *inputs):
    onnx.checker.check_model(model, full_check=True)
    for x, edges in inputs:
        feeds = {"x": x.numpy(), "edges": edges.numpy()}
        feeds = {each.name: feeds[each.name] for each in model.graph.input}
        with torch.no_grad():
            expected = network(x, edges)
        for runner in (session(model, threads=2), opferry.Evaluator(model)):
            with np.errstate(all="ignore"):
                results = runner.run(None, feeds)
            for result, reference in zip(results, expected, strict=True):
                rtol = 1e-3 if result.dtype == np.float16 else 1e-4
                np.testing.assert_allclose(result, reference.numpy(), rtol, 1e-5, strict=True)


def nodes_of(model, op_type, domain="opferry"):
    return [node for node in model.graph.node if (node.domain, node.op_type) == (domain, op_type)]


def fused_gathers(model, op_type="Scatter"):
    return sum(any(node.input[4:5]) for node in nodes_of(model, op_type))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("export", [stock, torchscript, native, afterwards])
def test_graph_layers(export):
    torch.manual_seed(0)
    layers = [SAGEConv(FEATURES, 4), GCNConv(FEATURES, 4)]
    if export is not torchscript:  # Its maximum is wrong before any rewrite.
        layers.append(SAGEConv(FEATURES, 4, aggr="max"))
    network = Network(*layers)
    model = export(network)
    assert_matches_eager(model, network, graph(2, 3), graph(50, 30), graph(300, 9000))
    assert not nodes_of(model, "ScatterElements", "")
    assert fused_gathers(model) == len(layers)


def expanded(edges):
    return edges[1, :, None].expand(-1, FEATURES)


@pytest.mark.parametrize("export", [stock, native])
def test_pytorch_scatters(export):
    network = Network(
        lambda x, edges: x.index_add(0, edges[1], x[edges[0]]),
        lambda x, edges: x.scatter_add(0, expanded(edges), x.index_select(0, edges[0])),
        lambda x, edges: x.scatter_reduce(0, expanded(edges), x[edges[0]], "amin"),
        lambda x, e: x.scatter_reduce(0, expanded(e), x[e[0]], "sum", include_self=False),
    )
    model = export(network)
    assert_matches_eager(model, network, graph(30, 20), graph(300, 9000))
    assert fused_gathers(model) == 4


def test_scatter_reduce_keeps_the_nans_and_means_of_pytorch():
    def reduction(name, include_self, dtype=torch.float32):
        def part(x, edges):
            x = x if dtype.is_floating_point else x.nan_to_num(0).clamp(-9, 9).to(dtype)
            index = expanded(edges)[:, :5]  # Smaller than the source.
            return x.scatter_reduce(0, index, x[edges[0]], name, include_self=include_self)

        return part

    parts = [reduction(name, own) for name in ("amax", "amin", "mean") for own in (True, False)]
    network = Network(*parts, reduction("mean", True, torch.int64))
    model = native(network)
    assert len(nodes_of(model, "Scatter")) == 7
    assert_matches_eager(model, network, graph(30, 50, awkward=True), graph(3, 0))


@pytest.mark.filterwarnings("ignore:index_reduce")
def test_scatters_that_the_standard_export_mends_stay_mended():
    network = Network(
        lambda x, e: x.index_reduce(0, e[1], x[e[0]], "amax"),
        lambda x, e: x.half().scatter_reduce(0, expanded(e), x.half()[e[0]], "amin"),
        lambda x, e: x.index_put((e[1], e[0] % FEATURES), x[e[0], 0], accumulate=True),
    )
    model = native(network)
    assert len(nodes_of(model, "Scatter")) == 3
    assert_matches_eager(model, network, graph(30, 50, awkward=True))


def test_sums_and_means_of_torch_scatter():
    torch_scatter = pytest.importorskip("torch_scatter", reason="make extensions builds it")
    network = Network(
        lambda x, e: torch_scatter.scatter_sum(x[e[0]] * x[e[1], :1], e[1], 0, dim_size=x.shape[0]),
        lambda x, e: torch_scatter.scatter_mean(x[e[1]], e[0], 0, dim_size=x.shape[0]),
    )
    model = native(network)
    assert not nodes_of(model, "ScatterElements", "")
    assert fused_gathers(model) == 2
    assert_matches_eager(model, network, graph(30, 50), graph(3, 1))


def test_real_torch_scatter():
    torch_scatter = pytest.importorskip("torch_scatter", reason="make extensions builds it")
    network = Network(
        lambda x, e: torch_scatter.scatter_max(x[e[0]], e[1], 0, dim_size=x.shape[0]),
        lambda x, e: torch_scatter.scatter_min(x[e[0]], expanded(e), 0),
        lambda x, e: torch_scatter.scatter_max(x[e[0]], e[1], 0, out=x.clone()),
        lambda x, e: torch_scatter.scatter_max(x[e[0]].T.half(), e[1]),
        lambda x, e: torch_scatter.scatter_min(e[0].to(torch.int8), e[1]),
    )
    model = native(network)
    assert len(nodes_of(model, "ScatterWithArg")) == 5
    assert fused_gathers(model, "ScatterWithArg") >= 3
    assert not nodes_of(model, "GatherND", "")
    assert_matches_eager(model, network, graph(30, 50, awkward=True), graph(3, 1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("export", [stock, torchscript, native, afterwards])
def test_variances_are_accurate_on_offset_data(export):
    network = Network(
        lambda x, _: x.var(0),
        lambda x, _: x.std(1, correction=0, keepdim=True),
        lambda x, _: torch.var_mean(x, correction=2)[0],
    )
    model = export(network)
    kinds = [node.op_type for node in ir.from_proto(model).graph.all_nodes()]
    assert kinds.count("Variance") >= 3 and "ReduceMean" not in kinds  # A guard has one a side.
    x, edges = graph(100_000)
    assert_matches_eager(model, network, graph(), (x + 1e4, edges))


def test_variance_in_other_types_and_with_its_mean():
    network = Network(
        lambda x, _: torch.std_mean(x.double(), (0, -1), keepdim=True),
        lambda x, _: torch.var_mean(x.half(), -1),
        lambda x, _: x[0, 0].var(0, correction=0),
        lambda x, _: x.var(0, correction=0.1),
    )
    assert_matches_eager(native(network), network, graph(), graph(2))
