"""
How fast and how exact is the native Log?
=========================================

A faster logarithm is worth having only if it is as exact. This tutorial measures the error of
``opferry::Log`` in units of the last place, then times it against ONNX Runtime's ``Log``, NumPy's
and a plain copy.
"""

# %%
# Two sessions
# ------------
# :func:`opferry.use_native_kernels` swaps the standard node for the native one. Both sessions get
# one thread, as NumPy has.

from functools import partial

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
# The error
# ---------
# A unit in the last place (ULP) is the gap between two neighbouring float32 numbers. A perfectly
# rounded result is off by at most 0.5 ULP. The inputs here are spread evenly over the bit patterns
# of all normal positive numbers, and the reference is the float64 logarithm.

x = np.arange(0x00800000, 0x7F800000, 1024, dtype=np.uint32)
x = (x + np.random.default_rng(0).integers(1024, size=x.size, dtype=np.uint32)).view(np.float32)
exact = np.log(x.astype(np.float64))
ulp = np.spacing(np.abs(exact).astype(np.float32))
errors = {name: np.abs(log(x) - exact) / ulp for name, log in logs.items()}

_, axes = plt.subplots(figsize=(7, 4.9), layout="constrained")
for name, error in errors.items():
    print(f"{name:20} at most {error.max():.2f} ULP")
    axes.plot(np.arange(-126, 128), error.reshape(254, -1).max(axis=1), label=name)
axes.set(title="The largest error between two powers of two", xlabel="exponent of x", ylabel="ULP")
axes.legend()
assert errors["opferry::Log"].max() < 1

# %%
# The error peaks near x = 1, where the result is small. The native kernel stays under 1 ULP there
# too, and that bound has been checked on every float32.
#
# The speed
# ---------
# A logarithm has to read its input and write its output, so a plain copy is the floor.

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

# %%
# On the left, both sessions pay only the fixed cost of ``session.run``, and the kernel does not
# matter. On the right, the native kernel is the nearest to the copy. It picks AVX-512, AVX2 or
# portable code when the session is created, so the gaps depend on the processor.
#
# Next
# ----
# - :ref:`sphx_glr_auto_ort_plot_fast_graph_network.py` gains much more, on a whole model.
# - :doc:`/benchmarks` has the figures from a quiet machine.
