"""
Replace Abs with your own C++ kernel in ONNX Runtime
====================================================

This tutorial replaces ONNX Runtime's ``Abs`` with a kernel written in C++, and counts its calls to
prove that it ran. You need a C++17 compiler, but not ONNX Runtime's headers or libraries. The
result is a shared library that runs at full speed and needs no Python.

Two other tutorials replace ``Abs`` with a Python function, which needs no compiler but does need
Python at run time. :ref:`sphx_glr_auto_ort_plot_python_kernel.py` does it inside ONNX Runtime, and
:ref:`sphx_glr_auto_runtime_plot_replace_kernel.py` does it in a slow evaluator that is meant for
debugging.
"""

# %%
# The kernel
# ----------
# A kernel is a class that ONNX Runtime calls with a context. The context provides the inputs and
# allocates the outputs. Several threads may call the kernel at once, so our counter is atomic. The
# ``OPFERRY_OPERATORS`` macro defines the library's entry point, and lists each operator with the
# types of its inputs and outputs.

import ctypes
import subprocess
import tempfile
from pathlib import Path

# sphinx_gallery_parallel = False
import matplotlib.pyplot as plt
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
# Make the model use it
# ---------------------
# Give the node a domain and a name of your own, instead of registering your kernel as the standard
# ``Abs``. A kernel under the standard name would take over every element type, and ONNX Runtime's
# graph optimiser could still bypass it. Until the library is loaded, ONNX Runtime refuses the
# renamed node.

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
# Compile and load the library
# ----------------------------
# :func:`opferry.get_include` returns the folder that holds ``opferry/kernel.h``. There is no
# library to link against.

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
# One run raises the counter by exactly one, and the result equals NumPy's.

x = np.linspace(-3, 3, 25, dtype=np.float32)
before = count_calls()
(y,) = session.run(None, {"x": x})
print("Calls of our kernel:", count_calls() - before)

assert count_calls() - before == 1
np.testing.assert_array_equal(y, np.abs(x))
# sphinx_gallery_thumbnail_number = 2
gallery.compare(np.abs(x), {"CountedAbs": y}, x=x, xlabel="x", ylabel="|x|", title="Our own Abs")

# %%
# Measure its speed
# -----------------
# We time our kernel against the built-in one and against a plain copy of the input, for a range of
# sizes.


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
plt.show()

# %%
# For small inputs, both sessions take about the same time, which is the fixed cost of
# ``session.run``. For large inputs, all three lines come together, because memory bandwidth is the
# limit.
#
# Next steps
# ----------
# - To read attributes, give the class a constructor that takes ``opferry::Attributes``. To use ONNX
#   Runtime's threads, call ``context.parallel_for``. If the kernel throws an exception, the session
#   reports it as an ordinary error.
# - To load a library from a C++ program, read
#   :ref:`sphx_glr_auto_ort_plot_deploy_without_python.py`.
