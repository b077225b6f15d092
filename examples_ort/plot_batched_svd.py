"""
Align thousands of point sets with a batched SVD
================================================

Tracking and registration often solve one small problem many times over. This tutorial finds the
best rotation for each of up to 10,000 sets of markers, which takes one 3 x 3 singular value
decomposition (SVD) for each set. With ``native=True``, ONNX Runtime solves several of them at once,
one in each lane of the processor's SIMD registers.
"""

# %%
# The model
# ---------
# The model is the Kabsch algorithm on a batch. The stock exporter has no translation for its SVD.

# sphinx_gallery_parallel = False
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import onnxruntime
import torch
from scipy.spatial.transform import Rotation

import opferry
from opferry import gallery


class Rotations(torch.nn.Module):
    def forward(self, before, after):
        centred = before - before.mean(1, keepdim=True)
        u, _, vh = torch.linalg.svd(after.mT @ centred)
        # Flip the weakest direction wherever the result would be a reflection.
        flip = torch.linalg.det(u) * torch.linalg.det(vh)
        return torch.cat([u[..., :2], u[..., 2:] * flip[:, None, None]], dim=2) @ vh


def markers(count):
    """Sets of eight markers, before and after a random rotation and some noise."""
    rng = np.random.default_rng(0)
    before = rng.normal(size=(count, 8, 3))
    after = before @ Rotation.random(count, rng).as_matrix().mT + rng.normal(0, 0.05, before.shape)
    return {"before": before.astype(np.float32), "after": after.astype(np.float32)}


model, example = Rotations().eval(), tuple(map(torch.from_numpy, markers(4).values()))
with gallery.expect_error("No ONNX function found"):
    torch.onnx.export(model, example, verbose=False)

# %%
# Export it in two ways
# ---------------------
# By default, :func:`opferry.export` writes the SVD as loops of standard nodes, which run anywhere.
# With ``native=True`` it writes one node, and the session needs opferry's library.

options = onnxruntime.SessionOptions()
options.register_custom_ops_library(opferry.library_path())
options.intra_op_num_threads = 1

sessions, sets = {}, {0: torch.export.Dim("sets")}
for name, native in (("standard nodes", False), ("native=True", True)):
    program = opferry.export(model, example, dynamic_shapes=(sets, sets), native=native)
    print(f"{name}: {len(list(program.model.graph.all_nodes()))} nodes")
    sessions[name] = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)

# %%
# Compare with SciPy
# ------------------
# SciPy aligns one set at a time, in float64. Both files find the same rotations, up to float32
# rounding.

feeds = markers(40)
pairs = zip(*(x - x.mean(1, float, keepdims=True) for x in feeds.values()), strict=True)
expected = Rotation.concatenate([Rotation.align_vectors(b, a)[0] for a, b in pairs])
angles = {}
for name, session in sessions.items():
    (matrices,) = session.run(None, feeds)
    np.testing.assert_allclose(matrices, expected.as_matrix(), atol=2e-6)
    angles[name] = np.degrees(Rotation.from_matrix(matrices).magnitude())

gallery.compare(
    np.degrees(expected.magnitude()),
    angles,
    title="The angle by which each set has turned",
    xlabel="set",
    ylabel="degrees",
    reference="SciPy",
)

# %%
# Time it
# -------
# Everything runs on one thread. PyTorch calls LAPACK once for each matrix, and on a 3 x 3 matrix
# most of that call is overhead. The native kernel avoids it, so it is the fastest on large batches.

threads = torch.get_num_threads()
torch.set_num_threads(1)
sizes, timings = [10, 100, 1000, 10_000], []
for size in sizes:
    feeds = markers(size)
    calls = {name: partial(session.run, None, feeds) for name, session in sessions.items()}
    calls["eager PyTorch"] = partial(model, *map(torch.from_numpy, feeds.values()))
    timings.append(gallery.time_calls(calls, 0.05))
torch.set_num_threads(threads)

for name, seconds in timings[-1].items():
    print(f"{name:15} {1e3 * seconds:6.1f} ms for 10,000 sets")
gallery.plot_speed(sizes, timings, title="Aligning a batch of marker sets", xlabel="sets")
plt.show()

# %%
# Next steps
# ----------
# - :doc:`/format` lists the other native solves and factorisations, and :doc:`/benchmarks` times
#   them.
# - To see what happens with a singular matrix, read
#   :ref:`sphx_glr_auto_export_plot_rigid_alignment.py`.
