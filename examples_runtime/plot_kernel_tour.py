"""
Write a kernel with attributes, optional inputs and several outputs
===================================================================

ONNX has no operator that fits a polynomial. A model may still name one, in a domain of your own,
and a Python function can serve it. This tour writes ``demo::Detrend``, which has

- an attribute, ``degree``;
- a required input, the readings, and an optional one, a weight for each reading;
- two outputs, the trend and what is left over.

It ends with the errors that a faulty kernel gets.
"""

# %%
# An operator that nobody has
# ---------------------------
# The model calls it twice. In the first call, ``""`` leaves the weights out. The data are a
# parabola with noise, and a stretch in which the sensor stuck; the weights switch that off.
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
# Attributes come from ``node``, which is the ``NodeProto``. An input written as ``""`` arrives as
# ``None``. A model may also just stop short of its last inputs, so give those a default. Several
# outputs are a tuple.
#
# The ``name`` attribute is optional. It replaces ``python:cpu:demo:Detrend`` in counts and errors.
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
print(dict(evaluator.kernel_calls))

# %%
# Two nodes made two calls. NumPy's own polynomial fit, on all the readings and on the good ones
# alone, gives the same curves.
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


# %%
# When a kernel is at fault
# -------------------------
# Every error names the kernel and the node. What the kernel raised is the error's ``__cause__``,
# with its traceback.
def run_with(kernel):
    return opferry.Evaluator(model, kernels={("demo", "Detrend"): kernel}).run(None, feeds)


with gallery.expect_error("raised IndexError"):
    run_with(lambda node, x, w: x[100])

# %%
# Results are held against the model: their number, their types, and any size that it fixes.
# Nothing is cast for you, since a silent cast can lose digits.
with gallery.expect_error("returned 1 output(s)"):
    run_with(lambda node, x, w: x)

with gallery.expect_error("returned float64"):
    run_with(lambda node, x, w: (np.zeros(len(x)), x))

# %%
# Inputs are read-only, because other nodes read them too. Copy one before you change it.
with gallery.expect_error("raised ValueError"):
    run_with(lambda node, x, w: np.negative(x, out=x))

# %%
# Next
# ----
# - :ref:`sphx_glr_auto_runtime_plot_debug_then_deploy.py` finds a wrong number in a kernel, and
#   then moves that kernel to ONNX Runtime.
# - :doc:`/kernels` has the whole contract.
