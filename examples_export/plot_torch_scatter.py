"""
Export a torch-scatter model without editing it
===============================================

Point-cloud and graph models often pool with the torch-scatter package. Its operators are written in
C++ and read their inputs' data, but the exporter traces the model with fake tensors that have no
data. This tutorial exports such a model to standard ONNX unchanged, for any number of points and
clouds.

To run it you need torch-scatter, which compiles from source and takes several minutes to install.
Run ``pip install --no-build-isolation torch-scatter``, or ``make extensions`` in a clone.
"""

# %%
# The model
# ---------
# All points of a batch are stored in one tensor, and ``cloud`` says which cloud each point belongs
# to. The model centres each cloud, and then pools its points in two ways, by their maximum and by
# attention. It never states the number of clouds, so torch-scatter computes that as
# ``cloud.max() + 1``.
import matplotlib.pyplot as plt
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
# What goes wrong with torch.onnx.export
# --------------------------------------
# The stock exporter stops at the first call, where torch-scatter converts ``cloud.max()`` to a
# Python number. If the model passed ``dim_size``, the exporter would get as far as the C++ code of
# ``scatter_max``, and fail there.
with gallery.expect_error("data-dependent expression"):
    torch.onnx.export(model, example, dynamic_shapes=any_size, verbose=False)

# %%
# Export it with opferry
# ----------------------
# While :func:`opferry.export` captures the model, it replaces each C++ operator with plain PyTorch,
# and makes the graph compute the number of clouds. You can see that in the output's first
# dimension, which has a symbolic name instead of the example's 3.
program = opferry.export(model, example, dynamic_shapes=any_size)
session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
print("Output shape:", session.get_outputs()[0].shape)
assert all(node.domain == "" for node in program.model.graph.all_nodes())

# %%
# Compare with NumPy
# ------------------
# The reference encodes one cloud at a time. We try a batch with a single point, one with more
# clouds than points, and one with 5,000 points. A cloud without points gives zeros, as it does in
# torch-scatter.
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
    error = np.abs(encoded - expected).max()
    print(f"Points: {count:>4}, clouds: {clouds}, largest error: {error:.1e}")

# %%
# The plot shows the last batch. Each cloud has eight outputs, which are four maxima followed by
# four attention sums. The small errors come from adding about 700 float32 numbers for each cloud.
gallery.compare(
    expected,
    {"ONNX Runtime": encoded},
    title="Seven point clouds, encoded",
    xlabel="output (8 for each cloud)",
)
plt.show()

# %%
# Next steps
# ----------
# - To see how ``scatter_max`` is built from standard nodes, read
#   :ref:`sphx_glr_auto_export_plot_scatter_max.py`.
# - To make the scatters fast, read :ref:`sphx_glr_auto_ort_plot_fast_graph_network.py`.
# - :doc:`/lowerings` lists the functions of torch-scatter and PyTorch Geometric that export.
