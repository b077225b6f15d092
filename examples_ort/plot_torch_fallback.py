"""
Let PyTorch run an operator that ONNX lacks: linalg.eig
=======================================================

ONNX has no operator for the eigenvalues of a general matrix, and opferry has no translation for
``torch.linalg.eig`` either. With ``fallback=True``, that one call stays a PyTorch call, and the
rest of the model becomes standard ONNX. The same works for other PyTorch operators, for your own
custom operators, and for those of C++ extensions.

The price is that the file needs Python, opferry and PyTorch at run time. You can do without PyTorch
if you write a kernel for the node yourself, as this tutorial also shows.
"""

# %%
# The error
# ---------
# The model tests whether a linear system is stable. A system that repeats ``x = A @ x`` is stable
# if every eigenvalue of ``A`` lies inside the unit circle.
import textwrap
import warnings

import matplotlib.pyplot as plt
import numpy as np
import onnx
import torch

import opferry
from opferry import gallery


class Stability(torch.nn.Module):
    def forward(self, coupling):
        values, _ = torch.linalg.eig(0.25 * torch.tanh(coupling))
        return values, values.abs().max()


torch.manual_seed(0)
model, example = Stability().eval(), (torch.randn(5, 5),)

with gallery.expect_error("No ONNX function found"):
    torch.onnx.export(model, example, verbose=False)

# %%
# Export with the fallback
# ------------------------
# The export warns you about each operator that it leaves to PyTorch, and names the line that calls
# it.
any_size = (dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC),)
with warnings.catch_warnings(record=True) as caught:
    program = opferry.export(
        model, example, fallback=True, dynamic_shapes=any_size, output_names=["values", "radius"]
    )
print(*(textwrap.fill(str(warning.message), 88) for warning in caught), sep="\n")

# sphinx_gallery_thumbnail_number = 2
gallery.draw_graphs(
    {"one node is left to PyTorch": program}, title="Eigenvalues through the fallback"
)

# %%
# The orange node is the call to PyTorch. It holds only the operator's name and a description of its
# arguments, so the file contains no code and no pickle. :doc:`/format` specifies these attributes.
proto = program.model_proto
(node,) = (node for node in proto.graph.node if node.domain == "opferry.torch")
print("Operator:", node.op_type)
for attribute in node.attribute:
    print(f"  {attribute.name} = {onnx.helper.get_attribute_value(attribute)}")

# %%
# Run the model
# -------------
# A file cannot make your process import and call PyTorch unless you allow it.
with gallery.expect_error("needs PyTorch"):
    opferry.InferenceSession(proto)

# %%
# Pass ``allow_torch=True`` to allow it. ONNX Runtime has no complex numbers, so the eigenvalues
# come back with an extra last dimension of size two, which holds the real part and the imaginary
# part.
coupling = np.random.default_rng(0).normal(size=(30, 30)).astype(np.float32)

session = opferry.InferenceSession(proto, allow_torch=True)
pairs, radius = session.run(None, {"coupling": coupling})
print("Shape of the eigenvalues:", pairs.shape)
print(f"Largest magnitude: {radius:.4f}")
print("Kernel calls:", dict(session.kernel_calls))


# %%
# Run it without PyTorch
# ----------------------
# You can supply your own kernel for the node instead, and then PyTorch does not have to be
# installed. The kernel must return both of the operator's results, the eigenvalues and the
# eigenvectors, with the same extra dimension.
def numpy_eig(node, matrix):
    return tuple(np.stack([part.real, part.imag], -1) for part in np.linalg.eig(matrix))


light = opferry.InferenceSession(proto, kernels={("opferry.torch", "aten.linalg_eig"): numpy_eig})
light_pairs, _ = light.run(None, {"coupling": coupling})

# %%
# Compare with NumPy
# ------------------
# Eigenvalues come in no fixed order, so we compare each of NumPy's float64 eigenvalues with the
# nearest one that the model returned.
expected = np.linalg.eigvals(0.25 * np.tanh(coupling.astype(np.float64)))
np.testing.assert_allclose(radius, np.abs(expected).max(), rtol=1e-5)
assert radius < 1

figure, (plane, errors) = plt.subplots(1, 2, figsize=(9, 4.8), layout="constrained")
plane.add_patch(plt.Circle((0, 0), 1, fill=False, color="0.7"))
plane.plot(expected.real, expected.imag, "o", color="0.8", markersize=10, label="NumPy, float64")
for label, got, marker in (("allow_torch=True", pairs, "x"), ("NumPy kernel", light_pairs, "+")):
    error = np.abs(expected[:, None] - got @ [1, 1j]).min(1)
    assert got.shape == (30, 2) and error.max() < 1e-5
    plane.plot(*got.T, marker, label=label)
    errors.semilogy(np.abs(expected), error, marker)
plane.set(title="Eigenvalues", xlabel="real part", ylabel="imaginary part", aspect="equal")
errors.set(title="Their error", xlabel="magnitude", ylabel="absolute error")
figure.legend(loc="outside lower center", ncols=3)
plt.show()

# %%
# On the left, both sessions find NumPy's eigenvalues. They all lie inside the unit circle, so this
# system is stable. On the right, their errors are at the level of float32 rounding.
#
# Next steps
# ----------
# - To get a standard ONNX file that needs no Python, read
#   :ref:`sphx_glr_auto_export_plot_own_lowering.py`.
# - To keep a call to SciPy in the same way, read :ref:`sphx_glr_auto_ort_plot_scipy_assignment.py`.
# - :doc:`/kernels` lists the operators that are refused even with ``allow_torch=True``.
