"""
Load opferry's native operators into plain ONNX Runtime
=======================================================

A model may use operators that ONNX does not define, as long as a shared library supplies their
kernels. Files from ``opferry.export(..., native=True)`` are such models. This tutorial loads
opferry's library into plain ``onnxruntime``, and runs two of its operators, ``opferry::LeakyRelu``
and ``opferry::Log``.
"""

# %%
# A model with two custom nodes
# -----------------------------
# In ONNX's text format, the prefix ``opferry.`` puts a node in the domain ``opferry``, which this
# model imports at version 1. ONNX Runtime does not know that domain, so it refuses to load the
# model.

import matplotlib.pyplot as plt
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
# Pass :func:`opferry.library_path` to ``register_custom_ops_library``. ONNX Runtime opens the
# library and gives it a table of functions, through which the kernels read their inputs and
# allocate their outputs. The library is therefore not tied to one version of ONNX Runtime. You do
# not need another execution provider, because the nodes run on the CPU along with the built-in
# ones.

options = onnxruntime.SessionOptions()
options.register_custom_ops_library(opferry.library_path())
session = onnxruntime.InferenceSession(model.SerializeToString(), options)

signed = np.array([-4, -1, 0, 2], np.float32)
positive = np.geomspace(0.01, 10, 21, dtype=np.float32).reshape(3, 7)
leaky, logs = session.run(None, {"signed": signed, "positive": positive})
print("LeakyRelu of", signed, "is", leaky)

# %%
# ``LeakyRelu`` multiplied the negative values by ``alpha``. The plot shows the other output, the
# logarithm, which differs from NumPy's float64 result only by float32 rounding.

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
plt.show()

# %%
# Special values and empty tensors
# --------------------------------
# The logarithm of zero, a negative number, a subnormal number, infinity and NaN is the same as in
# NumPy. An empty input gives an empty output.

special = np.array([[0, -1, 1e-45, np.inf, np.nan]], np.float32)
nothing, results = session.run(None, {"signed": signed[:0], "positive": special})
print("Log of", special[0], "is", results[0])
with np.errstate(all="ignore"):
    np.testing.assert_allclose(results, np.log(special.astype(np.float64)), rtol=2e-6)
assert nothing.shape == (0,)

# %%
# Let opferry load the library
# ----------------------------
# :class:`opferry.InferenceSession` is an ONNX Runtime session that loads the library for you. This
# example also shows that both operators accept float64, and tensors of any rank.

doubles = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 18, "opferry": 1]>
    doubles (double[2, 3, 4] x) => (double[2, 3, 4] y) {
        logs = opferry.Log(x)
        y = opferry.LeakyRelu <alpha = 0.125> (logs)
    }""")
x = np.linspace(0.1, 3, 24).reshape(2, 3, 4)
(y,) = opferry.InferenceSession(doubles).run(None, {"x": x})
np.testing.assert_allclose(y, np.where(x < 1, 0.125, 1) * np.log(x), rtol=1e-14)
print(f"The result has type {y.dtype} and shape {y.shape}.")

# %%
# Next steps
# ----------
# - To see how fast this logarithm is, read :ref:`sphx_glr_auto_ort_plot_log_speed.py`.
# - To build a library like this one, read :ref:`sphx_glr_auto_ort_plot_cpp_kernel.py`.
# - :doc:`/format` specifies every native operator.
