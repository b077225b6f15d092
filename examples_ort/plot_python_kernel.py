"""
Run a Python function as a kernel inside ONNX Runtime
=====================================================

ONNX Runtime accepts new kernels only as compiled libraries. :class:`opferry.InferenceSession` is an
``onnxruntime.InferenceSession`` that also accepts Python functions. ONNX Runtime still runs the
graph, and calls back into Python only for the nodes that you name. This tutorial supplies an
operator that ONNX Runtime does not know, replaces the built-in ``Abs``, and proves that both
functions ran.

Two other tutorials also replace ``Abs``. :ref:`sphx_glr_auto_runtime_plot_replace_kernel.py` runs
the whole model in Python, which is slower but easier to debug.
:ref:`sphx_glr_auto_ort_plot_cpp_kernel.py` compiles the kernel, so that the model needs no Python
at run time.
"""

# %%
# The error: "is not a registered function/op"
# --------------------------------------------
# The model computes the cube root of ``|2x|``. ONNX has no ``Cbrt`` operator, so ONNX Runtime
# cannot load the model.
import matplotlib.pyplot as plt
import numpy as np
import onnx
import onnxruntime

import opferry
from opferry import gallery

model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 20, "demo": 1]>
    root (float[N] x) => (float[N] y) {
        [double_it] twice = Add(x, x)
        [magnitude] size = Abs(twice)
        [cube_root] y = demo.Cbrt(size)
    }
""")
x = np.linspace(-4, 4, 41, dtype=np.float32)

with gallery.expect_error("is not a registered function/op"):
    onnxruntime.InferenceSession(model.SerializeToString())


# %%
# Write the two kernels
# ---------------------
# A kernel is a function that takes the node and one NumPy array for each input. The ``kernels``
# argument maps a domain and an operator name to such a function. The empty string is the domain of
# the standard operators.
def cube_root(node, x):
    return np.cbrt(x)


def my_abs(node, x):
    return np.where(x < 0, -x, x)


kernels = {("demo", "Cbrt"): cube_root, ("", "Abs"): my_abs}
session = opferry.InferenceSession(model, kernels=kernels)
(y,) = session.run(None, {"x": x})
print("Kernel calls:", dict(session.kernel_calls))

expected = np.abs(2 * x.astype(np.float64)) ** (1 / 3)
np.testing.assert_allclose(y, expected, rtol=1e-6)
assert session.kernel_calls == {"python:cpu:ai.onnx:Abs": 1, "python:cpu:demo:Cbrt": 1}

# %%
# Each function was called once. The plot shows that the result differs from NumPy's only by float32
# rounding.
gallery.compare(
    expected, {"ONNX Runtime": y}, x=x, xlabel="x", ylabel="y", title="Two Python kernels"
)

# %%
# See what ONNX Runtime ran
# -------------------------
# ONNX Runtime's own profiler confirms this. Your ``SessionOptions`` work as usual, and the ones
# below save a profile and the optimised graph.
import json
import pathlib
import tempfile

with tempfile.TemporaryDirectory() as folder:
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
    options.optimized_model_filepath = f"{folder}/optimised.onnx"
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    watched = opferry.InferenceSession(model, options, kernels=kernels)
    watched.run(None, {"x": x})
    events = json.loads(pathlib.Path(watched.end_profiling()).read_text())
    optimised = onnx.load(options.optimized_model_filepath)

ran = [event["args"]["op_name"] for event in events if event["name"].endswith("_kernel_time")]
print("Kernels in the profile:", ", ".join(ran))
assert ran == ["Add", "PythonKernel", "PythonKernel"]

gallery.draw_graphs(
    {"your model": model, "inside the session": optimised}, title="Two nodes call Python"
)
plt.show()

# %%
# The session works on a copy of the model, in which each node that has a Python kernel is renamed
# to ``PythonKernel``. If the node kept the name ``Abs``, ONNX Runtime's optimiser could fold it
# into a constant or fuse it with a neighbour, and your function would be skipped.
#
# When a kernel raises an exception
# ---------------------------------
# The error names the node, and its ``__cause__`` is your exception. The session keeps working
# afterwards. ONNX Runtime would also log the failure, so we lower its log level here.


def careful_abs(node, x):
    if np.isnan(x).any():
        raise ValueError("NaN in the input")
    return np.abs(x)


quiet = onnxruntime.SessionOptions()
quiet.log_severity_level = 4
careful = opferry.InferenceSession(model, quiet, kernels=kernels | {("", "Abs"): careful_abs})

with gallery.expect_error("node 'magnitude'"):
    careful.run(None, {"x": np.float32([1, np.nan])})

np.testing.assert_array_equal(careful.run(None, {"x": x})[0], y)

# %%
# Next steps
# ----------
# - To start from a PyTorch model that calls SciPy, read
#   :ref:`sphx_glr_auto_ort_plot_scipy_assignment.py`.
# - To learn how much time the call takes, read :ref:`sphx_glr_auto_ort_plot_python_kernel_cost.py`.
# - :doc:`/kernels` lists the rules that a kernel must follow, and the limits.
