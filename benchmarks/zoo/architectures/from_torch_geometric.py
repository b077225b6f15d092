import torch
from catalogue import Case, entry
from torch_geometric import nn


def graph(nodes, edges):
    return torch.randn(nodes, 6), torch.randint(nodes, (2, edges))


def membership(nodes, graphs):
    return torch.arange(nodes) * graphs // nodes


def on_nodes(net):
    return Case(net, graph(9, 20), graph(14, 45))


def on_graphs(net, call):
    return Case(net, (*graph(9, 20), membership(9, 2)), (*graph(14, 45), membership(14, 3)), call)


@entry("graphs")
def gcn():
    """GCN: One pass over a graph."""
    return on_nodes(nn.GCN(6, 8, 2))


@entry("graphs")
def gat_v2():
    """GATv2: One pass over a graph."""
    return on_nodes(nn.GAT(6, 8, 1, v2=True, heads=2))


@entry("graphs")
def graph_sage():
    """GraphSAGE: One pass, with max aggregation and an LSTM over the layers."""
    return on_nodes(nn.GraphSAGE(6, 8, 2, aggr="max", jk="lstm"))


@entry("graphs")
def pna():
    """PNA: One pass over a graph."""
    aggregators, scalers = ["mean", "min", "max", "std"], ["identity", "amplification"]
    degrees = torch.tensor([1, 3, 4, 2])
    return on_nodes(nn.PNA(6, 8, 1, aggregators=aggregators, scalers=scalers, deg=degrees))


@entry("graphs")
def rgcn():
    """R-GCN: One layer, with three relations."""

    def inputs(nodes, edges):
        return *graph(nodes, edges), torch.randint(3, (edges,))

    return Case(nn.RGCNConv(6, 8, 3), inputs(9, 20), inputs(14, 45))


@entry("graphs")
def gin_with_set2set():
    """GIN with Set2Set: One pass over a batch of graphs."""
    net = torch.nn.ModuleList([nn.GIN(6, 8, 1), nn.Set2Set(8, 2)])
    return on_graphs(net, lambda net, x, edges, batch: net[1](net[0](x, edges), batch))


@entry("graphs")
def top_k_pooling():
    """TopKPooling: One pooling of a batch of graphs."""
    return on_graphs(nn.TopKPooling(6), lambda net, x, edges, batch: net(x, edges, batch=batch)[:2])


@entry("graphs")
def gps():
    """GraphGPS: One layer over a batch of graphs."""
    return on_graphs(nn.GPSConv(6, nn.GraphConv(6, 6), heads=2), lambda net, *inputs: net(*inputs))


@entry("molecules")
def schnet_forces():
    """SchNet: Energies, and forces as their gradient, over all pairs of atoms."""

    def all_pairs(positions, batch):
        others = ~torch.eye(batch.shape[0], dtype=torch.bool)
        edges = ((batch[:, None] == batch) & others).nonzero().T
        return edges, (positions[edges[0]] - positions[edges[1]]).norm(dim=-1)

    def energy_and_forces(net, elements, positions, batch):
        with torch.enable_grad():
            positions = positions.detach().requires_grad_()
            energy = net(elements, positions, batch)
            return energy, -torch.autograd.grad(energy.sum(), positions)[0]

    def inputs(atoms, molecules):
        return torch.randint(1, 9, (atoms,)), torch.randn(atoms, 3), membership(atoms, molecules)

    net = nn.SchNet(8, 8, 1, 6, interaction_graph=all_pairs)
    return Case(net, inputs(7, 2), inputs(12, 3), energy_and_forces)
