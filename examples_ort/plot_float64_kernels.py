"""
Run a float64 model: "Could not find an implementation"
=======================================================

ONNX allows ``Conv``, ``Erf``, ``Resize`` and many other operators in float64, but ONNX Runtime has
no float64 kernels for them. A valid model can therefore fail to load. The usual advice is to cast
the model to float32. That is fine for a neural network, but it can ruin a numerical computation, so
this tutorial runs the model in float64 instead.
"""

# %%
# A valid model that does not load
# --------------------------------
# The model computes the second derivative of ``erf`` by finite differences. It applies a ``Conv``
# with the weights ``[1, -2, 1]``, and divides by the square of the step.
import textwrap
import warnings

import matplotlib.pyplot as plt
import numpy as np
import onnx
import onnxruntime
import scipy.special

import opferry
from opferry import gallery


def curvature(dtype):
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 20]>
        curvature ({dtype}[1, 1, N] x, {dtype} step) => ({dtype}[1, 1, M] y)
            <{dtype}[1, 1, 3] weights = {{1, -2, 1}}> {{
            [profile] f = Erf(x)
            [difference] d = Conv(f, weights)
            area = Mul(step, step)
            y = Div(d, area)
        }}
    """)


model = curvature("double")
onnx.checker.check_model(model, full_check=True)

with gallery.expect_error("Could not find an implementation"):
    onnxruntime.InferenceSession(model.SerializeToString())

# %%
# Casting to float32 ruins the result
# -----------------------------------
# The float32 model loads. But neighbouring values share most of their seven digits, so their
# difference is mostly rounding error, and the division multiplies that error by a million. We know
# the exact derivative, so we can measure the damage.
step = 1e-3
x = step * np.arange(-2500, 2501)
exact = (-4 / np.sqrt(np.pi) * x * np.exp(-(x**2)))[1:-1]
feeds = {"x": x.reshape(1, 1, -1), "step": np.array(step)}

single = onnxruntime.InferenceSession(curvature("float").SerializeToString())
(rounded,) = single.run(None, {name: value.astype(np.float32) for name, value in feeds.items()})
print(f"Largest error in float32: {np.abs(rounded - exact).max():.2g}, on values of up to 1")
assert np.abs(rounded - exact).max() > 0.05

# %%
# Keep float64 with opferry
# -------------------------
# :class:`opferry.InferenceSession` finds the nodes that ONNX Runtime has no kernel for, and runs
# only those in Python, using ``onnx.reference`` in float64. A warning names them. ``Mul`` and
# ``Div`` still run in ONNX Runtime.
with warnings.catch_warnings(record=True) as caught:
    session = opferry.InferenceSession(model)
print(*(textwrap.fill(str(warning.message), 88) for warning in caught), sep="\n")

(y,) = session.run(None, feeds)
print("Kernel calls:", dict(session.kernel_calls))
print(f"Largest error in float64: {np.abs(y - exact).max():.2g}")

# %%
# The remaining error comes from the finite-difference formula itself. The second assertion shows
# that the same formula in NumPy agrees with our result to 2e-9. In the plot, the float64 results
# lie on the exact curve, and the float32 results scatter around it.
np.testing.assert_allclose(y.ravel(), exact, rtol=0, atol=1e-6)
np.testing.assert_allclose(y.ravel(), np.diff(scipy.special.erf(x), 2) / step**2, rtol=0, atol=2e-9)

every = slice(None, None, 10)
gallery.compare(
    exact[every],
    {"cast to float32": rounded.ravel()[every], "float64 kept": y.ravel()[every]},
    x=x[1:-1][every],
    xlabel="x",
    ylabel="second derivative of erf",
    reference="exact, in NumPy",
    title="What a cast to float32 costs",
)
plt.show()


# %%
# If it is too slow
# -----------------
# ``onnx.reference`` is written for clarity, not for speed. You can pass faster kernels of your own
# for those nodes, which also removes the warning. Our ``Conv`` kernel has to handle only what this
# model uses, which is one channel with no padding and no stride.
def correlate(node, signal, weights):
    return np.correlate(signal[0, 0], weights[0, 0]).reshape(1, 1, -1)


kernels = {("", "Erf"): lambda node, x: scipy.special.erf(x), ("", "Conv"): correlate}
quick = opferry.InferenceSession(model, kernels=kernels)
np.testing.assert_allclose(quick.run(None, feeds)[0], y, rtol=0, atol=2e-9)
print("Kernel calls:", dict(quick.kernel_calls))

# %%
# Next steps
# ----------
# - To export such a model from PyTorch, pass ``fallback=True`` to :func:`opferry.export`. Without
#   it, the export reports each node that plain ONNX Runtime cannot load.
# - To learn how much time a Python kernel takes, read
#   :ref:`sphx_glr_auto_ort_plot_python_kernel_cost.py`.
# - :doc:`/kernels` lists the limits.
