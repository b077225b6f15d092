"""
Measure the speed and accuracy of the native Log
================================================

A faster logarithm is useful only if it is also accurate. This tutorial measures the error of
opferry's native ``Log`` kernel, and then times it against ONNX Runtime's ``Log``, NumPy's and a
plain copy.
"""

# %%
# Create the two sessions
# -----------------------
# :func:`opferry.use_native_kernels` replaces the standard node with the native one. Both sessions
# get one thread, because NumPy uses one.

from functools import partial

# sphinx_gallery_parallel = False
import matplotlib.pyplot as plt
import numpy as np
import onnx
import onnxruntime

import opferry
from opferry import gallery

model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 18]>
    logarithm (float[N] x) => (float[N] y) { y = Log(x) }""")
native_model = opferry.use_native_kernels(model)
gallery.draw_graphs({"Standard": model, "Native": native_model}, title="Log")

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
built_in = onnxruntime.InferenceSession(model.SerializeToString(), options)
native = opferry.InferenceSession(native_model, options)

logs = {
    "opferry::Log": lambda x: native.run(None, {"x": x})[0],
    "ONNX Runtime's Log": lambda x: built_in.run(None, {"x": x})[0],
    "numpy.log": np.log,
}

# %%
# Measure the error
# -----------------
# We measure the error in units in the last place (ULP). One ULP is the gap between two neighbouring
# float32 numbers, so a perfectly rounded result is off by at most 0.5 ULP. The inputs are spread
# evenly over all normal positive float32 numbers, and the reference is the float64 logarithm.

x = np.arange(0x00800000, 0x7F800000, 1024, dtype=np.uint32)
x = (x + np.random.default_rng(0).integers(1024, size=x.size, dtype=np.uint32)).view(np.float32)
exact = np.log(x.astype(np.float64))
ulp = np.spacing(np.abs(exact).astype(np.float32))
errors = {name: np.abs(log(x) - exact) / ulp for name, log in logs.items()}

_, axes = plt.subplots(figsize=(7, 4.9), layout="constrained")
for name, error in errors.items():
    print(f"{name:20} largest error: {error.max():.2f} ULP")
    axes.plot(np.arange(-126, 128), error.reshape(254, -1).max(axis=1), label=name)
axes.set(title="The largest error between two powers of two", xlabel="log2 of x", ylabel="ULP")
axes.legend()
assert errors["opferry::Log"].max() < 1

# %%
# The errors are largest near x = 1, in the middle of the plot, where the logarithm is close to
# zero. The native kernel stays below 1 ULP there too, and opferry's tests can check that bound for
# every float32 number.
#
# Measure the speed
# -----------------
# A logarithm has to read its input and write its output, so it cannot be faster than a plain copy.

rng = np.random.default_rng(0)
sizes = [4**power for power in range(3, 11)]
timings = []
for size in sizes:
    x = rng.uniform(0.01, 10, size).astype(np.float32)
    calls = {name: partial(log, x) for name, log in logs.items()}
    calls["plain copy"] = partial(np.copyto, x.copy(), x)
    timings.append(gallery.time_calls(calls, seconds=0.15))

# sphinx_gallery_thumbnail_number = 3
gallery.plot_speed(sizes, timings, title="The float32 logarithm on one thread")
for name, seconds in timings[-1].items():
    print(f"{name:20} {1e6 * seconds:6.0f} microseconds for {sizes[-1]} elements")
plt.show()

# %%
# For small inputs, both sessions take the fixed time of ``session.run``, and the kernel makes no
# difference. For large inputs, the native kernel comes closest to the copy. It chooses the widest
# SIMD instructions that the processor has when the session is created, so the gaps depend on your
# machine.
#
# Next steps
# ----------
# - For a much larger gain on a whole model, read
#   :ref:`sphx_glr_auto_ort_plot_fast_graph_network.py`.
# - :doc:`/benchmarks` has careful measurements, with the hardware that they were made on.
