"""
Speed up an .onnx file without the PyTorch model
================================================

You may have an ``.onnx`` file, but not the PyTorch model that it came from.
:func:`opferry.use_native_kernels` finds the scatters, variances and logarithms in the file's graph,
and replaces them with opferry's faster native operators. It needs neither PyTorch nor example
inputs.
"""

# %%
# The file
# --------
# We write a small model in ONNX's text format, to stand for a file from any exporter. It adds up
# weighted rows by group, and returns the logarithm of each group's variance.

import tempfile
from pathlib import Path

# sphinx_gallery_parallel = False
import matplotlib.pyplot as plt
import numpy as np
import onnx
import onnxruntime

import opferry
from opferry import gallery

TEXT = """
    <ir_version: 10, opset_import: ["": 18]>
    pooling (float[N, 32] x, int64[E] rows, int64[E, 1] groups, float[E, 1] weights)
        => (float[N, 1] y) <int64[1] last = {1}> {
        picked = Gather(x, rows)
        messages = Mul(picked, weights)
        shape = Shape(messages)
        index = Expand(groups, shape)
        sums = ScatterElements <reduction = "add"> (x, index, messages)
        mean = ReduceMean(sums, last)
        distance = Sub(sums, mean)
        square = Mul(distance, distance)
        variance = ReduceMean(square, last)
        y = Log(variance)
    }"""

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1

# %%
# Rewrite the file
# ----------------
# ``use_native_kernels`` returns a new model with the same inputs and outputs, which you can save
# with ``onnx.save``. To run it you need opferry's kernel library, which
# :class:`opferry.InferenceSession` loads for you.

with tempfile.TemporaryDirectory() as folder:
    slow_file, fast_file = Path(folder, "model.onnx"), Path(folder, "fast.onnx")
    onnx.save(onnx.parser.parse_model(TEXT), slow_file)

    onnx.save(opferry.use_native_kernels(slow_file), fast_file)

    slow = onnxruntime.InferenceSession(slow_file, options)
    fast = opferry.InferenceSession(fast_file, options)
    gallery.draw_graphs({"model.onnx": slow_file, "fast.onnx": fast_file}, title="Before and after")

# %%
# Three native nodes, shown in orange, now do all the arithmetic. The remaining standard nodes only
# compute the shape that the messages would have had, so that the scatter still rejects inputs whose
# shapes do not match.
#
# Check the result
# ----------------
# The plot shows that both files agree with NumPy's float64 result, up to float32 rounding.

rng = np.random.default_rng(0)


def random_feeds(count):
    size = count // 10
    return {
        "x": rng.standard_normal((size, 32), np.float32),
        "rows": rng.integers(size, size=count),
        "groups": rng.integers(size, size=(count, 1)),
        "weights": rng.random((count, 1), np.float32),
    }


feeds = random_feeds(500)
sums = feeds["x"].astype(np.float64)
np.add.at(sums, feeds["groups"][:, 0], sums[feeds["rows"]] * feeds["weights"])
expected = np.log(sums.var(axis=1, keepdims=True))

results = {"model.onnx": slow.run(None, feeds)[0], "fast.onnx": fast.run(None, feeds)[0]}
for result in results.values():
    np.testing.assert_allclose(result, expected, atol=1e-5)
gallery.compare(expected, results, title="Both files", xlabel="group", ylabel="log variance")

# %%
# Measure the speed
# -----------------
# For scale, we also time a plain copy of ``messages``. The original file builds three tensors of
# that shape, and the rewritten file builds none.


def time_on(count):
    feeds = random_feeds(count)
    messages, target = np.ones((2, count, 32), np.float32)
    calls = {
        "model.onnx": lambda: slow.run(None, feeds),
        "fast.onnx": lambda: fast.run(None, feeds),
        "plain copy of the messages": lambda: np.copyto(target, messages),
    }
    return gallery.time_calls(calls, seconds=0.1)


sizes = [20, 200, 2000, 20_000, 100_000]
timings = [time_on(count) for count in sizes]
# sphinx_gallery_thumbnail_number = 3
gallery.plot_speed(sizes, timings, title="Before and after, on one thread", xlabel="rows")
gain = timings[-1]["model.onnx"] / timings[-1]["fast.onnx"]
print(f"On {sizes[-1]:,} rows, fast.onnx runs {gain:.0f} times as fast as model.onnx.")
plt.show()

# %%
# The gain grows with the input, because small inputs take only the fixed time of ``session.run``.
#
# What is not rewritten
# ---------------------
# Nodes are replaced only where the graph proves that the native operator computes the same result.
# If we take the first mean along the other axis, the middle of this model is no longer a variance,
# so those nodes stay as they are.

other = TEXT.replace("ReduceMean(sums, last)", "ReduceMean(sums, first)")
other = onnx.parser.parse_model(other.replace("last = {1}", "last = {1}, int64[1] first = {0}"))
native = [node.op_type for node in opferry.use_native_kernels(other).graph.node if node.domain]
print("Native nodes:", ", ".join(native))
assert native == ["Scatter", "Log"]

# %%
# Next steps
# ----------
# - :doc:`/format` lists the patterns that are rewritten.
# - To run the rewritten file from C++, read :ref:`sphx_glr_auto_ort_plot_deploy_without_python.py`.
# - If you do have the PyTorch model, read :ref:`sphx_glr_auto_ort_plot_fast_graph_network.py`.
