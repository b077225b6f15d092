"""
List everything that blocks an export: "No ONNX function found"
===============================================================

A failed export names one operator. You replace it, export again, and meet the next one.
:func:`opferry.diagnose` lists them all in one run, each with the line of your code and what to do.
"""

# %%
# The error
# ---------
# This model of a diffraction pattern uses four operators that ONNX does not have. The stock
# exporter prints a long traceback about the first of them.

import warnings

import matplotlib.pyplot as plt
import numpy as np
import scipy.special
import torch
from onnxscript import opset18 as op

import opferry
from opferry import gallery


class Pattern(torch.nn.Module):
    def forward(self, radius, coupling):
        rings = torch.special.bessel_j0(3 * radius)
        caustic = torch.special.airy_ai(-radius)
        shape = torch.special.legendre_polynomial_p(radius.cos(), 3)
        gain = torch.linalg.eigvals(coupling).abs().amax()
        return gain * (rings + caustic * shape)


model = Pattern().eval()
radius, coupling = torch.linspace(0, 8, 80), torch.tensor([[0.5, 1.0], [-0.4, 0.8]])

with gallery.expect_error("No ONNX function found"):
    torch.onnx.export(model, (radius, coupling), verbose=False)

# %%
# All four, with their lines
# --------------------------
# ``diagnose`` takes the same arguments as an export and returns a :class:`opferry.Report`. It does
# not raise an exception for a problem in the model.

report = opferry.diagnose(model, (radius, coupling))
print(report)

# %%
# Each :class:`opferry.Finding` names the operator as you wrote it, and not the internal one that
# PyTorch turns it into. :func:`opferry.export` raises an :class:`opferry.ExportError` that holds
# the same report.

names = [finding.operator.rpartition(".")[2] for finding in report.findings]
assert names == ["bessel_j0", "airy_ai", "legendre_polynomial_p", "eigvals"]

# %%
# Follow the advice
# -----------------
# A polynomial is easy to write in ONNX nodes, so we give it a translation. The other three
# operators fall back to PyTorch. A warning says so, because that file needs Python to run.


def legendre_3(x, degree):
    assert degree == 3
    return op.Mul(x, op.Sub(op.Mul(op.Mul(x, x), 2.5), 1.5))


table = {torch.ops.aten.special_legendre_polynomial_p.n_scalar: legendre_3}
with warnings.catch_warnings(record=True) as caught:
    program = opferry.export(
        model, (radius, coupling), fallback=True, custom_translation_table=table
    )
print(caught[-1].message)

session = opferry.InferenceSession(program, allow_torch=True)
(result,) = session.run(None, {"radius": radius.numpy(), "coupling": coupling.numpy()})

r = radius.double().numpy()
rings, caustic = scipy.special.j0(3 * r), scipy.special.airy(-r)[0]
gain = np.abs(np.linalg.eigvals(coupling.numpy())).max()
expected = gain * (rings + caustic * scipy.special.eval_legendre(3, np.cos(r)))
np.testing.assert_allclose(result, expected, atol=1e-5)

gallery.compare(
    expected,
    {"ONNX Runtime": result},
    title="The model, past its four blockers",
    x=r,
    xlabel="radius",
    ylabel="amplitude",
    reference="SciPy",
)
plt.show()

# %%
# ONNX Runtime's values lie on SciPy's curve, and the lower plot shows only the rounding error of
# float32.
#
# Blockers before any operator is translated
# ------------------------------------------
# A call of SciPy stops an export earlier, while it records the model. ``diagnose`` goes on past
# each such call with made-up results, so it lists these together too. If the call is inside another
# package, the finding gives that package's line as well as yours.


class Mixed(torch.nn.Module):
    def forward(self, radius):
        rings = torch.from_numpy(scipy.special.j0(radius.numpy()))
        return rings * torch.from_numpy(scipy.special.softmax(radius))


report = opferry.diagnose(Mixed(), (radius,))
print(report)
assert len(report.findings) == 2

# %%
# Next steps
# ----------
# - To keep a call of NumPy or SciPy, read :ref:`sphx_glr_auto_export_plot_numpy_function.py`.
# - To write a translation, read :ref:`sphx_glr_auto_export_plot_own_lowering.py`.
# - To learn how the fallback works, read :ref:`sphx_glr_auto_ort_plot_torch_fallback.py`.
