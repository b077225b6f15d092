"""
Keep SciPy's linear_sum_assignment in an exported model
=======================================================

A tracker pairs the objects that it follows with the detections of the next frame, so that the
total squared distance is least. The usual solver is SciPy's ``linear_sum_assignment``. ONNX has
nothing like it, so people cut the model in two around the call.

The model can stay whole: the call becomes one node, and SciPy serves that node in ONNX Runtime.
"""

# %%
# Capture cannot look inside SciPy
# --------------------------------
# The exporter runs the model on tensors that hold no data, and SciPy needs the data.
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
# Make the call an operator
# -------------------------
# :func:`opferry.custom_op` needs to know only the sizes and types of the results: there are as
# many pairs as the shorter side of the matrix. ``torch.sym_min`` keeps that size dynamic.
#
# We give no ONNX translation. With ``fallback=True`` the call is written as a node of its own,
# and a warning says so.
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
# Serve the node with SciPy alone
# -------------------------------
# The file holds the operator's name, and none of its code. Whoever runs the model supplies a
# kernel under that name, in the domain ``opferry.torch``. This cell needs no PyTorch, and the
# numbers of tracks and detections differ from the example's.
kernels = {
    ("opferry.torch", "tracking.assign"): lambda node, c: scipy.optimize.linear_sum_assignment(c)
}
session = opferry.InferenceSession(program.model_proto, kernels=kernels)

tracks, detections = np.split(np.random.default_rng(3).random((13, 2), np.float32), [6])
rows, columns = session.run(None, {"tracks": tracks, "detections": detections})
print("track    ", rows, "\ndetection", columns)
assert session.kernel_calls == {"python:cpu:opferry.torch:tracking.assign": 1}

# %%
# Check it against every possibility
# ----------------------------------
# Six tracks can take seven detections in 5,040 ways. NumPy tries them all, and the best is the one
# that the model chose. Taking the nearest detection for each track would not do: some would be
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
costs.axvline(excess, color="C3", label=f"ONNX Runtime: {excess:.1g}")
costs.set(title="Distance from the best", xlabel="excess total cost", ylabel="assignments")
costs.legend(loc="upper center", bbox_to_anchor=(0.5, -0.13))
plt.show()

# %%
# Next
# ----
# - :ref:`sphx_glr_auto_ort_plot_torch_fallback.py` lets PyTorch serve such nodes, with no kernel
#   to write.
# - :ref:`sphx_glr_auto_export_plot_numpy_function.py` gives a function a standard translation, so
#   that the file needs no Python.
