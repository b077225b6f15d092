"""
Write your own C++ kernel
=========================

This tutorial replaces ONNX Runtime's ``Abs`` with a kernel in C++, and counts its calls to prove
that it ran. It needs a C++17 compiler, but not the headers or the libraries of ONNX Runtime.
:ref:`sphx_glr_auto_ort_plot_python_kernel.py` is its twin in Python.
"""

# %%
# The kernel
# ----------
# A kernel is a class that ONNX Runtime calls with a context, which gives it the inputs and
# allocates the outputs. Calls may come from several threads at once, so the counter is atomic.
# ``OPFERRY_OPERATORS`` defines the entry point of the library, and lists each operator with the
# types of its inputs and outputs.

import ctypes
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import opferry
from opferry import gallery

SOURCE = """
#include <opferry/kernel.h>

#include <atomic>
#include <cmath>

static std::atomic<int> calls{0};

struct CountedAbs {
  void operator()(const opferry::Context& context) const {
    const auto x = context.input<float>(0);
    float* y = context.output<float>(0, x.shape);
    for (size_t i = 0; i < x.size; ++i) y[i] = std::fabs(x.data[i]);
    ++calls;
  }
};

OPFERRY_OPERATORS("my.kernels", domain) {
  domain.add<CountedAbs>("CountedAbs", {opferry::tensor<float>}, {opferry::tensor<float>});
}

OPFERRY_EXPORT int AbsCalls() { return calls; }
"""

# %%
# Point the model at it
# ---------------------
# Do not register a kernel under the name of a standard operator. It would take over every element
# type, and ONNX Runtime's fusions could still bypass it. Give the node a domain and a name of your
# own.

original = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 18]>
    absolute (float[N] x) => (float[N] y) { y = Abs(x) }""")

model = onnx.shape_inference.infer_shapes(original)  # Inference stops at a custom node.
model.opset_import.append(onnx.helper.make_opsetid("my.kernels", 1))
for node in model.graph.node:
    if (node.domain, node.op_type) == ("", "Abs"):
        node.domain, node.op_type = "my.kernels", "CountedAbs"
gallery.draw_graphs({"Before": original, "After": model}, title="Abs, replaced")

with gallery.expect_error("not a registered function/op"):
    onnxruntime.InferenceSession(model.SerializeToString())

# %%
# Compile it and load it
# ----------------------
# :func:`opferry.get_include` is the folder of the header. There is nothing to link against.

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
built_in = onnxruntime.InferenceSession(original.SerializeToString(), options)

with tempfile.TemporaryDirectory() as folder:
    source, library = Path(folder, "abs.cc"), Path(folder, "libabs.so")
    source.write_text(SOURCE)
    flags = ["-std=c++17", "-O3", "-shared", "-fPIC", "-fvisibility=hidden"]
    subprocess.run(["c++", *flags, "-I", opferry.get_include(), source, "-o", library], check=True)

    options.register_custom_ops_library(str(library))
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    count_calls = ctypes.CDLL(str(library)).AbsCalls

# %%
# Prove that it ran
# -----------------
# The result is NumPy's, and the counter has gone up by exactly one.

x = np.linspace(-3, 3, 25, dtype=np.float32)
before = count_calls()
(y,) = session.run(None, {"x": x})
print("calls:", count_calls() - before)

assert count_calls() - before == 1
np.testing.assert_array_equal(y, np.abs(x))
# sphinx_gallery_thumbnail_number = 2
gallery.compare(np.abs(x), {"CountedAbs": y}, x=x, xlabel="x", ylabel="|x|", title="Our own Abs")

# %%
# What it costs
# -------------
# A custom node adds little to the fixed cost of ``session.run``, on the left. On the right, both
# kernels are bound by memory, as the copy is.


def time_on(size):
    x, target = np.ones((2, size), np.float32)
    calls = {
        "CountedAbs": lambda: session.run(None, {"x": x}),
        "ONNX Runtime's Abs": lambda: built_in.run(None, {"x": x}),
        "plain copy": lambda: np.copyto(target, x),
    }
    return gallery.time_calls(calls, seconds=0.05)


sizes = [4**power for power in range(3, 12)]
gallery.plot_speed(sizes, [time_on(size) for size in sizes], title="Abs on one thread")

# %%
# To take attributes, give the class a constructor from ``opferry::Attributes``. To use ONNX
# Runtime's threads, call ``context.parallel_for``. An exception becomes an ordinary error of the
# session.
#
# Next
# ----
# - :ref:`sphx_glr_auto_ort_plot_python_kernel.py` does the same with no compiler.
# - :ref:`sphx_glr_auto_ort_plot_deploy_without_python.py` loads a library from a C++ program.
