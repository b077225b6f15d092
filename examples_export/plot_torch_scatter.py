"""
Export a torch-scatter model without editing it
===============================================

Point-cloud and graph models often pool with torch-scatter. Its operators are C++ that reads its
inputs' data, and an exporter traces with tensors that have none. Here such a model goes to
standard ONNX as it is, with any number of points and of clouds.

This tutorial needs the ``torch-scatter`` package, which builds from source:
``pip install --no-build-isolation torch-scatter``, or ``make extensions`` in a checkout.
"""

# %%
# The model
# ---------
# All the points of a batch lie in one tensor, and ``cloud`` says which cloud each belongs to. The
# model centres each cloud, and pools its points twice: by their maximum, and by attention. It never
# says how many clouds there are: torch-scatter counts them, as ``cloud.max() + 1``.
import numpy as np
import onnxruntime
import scipy.special
import torch
from torch_scatter import scatter_max, scatter_mean, scatter_softmax, scatter_sum

import opferry
from opferry import gallery


class CloudEncoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Linear(3, 4)

    def forward(self, points, cloud):
        centres = scatter_mean(points, cloud, dim=0)
        features = self.embed(points - centres[cloud])
        strongest, _ = scatter_max(features, cloud, dim=0)
        attention = scatter_softmax(features, cloud, dim=0)
        return torch.cat([strongest, scatter_sum(attention * features, cloud, dim=0)], dim=1)


def batch(count, clouds):
    rng = np.random.default_rng(count)
    cloud = np.append(rng.integers(0, clouds, count - 1), clouds - 1)
    return rng.normal(size=(count, 3)).astype(np.float32), cloud


torch.manual_seed(0)
model = CloudEncoder().eval()
example = tuple(map(torch.from_numpy, batch(20, clouds=3)))
any_size = ({0: torch.export.Dim.DYNAMIC}, {0: torch.export.Dim.DYNAMIC})

# %%
# What the stock exporter does
# ----------------------------
# It stops at the first call, where torch-scatter turns ``cloud.max()`` into a Python number. With
# ``dim_size`` given, it would get as far as the C++ of ``scatter_max``, and stop there.
with gallery.expect_error("data-dependent expression"):
    torch.onnx.export(model, example, dynamic_shapes=any_size, verbose=False)

# %%
# Export with opferry
# -------------------
# While :func:`opferry.export` captures the model, plain PyTorch stands in for each C++ operator,
# and the count becomes a value that the graph computes. The output's first axis shows it: its
# size has a name, and not the example's 3.
program = opferry.export(model, example, dynamic_shapes=any_size)
session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
print("output shape:", session.get_outputs()[0].shape)
print("domains:", {node.domain or "ai.onnx" for node in program.model_proto.graph.node})

# %%
# Check against NumPy
# -------------------
# The reference encodes one cloud at a time. The batches have one point, more clouds than points,
# and 5,000 points. A cloud without points gives zeros, as it does in torch-scatter.
weight, bias = (parameter.detach().numpy() for parameter in model.embed.parameters())


def encode(points):
    if len(points) == 0:
        return np.zeros(8)
    features = (points - points.mean(axis=0, dtype=np.float64)) @ weight.T + bias
    attention = scipy.special.softmax(features, axis=0)
    return np.concatenate([features.max(axis=0), (attention * features).sum(axis=0)])


for count, clouds in ((1, 1), (4, 9), (5000, 7)):
    points, cloud = batch(count, clouds)
    (encoded,) = session.run(None, {"points": points, "cloud": cloud})
    expected = np.stack([encode(points[cloud == number]) for number in range(clouds)])
    np.testing.assert_allclose(encoded, expected, rtol=0, atol=1e-5)
    print(f"{count:>4} points in {clouds} clouds: error {np.abs(encoded - expected).max():.1e}")

# %%
# The last batch, cloud after cloud: four maxima, and then four attention sums. What error there is
# comes from adding some 700 float32 numbers for each cloud.
gallery.compare(
    expected,
    {"ONNX Runtime": encoded},
    title="Seven point clouds, encoded",
    xlabel="output (8 for each cloud)",
)

# %%
# Next
# ----
# - :ref:`sphx_glr_auto_export_plot_scatter_max.py` builds ``scatter_max`` from standard nodes.
# - :ref:`sphx_glr_auto_ort_plot_fast_graph_network.py` makes the scatters fast.
# - :doc:`/lowerings` lists the functions of torch-scatter and PyTorch Geometric that export.
