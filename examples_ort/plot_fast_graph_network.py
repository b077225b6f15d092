"""
My graph network is slower in ONNX Runtime than in PyTorch
==========================================================

A graph network sends a message along each edge and reduces the messages at each node. Exported
as it is, that runs several times slower than eager PyTorch. With ``native=True`` the same
unedited layer runs several times faster.
"""

# %%
# The stock export
# ----------------
# The layer is PyTorch Geometric's GraphSAGE. Each node takes the maximum of its neighbours'
# features.

import warnings

import numpy as np
import onnxruntime
import torch

import opferry
from opferry import gallery

with warnings.catch_warnings(action="ignore"):  # It uses deprecated parts of PyTorch.
    from torch_geometric.nn import SAGEConv

FEATURES = 64
torch.manual_seed(0)
layer = SAGEConv(FEATURES, FEATURES, aggr="max").eval().requires_grad_(False)


def random_graph(edges):
    nodes = edges // 20
    return torch.randn(nodes, FEATURES), torch.randint(nodes, (2, edges))


example = random_graph(100)
shapes = ({0: "nodes"}, {1: "edges"})
stock = torch.onnx.export(layer, example, dynamic_shapes=shapes, verbose=False)

# %%
# The native export
# -----------------
# On the left, ``Gather`` copies a row of features for each edge, ``Expand`` repeats the edge's
# target for each feature, and ``ScatterElements`` then walks over both one element at a time. On
# the right, one ``opferry::Scatter`` reads the rows where they lie, so no tensor of edges times
# features is ever built.

native = opferry.export(layer, example, dynamic_shapes=shapes, native=True)
gallery.draw_graphs(
    {"torch.onnx.export": stock, "opferry.export, native=True": native}, title="SAGEConv"
)

# %%
# The same numbers
# ----------------
# The native file needs the operator library, which :class:`opferry.InferenceSession` loads. The
# reference is the layer's formula in NumPy, on a graph of another size than the example.

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
stock_session = onnxruntime.InferenceSession(stock.model_proto.SerializeToString(), options)
native_session = opferry.InferenceSession(native, options)

x, edge_index = (tensor.numpy() for tensor in random_graph(2000))
sources, targets = edge_index
largest = np.zeros(x.shape)
for node in np.unique(targets):
    largest[node] = x[sources[targets == node]].max(axis=0)
weights = {name: tensor.numpy() for name, tensor in layer.state_dict().items()}
expected = largest @ weights["lin_l.weight"].T + weights["lin_l.bias"]
expected += x @ weights["lin_r.weight"].T

feeds = {"x": x, "edge_index": edge_index}
results = {
    "stock export": stock_session.run(None, feeds)[0],
    "native export": native_session.run(None, feeds)[0],
}
for result in results.values():
    np.testing.assert_allclose(result, expected, atol=1e-5)
gallery.compare(
    expected[0],
    {name: result[0] for name, result in results.items()},
    title="The output at the first node",
    xlabel="feature",
)

# %%
# The speed
# ---------
# Everything runs on one thread. The plain copy is that of one tensor of edges times features: the
# least that it costs just to build the messages.


def time_on(edges):
    x, edge_index = random_graph(edges)
    feeds = {"x": x.numpy(), "edge_index": edge_index.numpy()}
    messages, target = np.ones((2, edges, FEATURES), np.float32)
    calls = {
        "stock export": lambda: stock_session.run(None, feeds),
        "eager PyTorch": lambda: layer(x, edge_index),
        "native export": lambda: native_session.run(None, feeds),
        "plain copy of the messages": lambda: np.copyto(target, messages),
    }
    return gallery.time_calls(calls, seconds=0.1)


threads = torch.get_num_threads()
torch.set_num_threads(1)
sizes = [200, 1000, 5000, 15_000, 50_000]
timings = [time_on(edges) for edges in sizes]
torch.set_num_threads(threads)

# sphinx_gallery_thumbnail_number = 3
gallery.plot_speed(sizes, timings, title="SAGEConv with 64 features", xlabel="edges")
for name, seconds in timings[-1].items():
    print(f"{name:28} {1e3 * seconds:6.1f} ms for {sizes[-1]} edges")

# %%
# The whole native layer, with its two matrix products, costs little more than that one copy. Sums,
# means and minima are fused in the same way, and so is a weight on each edge, as in ``GCNConv``.
# Given more threads, the kernel shares out the nodes, and its result stays the same bit for bit.
#
# Next
# ----
# - :ref:`sphx_glr_auto_ort_plot_speed_up_onnx_file.py` does this to a file exported earlier.
# - :ref:`sphx_glr_auto_ort_plot_deploy_without_python.py` runs such a file from C++.
# - :ref:`sphx_glr_auto_export_plot_torch_scatter.py` exports models that use torch-scatter.
