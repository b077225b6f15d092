"""PyTorch Geometric's layers, unedited, with any number of nodes and edges."""

import pytest
import torch
from exporting import assert_exports

geometric = pytest.importorskip("torch_geometric", reason="it comes with the test extra")
nn = geometric.nn
Linear = torch.nn.Linear


def plain(layer):
    return layer, lambda x, edges, batch: layer(x, edges)


def with_edge_features(layer):
    return layer, lambda x, edges, batch: layer(x, edges, x[edges[0]] - x[edges[1]])


def with_edge_weights(layer):
    return layer, lambda x, edges, batch: layer(x, edges, x[edges[0], 0].abs())


def by_graph(layer):
    return layer, lambda x, edges, batch: layer(x, batch)


def global_pools():
    pools = (nn.global_add_pool, nn.global_mean_pool, nn.global_max_pool)
    return None, lambda x, edges, batch: [pool(x, batch) for pool in pools]


def by_relation(layer):
    return layer, lambda x, edges, batch: layer(x, edges, edges[0] % 2)


def top_nodes(layer):
    return layer, lambda x, edges, batch: layer(x, edges, batch=batch)[:2]


def utilities():
    def call(x, edges, batch):
        return (
            geometric.utils.to_dense_batch(x, batch),
            geometric.utils.to_dense_batch(x, batch, fill_value=-1.0, max_num_nodes=3),
            geometric.utils.to_undirected(edges, num_nodes=x.shape[0]),
            geometric.utils.degree(edges[0]),
        )

    return None, call


COMMON = {
    "GCNConv": lambda: plain(nn.GCNConv(4, 3)),
    "SAGEConv": lambda: plain(nn.SAGEConv(4, 3, aggr=["mean", "max"])),
    "GATConv": lambda: plain(nn.GATConv(4, 3, heads=2)),
    "global pools": global_pools,
}
OTHERS = {
    "GCNConv with weights": lambda: with_edge_weights(nn.GCNConv(4, 3)),
    "GATConv with edge features": lambda: with_edge_features(nn.GATConv(4, 3, edge_dim=4)),
    "GATConv without loops": lambda: plain(nn.GATConv(4, 3, add_self_loops=False)),
    "GATv2Conv": lambda: plain(nn.GATv2Conv(4, 3, heads=2)),
    "GINConv": lambda: plain(nn.GINConv(Linear(4, 3))),
    "GINEConv": lambda: with_edge_features(nn.GINEConv(Linear(4, 3))),
    "GraphConv": lambda: with_edge_weights(nn.GraphConv(4, 3)),
    "EdgeConv": lambda: plain(nn.EdgeConv(Linear(8, 3))),
    "TransformerConv": lambda: with_edge_features(nn.TransformerConv(4, 3, 2, edge_dim=4)),
    "ChebConv": lambda: plain(nn.ChebConv(4, 3, K=3)),
    "SGConv": lambda: plain(nn.SGConv(4, 3, K=2)),
    "TAGConv": lambda: plain(nn.TAGConv(4, 3, K=2)),
    "APPNP": lambda: plain(nn.APPNP(2, 0.1)),
    "GatedGraphConv": lambda: plain(nn.GatedGraphConv(4, 2)),
    "ResGatedGraphConv": lambda: plain(nn.ResGatedGraphConv(4, 3)),
    "GENConv": lambda: plain(nn.GENConv(4, 4)),
    "NNConv": lambda: with_edge_features(nn.NNConv(4, 3, Linear(4, 12))),
    "PNAConv": lambda: plain(
        nn.PNAConv(4, 4, ["mean", "min", "max", "std"], ["amplification"], torch.tensor([1, 3, 2]))
    ),
    "RGCNConv": lambda: by_relation(nn.RGCNConv(4, 3, 2)),
    "TopKPooling": lambda: top_nodes(nn.TopKPooling(4)),
    "utilities": utilities,
    "InstanceNorm": lambda: by_graph(nn.InstanceNorm(4)),
    "GraphNorm": lambda: by_graph(nn.GraphNorm(4)),
    "LayerNorm": lambda: by_graph(nn.LayerNorm(4)),
    "AttentionalAggregation": lambda: by_graph(nn.AttentionalAggregation(Linear(4, 1))),
}


class Network(torch.nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x, edges, batch):
        return self.call(x, edges, batch)


def graphs(n, generator):
    """With loops, repeated edges, lone nodes, and no edge at all for one node."""
    edges = torch.randint(n, (2, 3 * n - 3), generator=generator)
    batch = torch.randint(n // 4 + 1, (n,), generator=generator).sort().values
    return torch.randn(n, 4, generator=generator), edges, batch


def assert_layer_exports(make):
    torch.manual_seed(0)
    assert_exports(Network(*make()).eval(), graphs, threads=2, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "name", [*COMMON, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
)
def test_layer(name):
    assert_layer_exports((COMMON | OTHERS)[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", [*COMMON, "GATv2Conv", "EdgeConv", "TransformerConv"])
def test_layer_without_torch_scatter(name, monkeypatch):
    monkeypatch.setattr(geometric.typing, "WITH_TORCH_SCATTER", False)
    assert_layer_exports((COMMON | OTHERS)[name])
