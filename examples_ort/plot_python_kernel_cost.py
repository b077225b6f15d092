"""
How much time does a Python kernel cost?
========================================

A Python kernel takes the time of your function, plus a fixed overhead for each call, plus the time
to copy its inputs and outputs. This tutorial measures the overhead and the copies, so that you can
tell when Python is fast enough and when to write C++.

The times below come from the machine that built this page. :doc:`/benchmarks` compares the same
costs with those of onnxruntime-extensions.
"""

# %%
# A chain of nodes
# ----------------
# We use a chain of ``Neg`` nodes, because that operator does so little work that the overhead
# stands out. We run it in three ways, each on one thread, and check every result before we time it.
import functools
import itertools

# sphinx_gallery_parallel = False
import matplotlib.pyplot as plt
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
# The overhead of a call
# ----------------------
# With an input of four numbers, there is almost nothing to copy or compute. To leave out the cost
# of ``run`` itself, we subtract the time of one node from the time of 51 nodes, and divide by 50.
short, long = contenders(1), contenders(51)
one, many = measure(short, 4), measure(long, 4)
print(f"{'Microseconds':31} {'for each node':>14} {'for a run of one node':>22}")
for label in one:
    node, run = 1e6 * (many[label] - one[label]) / 50, 1e6 * one[label]
    print(f"{label:31} {node:14.2f} {run:22.1f}")

assert long["Python kernel"].kernel_calls.total() % 51 == 0

# %%
# Inside ONNX Runtime, a Python node costs about as much as one small NumPy call. That matters in a
# ``Loop`` with a million steps, but not for a few nodes of a network. The evaluator is much slower
# because it does all its checking and copying in Python, so use it only for debugging.
#
# The cost of copying
# -------------------
# ONNX Runtime reuses its buffers, but a kernel is allowed to keep its inputs. Each input is
# therefore copied, unless it is a large array that you passed to ``run`` yourself. Each result is
# copied once, into ONNX Runtime's memory. A chain of three nodes has both kinds of input.
sizes = [4**power for power in range(1, 11)]
three = contenders(3)
timings = [measure(three, size) for size in sizes]
gallery.plot_speed(sizes, timings, title="Three Neg nodes in a row", xlabel="float32 elements")

ratio = timings[-1]["Python kernel"] / timings[-1]["built-in kernel"]
print(f"On {sizes[-1]:,} elements, Python takes {ratio:.1f} times as long as the built-in.")
plt.show()

# %%
# The lines are flat for small inputs, where the overhead of the call dominates, and they rise
# together for large inputs. The gap that remains on the right comes from the copies, and from the
# new array that NumPy allocates for each result. This is the worst case. The more a kernel computes
# for each element, the less the copies matter.
#
# Costs that this does not show
# -----------------------------
# - A kernel holds Python's global interpreter lock (GIL), except where NumPy or PyTorch releases
#   it. Threads that share a session take turns in pure Python code, while the rest of the graph
#   still runs in parallel.
# - ONNX Runtime cannot fuse a Python node with its neighbours, or fold it into a constant.
#
# Next steps
# ----------
# - To write a kernel that has none of these costs, read
#   :ref:`sphx_glr_auto_ort_plot_cpp_kernel.py`.
# - To use the C++ kernels that come with opferry, read
#   :ref:`sphx_glr_auto_ort_plot_native_operators.py`.
