"""
"Could not find an implementation" for float64
==============================================

ONNX allows ``Conv``, ``Erf``, ``Resize`` and many more in float64, but ONNX Runtime has only
float32 kernels for them. So a valid model can fail to load. The usual advice is to cast to
float32, which is fine for a neural network and can ruin numerical work.

The model here takes a second derivative by finite differences: a ``Conv`` with the weights
``[1, -2, 1]``, over the square of the step.
"""

# %%
# A valid model that does not load
# --------------------------------
import textwrap
import warnings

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
# The usual advice: float32
# -------------------------
# That loads. But neighbouring values agree in most of their seven digits, the difference keeps
# only the rounding, and the division magnifies it a million times. We know the exact answer, so
# we can see the damage.
step = 1e-3
x = step * np.arange(-2500, 2501)
exact = (-4 / np.sqrt(np.pi) * x * np.exp(-(x**2)))[1:-1]
feeds = {"x": x.reshape(1, 1, -1), "step": np.array(step)}

single = onnxruntime.InferenceSession(curvature("float").SerializeToString())
(rounded,) = single.run(None, {name: value.astype(np.float32) for name, value in feeds.items()})
print(f"float32: wrong by up to {np.abs(rounded - exact).max():.2g}, on values up to 1")
assert np.abs(rounded - exact).max() > 0.05

# %%
# Keep float64
# ------------
# :class:`opferry.InferenceSession` finds the nodes for which ONNX Runtime has no kernel, and runs
# just those on ``onnx.reference``, in float64. One warning names them. ``Mul`` and ``Div`` stay in
# ONNX Runtime.
with warnings.catch_warnings(record=True) as caught:
    session = opferry.InferenceSession(model)
print(*(textwrap.fill(str(warning.message), 88) for warning in caught), sep="\n")

(y,) = session.run(None, feeds)
print(dict(session.kernel_calls))
print(f"float64: wrong by up to {np.abs(y - exact).max():.2g}")

# %%
# What remains is the error of the finite difference itself. The same formula in NumPy agrees far
# more closely still.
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


# %%
# If it is too slow
# -----------------
# ``onnx.reference`` is written to be read, not to be fast. Serve those nodes with something
# quicker, and the warning goes too. This ``Conv`` needs to cover only this model: one channel, no
# padding and no stride.
def correlate(node, signal, weights):
    return np.correlate(signal[0, 0], weights[0, 0]).reshape(1, 1, -1)


kernels = {("", "Erf"): lambda node, x: scipy.special.erf(x), ("", "Conv"): correlate}
quick = opferry.InferenceSession(model, kernels=kernels)
np.testing.assert_allclose(quick.run(None, feeds)[0], y, rtol=0, atol=2e-9)
print(dict(quick.kernel_calls))

# %%
# Next
# ----
# - From PyTorch, export a float64 model with ``fallback=True``. Without it, :func:`opferry.export`
#   reports each node that plain ONNX Runtime could not load.
# - :ref:`sphx_glr_auto_ort_plot_python_kernel_cost.py` measures what a Python kernel costs.
# - :doc:`/kernels` has the limits.
