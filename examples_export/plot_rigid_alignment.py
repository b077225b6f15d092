"""
Align two point clouds: SVD and solve
=====================================

Two scans of one object differ by a rotation and a shift. The best rotation comes from the
singular value decomposition (SVD) of a 3 x 3 matrix, and the best affine map from a linear
system. ONNX has a node for neither, so the stock exporter refuses the model.
"""

# %%
# The model
# ---------
# The rotation is Kabsch's: the orthogonal matrix nearest to the cross-covariance of the points,
# with its last axis turned over if it would be a mirror image.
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
# Export it
# ---------
# :func:`opferry.export` writes both algorithms with standard nodes: Jacobi rotations for the SVD,
# and elimination with pivoting for the system. Their steps repeat inside ``Loop`` nodes, so a
# 64 x 64 matrix needs no larger a graph than this one. Plain ONNX Runtime runs the result.
points = torch.export.Dim("points")
program = opferry.export(model, example, dynamic_shapes=({0: points}, {0: points}))
nodes = list(program.model.graph.all_nodes())
print(len(nodes), "nodes, of which", sum(node.op_type == "Loop" for node in nodes), "are loops")
assert all(node.domain == "" for node in nodes)

session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())

# %%
# Compare with SciPy
# ------------------
# The example had 20 points and these scans have 150. The signs of singular vectors are free, and
# ours may differ from PyTorch's. They cancel in ``u @ vh``, so the aligned points agree.
source, target = scans(150)
rigid, affine = session.run(None, {"source": source, "target": target})

a, b = (x - x.mean(0, dtype=float) for x in (source, target))
expected = Rotation.align_vectors(b, a)[0].apply(a) + target.mean(0, dtype=float)
np.testing.assert_allclose(rigid, expected, atol=1e-5)
np.testing.assert_allclose(affine, a @ np.linalg.lstsq(a, b)[0] + target.mean(0), atol=2e-5)
print(f"largest difference from SciPy: {np.abs(rigid - expected).max():.1e}")

# %%
# The moved scan lies on the target, up to the noise that we added. Its distance from SciPy's
# answer is the rounding of float32.
import matplotlib.pyplot as plt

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
# The points of a flat object still fix a rotation, but no affine map. PyTorch raises an error. A
# graph cannot, so the solution is NaN, and what does not depend on it stays right.
flat = source * np.float32([1, 1, 0])
with gallery.expect_error("singular"):
    model(torch.from_numpy(flat), torch.from_numpy(flat + 1))

rigid, affine = session.run(None, {"source": flat, "target": flat + 1})
np.testing.assert_allclose(rigid, flat + 1, atol=1e-5)
assert np.isnan(affine).all()
print("first point, rigid:", rigid[0], "affine:", affine[0])

# %%
# Next
# ----
# - :doc:`/lowerings` lists the linear algebra that exports, with its accuracy and limits.
# - :ref:`sphx_glr_auto_export_plot_own_lowering.py` adds an operator that is missing.
# - :ref:`sphx_glr_auto_ort_plot_torch_fallback.py` runs a rare one, such as ``eig``, in PyTorch.
