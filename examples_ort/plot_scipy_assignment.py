"""
Keep SciPy's linear_sum_assignment in an exported model
=======================================================

An object tracker pairs the objects that it follows with the detections in the next frame, so that
the total squared distance is as small as possible. The usual solver is SciPy's
``linear_sum_assignment``. ONNX has no such operator, so people often split the model into two files
around the call.

This tutorial keeps the model in one file. The call becomes a single node, and ONNX Runtime calls
SciPy to compute it. The file then needs Python, opferry and SciPy at run time, but not PyTorch.
"""

# %%
# The exporter cannot follow a call to SciPy
# ------------------------------------------
# The exporter runs the model on fake tensors, which have a shape but no data, and SciPy needs the
# data.
import itertools
import textwrap
import warnings

import matplotlib.pyplot as plt
import numpy as np
import scipy.optimize
import torch

import opferry
from opferry import gallery


class Tracker(torch.nn.Module):
    def __init__(self, solve):
        super().__init__()
        self.solve = solve

    def forward(self, tracks, detections):
        offsets = tracks[:, None] - detections
        rows, columns = self.solve((offsets * offsets).sum(-1))
        return rows, columns


torch.manual_seed(0)
example = torch.rand(4, 2), torch.rand(5, 2)

with gallery.expect_error("numpy() is not supported"):
    torch.export.export(Tracker(scipy.optimize.linear_sum_assignment), example)


# %%
# Make the call a custom operator
# -------------------------------
# :func:`opferry.custom_op` needs a function that gives the shapes and types of the results. The
# number of pairs is the shorter side of the cost matrix, and ``torch.sym_min`` computes it in a way
# that keeps the size dynamic.
#
# We give the operator no ONNX translation. With ``fallback=True``, the export writes it as a custom
# node, and warns that it has done so.
def pairs_like(cost):
    count = torch.sym_min(*cost.shape)
    return cost.new_empty(count, dtype=torch.int64), cost.new_empty(count, dtype=torch.int64)


@opferry.custom_op("tracking::assign", shape=pairs_like)
def assign(cost: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return scipy.optimize.linear_sum_assignment(cost)


with warnings.catch_warnings(record=True) as caught:
    program = opferry.export(
        Tracker(assign).eval(),
        example,
        fallback=True,
        dynamic_shapes=({0: "T"}, {0: "D"}),
        output_names=["rows", "columns"],
    )
print(*(textwrap.fill(str(warning.message), 88) for warning in caught), sep="\n")

# sphinx_gallery_thumbnail_number = 2
gallery.draw_graphs(
    {"the cost matrix is standard ONNX": program}, title="Matching tracks to detections"
)

# %%
# Run the node with SciPy
# -----------------------
# The orange node holds the operator's name, but none of its code. Whoever runs the model supplies a
# kernel under that name, in the domain ``opferry.torch``. The next cell does not use PyTorch, and
# its numbers of tracks and detections differ from the example's.
kernels = {
    ("opferry.torch", "tracking.assign"): lambda node, c: scipy.optimize.linear_sum_assignment(c)
}
session = opferry.InferenceSession(program.model_proto, kernels=kernels)

tracks, detections = np.split(np.random.default_rng(3).random((13, 2), np.float32), [6])
rows, columns = session.run(None, {"tracks": tracks, "detections": detections})
print("Tracks:          ", rows)
print("Their detections:", columns)
assert session.kernel_calls == {"python:cpu:opferry.torch:tracking.assign": 1}

# %%
# Check the result by brute force
# -------------------------------
# There are 5,040 ways to assign six tracks to seven detections, so NumPy can try them all. Simply
# taking the nearest detection for each track would not work here, because some detections would be
# taken twice.
ways = np.array(list(itertools.permutations(range(7), 6)))
totals = np.square(tracks - detections[ways]).sum((1, 2))
best = ways[totals.argmin()]
nearest = np.square(tracks[:, None] - detections).sum(-1).argmin(1)

assert rows.tolist() == list(range(6)) and columns.tolist() == best.tolist()
assert len(set(nearest)) < 6

figure, (scene, costs) = plt.subplots(1, 2, figsize=(9, 4.5), layout="constrained")
for chosen, style in (
    (best, {"color": "0.8", "linewidth": 6, "label": "NumPy, by trying all"}),
    (columns, {"color": "C3", "label": "ONNX Runtime"}),
):
    gaps = np.full_like(tracks, np.nan)
    scene.plot(*np.stack([tracks, detections[chosen], gaps], 1).reshape(-1, 2).T, **style)
scene.plot(*tracks.T, "o", label="tracks")
scene.plot(*detections.T, "s", label="detections")
scene.set(title="The same pairs", xlabel="x", ylabel="y")
scene.legend(loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=2)

excess = np.square(tracks[rows] - detections[columns]).sum() - totals.min()
costs.hist(totals - totals.min(), bins=40, color="0.7", label="all 5,040 assignments")
costs.axvline(excess, color="C3", label="ONNX Runtime's assignment")
costs.set(title="All assignments", xlabel="cost above the best", ylabel="assignments")
costs.legend(loc="upper center", bbox_to_anchor=(0.5, -0.13))
plt.show()

# %%
# On the left, ONNX Runtime's pairs are the ones that brute force found. On the right, its
# assignment has the lowest cost of all 5,040.
#
# Next steps
# ----------
# - To let PyTorch run such nodes, so that you write no kernel, read
#   :ref:`sphx_glr_auto_ort_plot_torch_fallback.py`.
# - If standard ONNX nodes can express your function, the file does not need Python at all. Read
#   :ref:`sphx_glr_auto_export_plot_numpy_function.py`.
