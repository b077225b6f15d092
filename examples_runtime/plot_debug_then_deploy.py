"""
Debug a Python kernel, then run it in ONNX Runtime
==================================================

:class:`opferry.Evaluator` and :class:`opferry.InferenceSession` accept the same Python kernels. The
evaluator is slow, but it can show you any value inside the graph, and it lets you swap a kernel
between two runs. This tutorial finds a bug in a kernel with the evaluator, and then runs the
corrected function in ONNX Runtime.

The model raises an alarm when a temperature is far from its moving average.
"""

# %%
# The model raises false alarms
# -----------------------------
# The readings have one spike, at step 40, so we expect one alarm. Our first kernel for the moving
# average is the obvious call to ``np.convolve``.
import matplotlib.pyplot as plt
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
print("Alarms at steps:", np.flatnonzero(alarm))
assert alarm.sum() > 1

# %%
# Look inside the graph
# ---------------------
# The model finds the spike, but it also raises alarms at both ends. The evaluator's ``run`` accepts
# the name of any value in the main graph, so we can ask for the average itself. You can also put a
# ``breakpoint()`` in the kernel.
evaluator.register_custom_kernel("demo", "MovingAverage", first_try)
(faulty,) = evaluator.run(["average"], feeds)
print("First readings:", readings[:5].round(1))
print("First averages:", faulty[:5].round(1))


# %%
# The first average is only four sevenths of the readings, because ``np.convolve`` pads the signal
# with zeros. The corrected kernel repeats the first and last reading instead. We register it on the
# same evaluator.
def moving_average(node, x):
    width = onnx.helper.get_node_attr_value(node, "width")
    padded = np.pad(x, (width // 2, (width - 1) // 2), mode="edge")
    return np.convolve(padded, np.ones(width, x.dtype) / width, mode="valid")


evaluator.register_custom_kernel("demo", "MovingAverage", moving_average)
average, alarm = evaluator.run(["average", "alarm"], feeds)
print("Alarms at steps:", np.flatnonzero(alarm))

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
plt.show()

# %%
# Only the real alarm is left. In the plot, the corrected kernel follows SciPy's moving average, and
# the first one falls away from it over three steps at each end.
#
# Run the same function in ONNX Runtime
# -------------------------------------
# Only the class changes. ``Sub``, ``Abs`` and ``Greater`` now run in ONNX Runtime's C++ kernels, so
# ``kernel_calls`` lists just our Python kernel.
#
# ONNX Runtime must know the type of each value before it runs, which is why the model declares
# ``float[N] average``. Without that declaration, the session infers the type from the neighbouring
# nodes, and raises an error if the kernel returns a different one.
session = opferry.InferenceSession(model, kernels={("demo", "MovingAverage"): moving_average})
(deployed,) = session.run(None, feeds)
print("Alarms at steps:", np.flatnonzero(deployed))
print("Kernel calls:", dict(session.kernel_calls))

np.testing.assert_array_equal(deployed, np.abs(readings - expected) > 1.5)
assert session.kernel_calls == {"python:cpu:demo:MovingAverage": 1}

# %%
# Next steps
# ----------
# - To see how the session calls your function, read :ref:`sphx_glr_auto_ort_plot_python_kernel.py`.
# - To learn how much time that takes, read :ref:`sphx_glr_auto_ort_plot_python_kernel_cost.py`.
# - If the target machine has no Python, read :ref:`sphx_glr_auto_ort_plot_cpp_kernel.py`.
