"""
Debug a kernel in the evaluator, then run it in ONNX Runtime
============================================================

:class:`opferry.Evaluator` and :class:`opferry.InferenceSession` take the same kernels. The
evaluator is slow, but it is plain Python: it shows any value inside the graph, and swaps a kernel
between two runs. So get the kernel right there, and hand it to ONNX Runtime unchanged.

The model here raises an alarm when a temperature strays from its moving average.
"""

# %%
# Alarms that should not be there
# -------------------------------
# The readings have one spike, at step 40. The first kernel is the obvious line of NumPy.
import numpy as np
import onnx
import scipy.ndimage

import opferry
from opferry import gallery

model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 20, "demo": 1]>
    monitor (float[N] readings) => (bool[N] alarm) <float limit = {1.5}, float[N] average> {
        average = demo.MovingAverage<width = 7>(readings)
        difference = Sub(readings, average)
        distance = Abs(difference)
        alarm = Greater(distance, limit)
    }
""")
noise = np.random.default_rng(0).normal(0, 0.1, 80)
readings = (20 + 2 * np.sin(np.arange(80) / 9) + noise).astype(np.float32)
readings[40] += 3
feeds = {"readings": readings}


def first_try(node, x):
    width = onnx.helper.get_node_attr_value(node, "width")
    return np.convolve(x, np.ones(width, x.dtype) / width, mode="same")


evaluator = opferry.Evaluator(model, kernels={("demo", "MovingAverage"): first_try})
(alarm,) = evaluator.run(None, feeds)
print("alarms at", np.flatnonzero(alarm))
assert alarm.sum() > 1

# %%
# Look inside the graph
# ---------------------
# The spike is found, but both ends raise alarms too. ``run`` accepts the name of any value in the
# main graph, not only of its outputs, so ask for the average itself. A ``breakpoint()`` in the
# kernel works as well.
evaluator.register_custom_kernel("demo", "MovingAverage", first_try)
(faulty,) = evaluator.run(["average"], feeds)
print("readings:", readings[:5].round(1))
print("average: ", faulty[:5].round(1))


# %%
# The average starts at four sevenths of the readings: ``np.convolve`` fills the window with zeros
# beyond each end. Repeat the first and last reading instead, and put the new kernel into the same
# evaluator.
def moving_average(node, x):
    width = onnx.helper.get_node_attr_value(node, "width")
    padded = np.pad(x, (width // 2, (width - 1) // 2), mode="edge")
    return np.convolve(padded, np.ones(width, x.dtype) / width, mode="valid")


evaluator.register_custom_kernel("demo", "MovingAverage", moving_average)
average, alarm = evaluator.run(["average", "alarm"], feeds)
print("alarms at", np.flatnonzero(alarm))

expected = scipy.ndimage.uniform_filter1d(readings.astype(np.float64), 7, mode="nearest")
np.testing.assert_allclose(average, expected, rtol=1e-6)
assert np.flatnonzero(alarm).tolist() == [40]

gallery.compare(
    expected,
    {"corrected kernel": average, "first try": faulty},
    xlabel="step",
    ylabel="average temperature",
    reference="SciPy",
    title="The first kernel is wrong at both ends",
)

# %%
# The same function in ONNX Runtime
# ---------------------------------
# Only the class changes. ``Sub``, ``Abs`` and ``Greater`` now run in C++, so the counts list just
# the one Python kernel.
#
# ONNX Runtime must know each value's type before it runs. That is why the model declares
# ``float[N] average``. Without a declaration the session deduces a type from the nodes around the
# value, and reports a kernel that returns another.
session = opferry.InferenceSession(model, kernels={("demo", "MovingAverage"): moving_average})
(deployed,) = session.run(None, feeds)
print("alarms at", np.flatnonzero(deployed))
print(dict(session.kernel_calls))

np.testing.assert_array_equal(deployed, np.abs(readings - expected) > 1.5)
assert session.kernel_calls == {"python:cpu:demo:MovingAverage": 1}

# %%
# Next
# ----
# - :ref:`sphx_glr_auto_ort_plot_python_kernel.py` shows what the session does to the graph.
# - :ref:`sphx_glr_auto_ort_plot_python_kernel_cost.py` measures what the call costs.
# - :ref:`sphx_glr_auto_ort_plot_cpp_kernel.py` is the step after, for a machine without Python.
