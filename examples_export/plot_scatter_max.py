"""
Export scatter_max: "unrecognized namespace torch_scatter"
==========================================================

In a graph neural network, each edge carries a message and each node keeps the largest one that it
receives. Many models compute this with ``scatter_max`` from the torch-scatter package, which
PyTorch's ONNX exporters do not know. This tutorial exports it as standard ONNX, using
``ScatterElements`` with ``reduction="max"``, which exists from opset 18 on. You do not need
torch-scatter to run it.
"""

# %%
# The error
# ---------
# ``scatter_max`` returns each node's maximum, and ``arg``, the index of the edge that it came from.
# In a tie, the first edge wins. A node without messages gets the value 0, and an ``arg`` equal to
# the number of edges.
#
# We write this in NumPy, as the reference for the whole tutorial. We also register it as a custom
# operator, which stops the TorchScript exporter with the same error as torch-scatter's does.

import io

import matplotlib.pyplot as plt
import numpy as np
import torch

import opferry
from opferry import gallery


def reference(messages, target, nodes):
    messages, target = np.asarray(messages), np.asarray(target)
    values = np.zeros((nodes, messages.shape[1]), messages.dtype)
    arg = np.full(values.shape, len(messages))
    for node in np.unique(target):
        (edges,) = np.nonzero(target == node)
        values[node], arg[node] = messages[edges].max(0), edges[messages[edges].argmax(0)]
    return values, arg


@opferry.custom_op("my_scatter::scatter_max")
def extension(messages: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return reference(messages, target, target.max() + 1)


class WithExtension(torch.nn.Module):
    def forward(self, x, source, target):
        return extension(x[source], target)


def random_graph(nodes, edges):
    return torch.randn(nodes, 3), torch.randint(nodes, (edges,)), torch.randint(nodes, (edges,))


torch.manual_seed(0)
example = random_graph(nodes=6, edges=14)
sizes = ({0: "nodes"}, {0: "edges"}, {0: "edges"})

with gallery.expect_error("unrecognized namespace"):
    torch.onnx.export(WithExtension(), example, io.BytesIO(), dynamo=False)

# %%
# A fix by hand: use scatter_reduce
# ---------------------------------
# If you can edit the model and do not need ``arg``, use PyTorch's own ``scatter_reduce`` with
# ``"amax"``. It does not broadcast the index, so you have to expand the index yourself.
# ``include_self=False`` keeps the initial zeros out of the maximum.


class ByHand(torch.nn.Module):
    def forward(self, x, source, target):
        index = target[:, None].expand(-1, x.shape[1])
        return torch.zeros_like(x).scatter_reduce(0, index, x[source], "amax", include_self=False)


x, source, target = example
by_hand = opferry.export(ByHand(), example, dynamic_shapes=sizes)
np.testing.assert_array_equal(by_hand(*example)[0], reference(x[source], target, 6)[0])

# %%
# There is one trap. PyTorch allows an index that is smaller than the source, and ignores the rest
# of the source. ``ScatterElements`` needs both to have the same shape, so the stock exporter's file
# fails when it runs. opferry slices the source to the shape of the index.


class FirstEdges(torch.nn.Module):
    def forward(self, messages, index):
        return messages.new_zeros(6, 3).scatter_reduce(
            0, index, messages, "amax", include_self=False
        )


smaller = (x[source], target[:9, None].repeat(1, 3))
with gallery.expect_error("Indices vs updates dimensions differs"):
    torch.onnx.export(FirstEdges().eval(), smaller, verbose=False)(*smaller)

(values,) = opferry.export(FirstEdges(), smaller)(*smaller)
np.testing.assert_array_equal(values, reference(x[source][:9], target[:9], 6)[0])

# %%
# With opferry: the values and their indices
# ------------------------------------------
# :func:`opferry.scatter_max` and :func:`opferry.scatter_min` take the same arguments as
# torch-scatter's functions and return the same results, without that package. If your model imports
# the real torch-scatter, you do not have to edit it, because :func:`opferry.export` redirects its
# calls.


class Layer(torch.nn.Module):
    def forward(self, x, source, target):
        return opferry.scatter_max(x[source], target, dim=0, dim_size=x.shape[0])


program = opferry.export(Layer(), example, dynamic_shapes=sizes, output_names=["values", "arg"])
reductions = [
    node.attributes["reduction"].value
    for node in program.model.graph
    if node.op_type == "ScatterElements"
]
print("Reductions of the ScatterElements nodes:", reductions)
assert reductions == ["max", "min"]

# %%
# The first ``ScatterElements`` computes each node's maximum. The second computes the index of the
# edge that it came from, as the smallest index among the edges that hold that maximum. The same
# file works for any number of nodes and edges, and even for a graph without edges.

for nodes, edges in [(1, 1), (2, 0), (500, 4000), (16, 30)]:
    x, source, target = random_graph(nodes, edges)
    values, arg = program(x, source, target)
    expected_values, expected_arg = reference(x[source], target, nodes)
    np.testing.assert_array_equal(values, expected_values)
    np.testing.assert_array_equal(arg, expected_arg)

gallery.compare(
    expected_values[:, 0],
    {"opferry.scatter_max": values[:, 0], "scatter_reduce": by_hand(x, source, target)[0][:, 0]},
    title="The largest message of each node, in ONNX Runtime",
    xlabel="node",
    ylabel="first feature",
)
plt.show()

# %%
# Both exports equal NumPy exactly, since a maximum involves no rounding.
#
# Another dimension, and no dim_size
# ----------------------------------
# A one-dimensional index is broadcast along ``dim``. If you leave out ``dim_size``, the exported
# model computes the number of groups at run time, as the largest index plus one.


class ByColumn(torch.nn.Module):
    def forward(self, messages, target):
        return opferry.scatter_max(messages, target, dim=1)


columns = x[source].T.contiguous()
program = opferry.export(ByColumn(), (columns, target), dynamic_shapes=({1: "edges"}, {0: "edges"}))
values, arg = program(columns, target % 4)
expected_values, expected_arg = reference(x[source], target % 4, 4)
np.testing.assert_array_equal(values.T, expected_values)
np.testing.assert_array_equal(arg.T, expected_arg)

# %%
# Next steps
# ----------
# - To export a model that uses the real package, read
#   :ref:`sphx_glr_auto_export_plot_torch_scatter.py`.
# - ``ScatterElements`` is slow on large graphs. To speed it up, read
#   :ref:`sphx_glr_auto_ort_plot_fast_graph_network.py`.
