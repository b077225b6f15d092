"""
My graph neural network is slower in ONNX Runtime than in PyTorch
=================================================================

A graph neural network sends a message along each edge, and combines the messages at each node.
After a stock export, that step runs several times slower in ONNX Runtime than in eager PyTorch.
This tutorial exports the same layer with ``native=True``, which makes it several times faster than
PyTorch instead.
"""

# %%
# The stock export
# ----------------
# The layer is GraphSAGE from PyTorch Geometric. Each node takes the maximum of its neighbours'
# features.

import warnings

# sphinx_gallery_parallel = False
import matplotlib.pyplot as plt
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
settings = {"dynamic_shapes": ({0: "nodes"}, {1: "edges"}), "output_names": ["out"]}
stock = torch.onnx.export(layer, example, verbose=False, **settings)

# %%
# The native export
# -----------------
# The figure shows why the stock graph, on the left, is slow. ``Gather`` copies a row of features
# for each edge, ``Expand`` repeats the edge's target for each feature, and ``ScatterElements`` then
# processes both tensors one element at a time. On the right, a single ``opferry::Scatter`` node
# reads the rows in place, so neither of these large tensors is built.

native = opferry.export(layer, example, native=True, **settings)
gallery.draw_graphs(
    {"torch.onnx.export": stock, "opferry.export, native=True": native}, title="SAGEConv"
)

# %%
# Check the results
# -----------------
# The native file needs opferry's kernel library, which :class:`opferry.InferenceSession` loads for
# you. We compare both files with the layer's formula in NumPy, on a larger graph than the example.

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
# Both files agree with NumPy to float32 rounding.
#
# Measure the speed
# -----------------
# Everything runs on one thread. For scale, we also time a plain copy of a tensor with one row of
# features for each edge. That is the least that it would cost just to build the messages.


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
sizes = [200, 1000, 5000, 25_000]
timings = [time_on(edges) for edges in sizes]
torch.set_num_threads(threads)

# sphinx_gallery_thumbnail_number = 3
gallery.plot_speed(sizes, timings, title="SAGEConv with 64 features", xlabel="edges")
for name, seconds in timings[-1].items():
    print(f"{name:28} {1e3 * seconds:6.1f} ms for {sizes[-1]} edges")
plt.show()

# %%
# The native export is the fastest of the three ways to run the layer, and the stock export is the
# slowest on large graphs. The whole native layer, including its two matrix products, takes a time
# of the same order as that one copy.
#
# Sums, means and minima are fused in the same way, and so is a weight on each edge, as in
# ``GCNConv``. With more threads, the kernel divides the nodes among them, and the result stays the
# same bit for bit.
#
# Next steps
# ----------
# - If you have only the ``.onnx`` file, read :ref:`sphx_glr_auto_ort_plot_speed_up_onnx_file.py`.
# - To run the native file from C++, read :ref:`sphx_glr_auto_ort_plot_deploy_without_python.py`.
# - If your model uses torch-scatter, read :ref:`sphx_glr_auto_export_plot_torch_scatter.py`.
