"""
Run a Python function as a kernel inside ONNX Runtime
=====================================================

ONNX Runtime takes new kernels only as compiled libraries. :class:`opferry.InferenceSession` is an
``onnxruntime.InferenceSession`` that takes Python functions too. The graph stays in ONNX Runtime,
which calls back into Python for the nodes that you name and for no others.

This tutorial serves an operator that ONNX Runtime has never heard of, replaces its own ``Abs``,
and proves that both functions ran.
"""

# %%
# "is not a registered function/op"
# ---------------------------------
# The model computes the cube root of ``|2x|``. ``Cbrt`` is no ONNX operator, so it cannot load.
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
# Two kernels
# -----------
# A kernel takes the node and one array for each input. ``kernels`` maps a domain and an operator
# to one; the empty domain is that of the standard operators.
def cube_root(node, x):
    return np.cbrt(x)


def my_abs(node, x):
    return np.where(x < 0, -x, x)


kernels = {("demo", "Cbrt"): cube_root, ("", "Abs"): my_abs}
session = opferry.InferenceSession(model, kernels=kernels)
(y,) = session.run(None, {"x": x})
print(dict(session.kernel_calls))

expected = np.abs(2 * x.astype(np.float64)) ** (1 / 3)
np.testing.assert_allclose(y, expected, rtol=1e-6)
assert session.kernel_calls == {"python:cpu:ai.onnx:Abs": 1, "python:cpu:demo:Cbrt": 1}

# %%
# Each function was called once, and the result is right to float32's last digit.
gallery.compare(
    expected, {"ONNX Runtime": y}, x=x, xlabel="x", ylabel="y", title="Two Python kernels"
)

# %%
# What ONNX Runtime ran
# ---------------------
# For a second witness, ask ONNX Runtime itself. Your ``SessionOptions`` apply as usual: these
# save its profile, and the graph as it stands after optimisation.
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

ran = {e["name"]: e["args"]["op_name"] for e in events if e["name"].endswith("_kernel_time")}
print(ran)
assert list(ran.values()) == ["Add", "PythonKernel", "PythonKernel"]

gallery.draw_graphs(
    {"your model": model, "inside the session": optimised}, title="Two nodes call Python"
)

# %%
# The session works on a copy of the model, in which each served node has become a
# ``PythonKernel``. A node that kept the name ``Abs`` could be folded into a constant or fused with
# its neighbour, and your function would be skipped. No optimiser knows the new name.
#
# When a kernel raises
# --------------------
# The error names the node, and has your exception as its ``__cause__``. The session goes on
# working. ONNX Runtime would log the failure as well, which these options turn off.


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
# Next
# ----
# - :ref:`sphx_glr_auto_ort_plot_scipy_assignment.py` starts from a PyTorch model that calls SciPy.
# - :ref:`sphx_glr_auto_ort_plot_python_kernel_cost.py` measures what the call costs.
# - :doc:`/kernels` has the contract and the limits.
