"""
"unrecognized namespace torch_scatter::scatter_max"
===================================================

A graph network sends a message along each edge, and each node keeps the largest that it gets:
``scatter_max(messages, target, dim=0)``. ONNX exporters do not know this operator of
torch-scatter, but standard ONNX can express it: ``ScatterElements`` with ``reduction="max"``,
from opset 18 on.
"""

# %%
# The error
# ---------
# The operator returns the values, and ``arg``: the edge that each came from. A tie takes the first
# edge. A node without a message gets 0, and an ``arg`` one past the last edge. Here it is in NumPy.
# Registered as an extension's operator, it stops the old exporter just as torch-scatter's does.

import io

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
# By hand: PyTorch's own ``scatter_reduce``
# -----------------------------------------
# If you can edit the model and need no ``arg``, use ``"amax"``. It does not broadcast the index,
# so expand that yourself. ``include_self=False`` keeps the zeros out of the maximum.


class ByHand(torch.nn.Module):
    def forward(self, x, source, target):
        index = target[:, None].expand(-1, x.shape[1])
        return torch.zeros_like(x).scatter_reduce(0, index, x[source], "amax", include_self=False)


x, source, target = example
by_hand = opferry.export(ByHand(), example, dynamic_shapes=sizes)
np.testing.assert_array_equal(by_hand(*example)[0], reference(x[source], target, 6)[0])

# %%
# PyTorch also allows an index that is smaller than the source, and ignores the rest of the source.
# ``ScatterElements`` wants both in one shape, so the stock export fails to run. opferry cuts
# the source to size.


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
# With opferry: values and ``arg``
# --------------------------------
# :func:`opferry.scatter_max` and :func:`opferry.scatter_min` take torch-scatter's arguments and
# give its results, without that package. A model that imports the real torch-scatter needs no
# edit at all: :func:`opferry.export` redirects its calls.


class Layer(torch.nn.Module):
    def forward(self, x, source, target):
        return opferry.scatter_max(x[source], target, dim=0, dim_size=x.shape[0])


program = opferry.export(Layer(), example, dynamic_shapes=sizes, output_names=["values", "arg"])
reductions = [
    node.attributes["reduction"].value
    for node in program.model.graph
    if node.op_type == "ScatterElements"
]
print("ScatterElements reductions:", reductions)
assert reductions == ["max", "min"]

# %%
# The first finds the values. The second finds, among the edges that hold a node's value, the
# first. The same file serves any number of nodes and edges.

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

# %%
# Another axis, and no ``dim_size``
# ---------------------------------
# A 1-D index is broadcast along ``dim``. Without ``dim_size``, the model counts the groups as it
# runs: one more than the largest index.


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
# Next
# ----
# - The real package, unedited: :ref:`sphx_glr_auto_export_plot_torch_scatter.py`.
# - ``ScatterElements`` is slow at scale: :ref:`sphx_glr_auto_ort_plot_fast_graph_network.py`.
