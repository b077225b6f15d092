"""
What does a Python kernel cost?
===============================

A Python kernel costs the time of your function, a fixed price for each call, and the copies of its
inputs and outputs. This tutorial measures each part, so that you can tell when Python is good
enough and when to write C++.

The times below are from the machine that built this page. :doc:`/benchmarks` compares the same
costs with those of onnxruntime-extensions.
"""

# %%
# A chain of nodes
# ----------------
# ``Neg`` is about the cheapest operator there is, so nothing hides the cost of getting to it. Each
# contender runs on one thread, and its result is checked before it is timed.
import functools
import itertools

import numpy as np
import onnx
import onnxruntime

import opferry
from opferry import gallery

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
kernels = {("", "Neg"): lambda node, x: np.negative(x)}


def contenders(length):
    names = ["x", *(f"v{i}" for i in range(1, length)), "y"]
    nodes = " ".join(f"{b} = Neg({a})" for a, b in itertools.pairwise(names))
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 20]> chain (float[N] x) => (float[N] y) {{ {nodes} }}'
    )
    return {
        "built-in kernel": onnxruntime.InferenceSession(model.SerializeToString(), options),
        "Python kernel": opferry.InferenceSession(model, options, kernels=kernels),
        "Python kernel in the evaluator": opferry.Evaluator(model, kernels=kernels),
    }


def measure(runners, size):
    x = np.random.default_rng(0).random(size, np.float32)
    calls = {label: functools.partial(r.run, None, {"x": x}) for label, r in runners.items()}
    for call in calls.values():
        np.testing.assert_array_equal(call()[0], -x)  # Every chain here has an odd length.
    return gallery.time_calls(calls)


# %%
# The price of a call
# -------------------
# On four numbers there is nothing to copy or compute. The difference between 51 nodes and one,
# over 50, leaves out what ``run`` itself costs.
short, long = contenders(1), contenders(51)
one, many = measure(short, 4), measure(long, 4)
for label in one:
    node, run = 1e6 * (many[label] - one[label]) / 50, 1e6 * one[label]
    print(f"{label:31} {node:6.2f} us a node, {run:6.1f} us a run of one node")

assert long["Python kernel"].kernel_calls.total() % 51 == 0

# %%
# Inside ONNX Runtime the price is of the order of one small NumPy call. It matters in a ``Loop``
# of a million steps, and not for a few nodes of a network. The evaluator checks and copies far
# more, in Python; it is for debugging.
#
# The price of the data
# ---------------------
# A kernel may keep its inputs, while ONNX Runtime reuses its buffers. So an input is copied, unless
# it is a large array that you fed to ``run`` yourself. Each result is copied once, into ONNX
# Runtime's memory. Three nodes show both kinds of input.
sizes = [4**power for power in range(1, 11)]
three = contenders(3)
timings = [measure(three, size) for size in sizes]
gallery.plot_speed(sizes, timings, title="Three Neg nodes in a row", xlabel="float32 elements")

ratio = timings[-1]["Python kernel"] / timings[-1]["built-in kernel"]
print(f"On {sizes[-1]:,} elements the Python kernels take {ratio:.1f} times the built-in's time.")

# %%
# The lines are flat while the call dominates, and rise together once the data do. The gap on the
# right is the copies, and the new array that NumPy makes for each result. It is the worst case:
# the more a kernel computes for each element, the less they count.
#
# What this does not show
# -----------------------
# - A kernel holds Python's global lock, except where NumPy or PyTorch releases it. Threads that
#   share a session take turns in pure Python code; the rest of the graph still runs in parallel.
# - ONNX Runtime cannot fuse a served node with its neighbours, or fold it into a constant.
#
# Next
# ----
# - :ref:`sphx_glr_auto_ort_plot_cpp_kernel.py` writes a kernel that has none of these costs.
# - :ref:`sphx_glr_auto_ort_plot_native_operators.py` uses those that come with opferry.
