"""
"No ONNX function found": run torch.linalg.eig through the fallback
===================================================================

A linear system that steps as ``x = A @ x`` is stable if every eigenvalue of ``A`` lies inside the
unit circle. ONNX has no operator for the eigenvalues of a general matrix, and opferry has no
translation either.

With ``fallback=True`` that one call stays a PyTorch call, and the rest becomes standard ONNX. This
works for ATen operators, for your own, and for those of extensions such as torch-cluster.
"""

# %%
# The error
# ---------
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
# A warning names each operator that fell back, and the line that called it.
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
# The node is plain data: the operator's name, and how the inputs map to its arguments. The file
# holds no code and no pickle. :doc:`/format` specifies the attributes.
proto = program.model_proto
(node,) = (node for node in proto.graph.node if node.domain == "opferry.torch")
print(node.op_type)
for attribute in node.attribute:
    print(f"  {attribute.name} = {onnx.helper.get_attribute_value(attribute)}")

# %%
# Run it
# ------
# A file cannot make your process import PyTorch unless you agree.
with gallery.expect_error("needs PyTorch"):
    opferry.InferenceSession(proto)

# %%
# ``allow_torch=True`` is that agreement. ONNX Runtime has no complex numbers, so the eigenvalues
# come back with a last axis of two: the real part and the imaginary part.
coupling = np.random.default_rng(0).normal(size=(30, 30)).astype(np.float32)

session = opferry.InferenceSession(proto, allow_torch=True)
pairs, radius = session.run(None, {"coupling": coupling})
print(pairs.shape, f"largest magnitude {radius:.4f}", dict(session.kernel_calls))


# %%
# Or run it without PyTorch
# -------------------------
# A kernel of your own can serve the node instead, and then PyTorch need not be installed. It must
# return both of the operator's results, in the same form.
def numpy_eig(node, matrix):
    return tuple(np.stack([part.real, part.imag], -1) for part in np.linalg.eig(matrix))


light = opferry.InferenceSession(proto, kernels={("opferry.torch", "aten.linalg_eig"): numpy_eig})
light_pairs, _ = light.run(None, {"coupling": coupling})

# %%
# Compare with NumPy in float64
# -----------------------------
# Eigenvalues come in no fixed order, so each expected one is held against the nearest that we
# got. All lie inside the circle: this system is stable.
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
# Next
# ----
# - :ref:`sphx_glr_auto_export_plot_own_lowering.py` writes a standard translation, for a file that
#   runs anywhere.
# - :ref:`sphx_glr_auto_ort_plot_scipy_assignment.py` does the same as here for a call to SciPy.
# - :doc:`/kernels` lists the operators that are refused even with ``allow_torch=True``.
