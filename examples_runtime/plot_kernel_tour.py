"""
Write a kernel with attributes, optional inputs and several outputs
===================================================================

A model may use operators that ONNX does not define, as long as they are in a domain of your own and
you supply their kernels. This tutorial writes the Python kernel of ``demo::Detrend``, which fits a
polynomial to a signal. The operator has:

- an attribute, ``degree``;
- a required input, the readings, and an optional input, a weight for each reading;
- two outputs, the fitted trend and the residual.

The last section shows the errors that you get when a kernel is faulty.
"""

# %%
# A model with a custom operator
# ------------------------------
# The model calls the operator twice. In the first call, the empty name ``""`` leaves the weights
# out. The readings follow a noisy parabola, except for a stretch where the sensor was stuck, and
# the weights are zero for that stretch. Without a kernel, the model cannot run.
import matplotlib.pyplot as plt
import numpy as np
import onnx

import opferry
from opferry import gallery

model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 20, "demo": 1]>
    trends (float[N] readings, float[N] weights)
        => (float[N] plain, float[N] weighted, float[N] residual) {
        [fit_all] plain, unused = demo.Detrend<degree = 2>(readings, "")
        [fit_good] weighted, residual = demo.Detrend<degree = 2>(readings, weights)
    }
""")
t = np.linspace(-1, 1, 60)
readings = (1 + t - 2 * t**2 + np.random.default_rng(0).normal(0, 0.1, t.size)).astype(np.float32)
weights = np.ones_like(readings)
readings[20:28], weights[20:28] = -2, 0
feeds = {"readings": readings, "weights": weights}

with gallery.expect_error("There is no kernel"):
    opferry.Evaluator(model).run(None, feeds)


# %%
# The kernel
# ----------
# The first argument, ``node``, is the ``NodeProto``, which holds the attributes. An input that the
# model writes as ``""`` arrives as ``None``. A model may also omit its last inputs altogether, so
# give those parameters a default. Return several outputs as a tuple.
#
# Setting ``name`` on the function is optional. It replaces the default name,
# ``python:cpu:demo:Detrend``, in call counts and error messages.
def detrend(node, readings, weights=None):
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    if weights is None:
        weights = np.ones_like(readings)
    powers = np.vander(np.linspace(-1, 1, len(readings)), attributes.get("degree", 1) + 1)
    coefficients = np.linalg.lstsq(powers * weights[:, None], readings * weights)[0]
    trend = (powers @ coefficients).astype(readings.dtype)
    return trend, readings - trend


detrend.name = "tour:cpu:demo:Detrend"

evaluator = opferry.Evaluator(model, kernels={("demo", "Detrend"): detrend})
plain, weighted, residual = evaluator.run(None, feeds)
print("Kernel calls:", dict(evaluator.kernel_calls))

# %%
# The kernel was called once for each of the two nodes. We check both results against NumPy's own
# polynomial fit, first on all readings and then on the good ones alone.
good = weights > 0
expected_plain = np.polynomial.Polynomial.fit(t, readings, 2)(t)
expected = np.polynomial.Polynomial.fit(t[good], readings[good], 2)(t)

assert evaluator.kernel_calls == {"tour:cpu:demo:Detrend": 2}
np.testing.assert_allclose(plain, expected_plain, atol=1e-6)
np.testing.assert_allclose(weighted, expected, atol=1e-6)
np.testing.assert_allclose(residual, readings - expected, atol=1e-6)

gallery.compare(
    expected,
    {"with weights": weighted, "without": plain},
    x=t,
    xlabel="time",
    ylabel="trend",
    reference="NumPy, on the good readings",
    title="One kernel, with and without its optional input",
)
plt.show()


# %%
# With the weights, the trend matches the fit to the good readings. Without them, the stuck readings
# pull the trend down, as they should.
#
# When a kernel is faulty
# -----------------------
# Every error names the kernel and the node. If the kernel raised an exception, that exception and
# its traceback are the error's ``__cause__``.
def run_with(kernel):
    return opferry.Evaluator(model, kernels={("demo", "Detrend"): kernel}).run(None, feeds)


with gallery.expect_error("raised IndexError"):
    run_with(lambda node, x, w: x[100])

# %%
# The results must match the model in their number, their types and any fixed sizes. A result is
# never cast for you, because a silent cast can lose digits.
with gallery.expect_error("returned 1 output(s)"):
    run_with(lambda node, x, w: x)

with gallery.expect_error("returned float64"):
    run_with(lambda node, x, w: (np.zeros(len(x)), x))

# %%
# The inputs are read-only, because other nodes read them too. Copy an input before you change it.
with gallery.expect_error("raised ValueError"):
    run_with(lambda node, x, w: np.negative(x, out=x))

# %%
# Next steps
# ----------
# - To track down a wrong number in a kernel, read
#   :ref:`sphx_glr_auto_runtime_plot_debug_then_deploy.py`.
# - :doc:`/kernels` lists all the rules that a kernel must follow.
