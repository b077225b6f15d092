"""
Export SVD and linalg.solve: align two point clouds
===================================================

ONNX has no operator for a singular value decomposition (SVD), a linear solve or a matrix inverse,
so ``torch.onnx.export`` refuses a model that uses one. This tutorial exports such a model to
standard ONNX. It aligns two 3D scans of the same object, which differ by a rotation and a shift.
"""

# %%
# The model
# ---------
# The model returns two alignments. The rigid one uses the Kabsch algorithm, which finds the best
# rotation from the SVD of the points' 3 x 3 cross-covariance matrix. It flips the last axis if the
# result would otherwise be a reflection. The affine one solves a least-squares problem.
import matplotlib.pyplot as plt
import numpy as np
import onnxruntime
import torch
from scipy.spatial.transform import Rotation

import opferry
from opferry import gallery


class Align(torch.nn.Module):
    def forward(self, source, target):
        a, b = source - source.mean(0), target - target.mean(0)
        u, _, vh = torch.linalg.svd(a.T @ b)
        u = torch.cat([u[:, :2], u[:, 2:] * torch.linalg.det(u @ vh)], dim=1)
        rigid = a @ u @ vh + target.mean(0)
        affine = a @ torch.linalg.solve(a.T @ a, a.T @ b) + target.mean(0)
        return rigid, affine


def scans(count):
    """A coil, and a noisy copy of it in another place."""
    t = np.linspace(0, 1, count)
    source = np.stack([(1 + t) * np.cos(11 * t), (1 + t) * np.sin(11 * t), 4 * t], axis=1)
    noise = np.random.default_rng(0).normal(0, 0.04, source.shape)
    target = Rotation.from_rotvec([0.3, -0.5, 1.1]).apply(source) + [5, 1, 0] + noise
    return source.astype(np.float32), target.astype(np.float32)


model, example = Align().eval(), tuple(map(torch.from_numpy, scans(20)))
with gallery.expect_error("No ONNX function found"):
    torch.onnx.export(model, example, verbose=False)

# %%
# Export it with opferry
# ----------------------
# :func:`opferry.export` writes both algorithms with standard nodes. It uses Jacobi rotations for
# the SVD, and Gaussian elimination with pivoting for the solve. Their steps repeat inside ``Loop``
# nodes, so the graph does not grow with the matrix. Plain ONNX Runtime runs the result.
points = torch.export.Dim("points")
program = opferry.export(model, example, dynamic_shapes=({0: points}, {0: points}))
nodes = list(program.model.graph.all_nodes())
print("Nodes:", len(nodes), "in all, loops:", sum(node.op_type == "Loop" for node in nodes))
assert all(node.domain == "" for node in nodes)

session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())

# %%
# Compare with SciPy
# ------------------
# The example had 20 points, and these scans have 150. An SVD does not fix the signs of its singular
# vectors, so ours may differ from PyTorch's. The signs cancel in ``u @ vh``, which is why the
# aligned points still agree.
source, target = scans(150)
rigid, affine = session.run(None, {"source": source, "target": target})

a, b = (x - x.mean(0, dtype=float) for x in (source, target))
expected = Rotation.align_vectors(b, a)[0].apply(a) + target.mean(0, dtype=float)
np.testing.assert_allclose(rigid, expected, atol=1e-5)
np.testing.assert_allclose(affine, a @ np.linalg.lstsq(a, b)[0] + target.mean(0), atol=2e-5)
print(f"Largest difference from SciPy: {np.abs(rigid - expected).max():.1e}")

# %%
# In the upper plot, the source scan has been moved onto the target, up to the noise that we added.
# The lower plot shows how far each point is from SciPy's answer, which is only float32 rounding.

_, (above, error) = plt.subplots(2, 1, figsize=(7, 5.6), height_ratios=(2, 1), layout="constrained")
above.plot(*source.T[:2], ".", color="0.75", label="source")
above.plot(*target.T[:2], ".", color="C1", label="target")
above.plot(*expected.T[:2], color="0.4", label="SciPy")
above.plot(*rigid.T[:2], "o", fillstyle="none", color="C0", label="ONNX Runtime")
above.set(title="A scan moved onto its target, seen from above", xlabel="x", ylabel="y")
above.margins(y=0.2)
above.legend(loc="lower left", ncols=2)
error.plot(np.linalg.norm(rigid - expected, axis=1), "o", fillstyle="none", markersize=3)
error.set(xlabel="point", ylabel="distance from SciPy")
plt.show()

# %%
# When the matrix is singular
# ---------------------------
# The points of a flat object still determine a rotation, but not an affine map. PyTorch raises an
# error for the singular matrix. The exported solve returns NaN instead, and the outputs that do not
# depend on it stay correct.
flat = source * np.float32([1, 1, 0])
with gallery.expect_error("singular"):
    model(torch.from_numpy(flat), torch.from_numpy(flat + 1))

rigid, affine = session.run(None, {"source": flat, "target": flat + 1})
np.testing.assert_allclose(rigid, flat + 1, atol=1e-5)
assert np.isnan(affine).all()
print("First point, rigid alignment: ", rigid[0].round(4))
print("First point, affine alignment:", affine[0])

# %%
# Next steps
# ----------
# - :doc:`/lowerings` lists the linear algebra that exports, with its accuracy and limits.
# - If an operator is missing, you can write it yourself, as in
#   :ref:`sphx_glr_auto_export_plot_own_lowering.py`, or leave it to PyTorch, as in
#   :ref:`sphx_glr_auto_ort_plot_torch_fallback.py`.
