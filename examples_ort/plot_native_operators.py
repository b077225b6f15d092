"""
Call native operators from ONNX Runtime
=======================================

A model may hold operators that ONNX does not define, if a shared library supplies their kernels.
Here plain ``onnxruntime`` loads opferry's library and runs two of them, ``opferry::LeakyRelu``
and ``opferry::Log``.
"""

# %%
# A model with two custom nodes
# -----------------------------
# The prefix ``opferry.`` puts a node in the domain ``opferry``, which the model imports at version
# 1. ONNX Runtime knows nothing of that domain, and refuses the model.

import numpy as np
import onnx
import onnxruntime

import opferry
from opferry import gallery

model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 18, "opferry": 1]>
    two_nodes (float[N] signed, float[R, C] positive) => (float[N] leaky, float[R, C] logs) {
        leaky = opferry.LeakyRelu <alpha = 0.125> (signed)
        logs = opferry.Log(positive)
    }""")
gallery.draw_graphs({"Two nodes of domain opferry": model})

with gallery.expect_error("not a registered function/op"):
    onnxruntime.InferenceSession(model.SerializeToString())

# %%
# Load the library
# ----------------
# :func:`opferry.library_path` is the path of the library. ONNX Runtime opens it and hands it a
# table of its own functions. Through that table the kernels read their inputs, and have ONNX
# Runtime allocate their outputs. So the library links against no version of ONNX Runtime, and no
# execution provider is involved: the nodes run on the CPU among the built-in ones.

options = onnxruntime.SessionOptions()
options.register_custom_ops_library(opferry.library_path())
session = onnxruntime.InferenceSession(model.SerializeToString(), options)

signed = np.array([-4, -1, 0, 2], np.float32)
positive = np.geomspace(0.01, 10, 21, dtype=np.float32).reshape(3, 7)
leaky, logs = session.run(None, {"signed": signed, "positive": positive})
print(leaky)

# %%
# Negative values are scaled by ``alpha``, and a power of two scales them exactly. The logarithm
# is opferry's own SIMD code; it differs from NumPy's float64 result only by float32's rounding.

# sphinx_gallery_thumbnail_number = 2
expected = np.log(positive.astype(np.float64))
np.testing.assert_array_equal(leaky, [-0.5, -0.125, 0, 2])
np.testing.assert_allclose(logs, expected, rtol=2e-6, atol=0)
gallery.compare(
    expected,
    {"opferry::Log in ONNX Runtime": logs},
    x=positive,
    xlabel="x",
    ylabel="log x",
    title="The native logarithm against NumPy",
)

# %%
# Special values and empty tensors
# --------------------------------
# Zero, negative numbers, subnormal numbers, infinity and NaN give what NumPy gives. An empty
# tensor gives an empty one.

special = np.array([[0, -1, 1e-45, np.inf, np.nan]], np.float32)
nothing, results = session.run(None, {"signed": signed[:0], "positive": special})
print(results, nothing)
with np.errstate(all="ignore"):
    np.testing.assert_allclose(results, np.log(special.astype(np.float64)), rtol=2e-6)
assert nothing.shape == (0,)

# %%
# In one line
# -----------
# :class:`opferry.InferenceSession` is an ONNX Runtime session that has loaded the library. Both
# operators also take float64, and any rank.

doubles = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 18, "opferry": 1]>
    doubles (double[2, 3, 4] x) => (double[2, 3, 4] y) {
        logs = opferry.Log(x)
        y = opferry.LeakyRelu <alpha = 0.125> (logs)
    }""")
x = np.linspace(0.1, 3, 24).reshape(2, 3, 4)
(y,) = opferry.InferenceSession(doubles).run(None, {"x": x})
np.testing.assert_allclose(y, np.where(x < 1, 0.125, 1) * np.log(x), rtol=1e-14)
print(y.dtype, y.shape)

# %%
# Next
# ----
# - :ref:`sphx_glr_auto_ort_plot_log_speed.py` times this logarithm.
# - :ref:`sphx_glr_auto_ort_plot_cpp_kernel.py` builds a library like this one.
# - :doc:`/format` specifies every native operator.
