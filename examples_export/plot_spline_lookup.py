"""
Export torch.searchsorted: look values up in a spline
=====================================================

Calibration curves, tone maps and spline flows all start by finding the interval that each value
falls in. They do that with ``torch.searchsorted``, which ``torch.onnx.export`` does not support.
The usual workaround gives the right result, but can need gigabytes of memory. This tutorial exports
a binary search instead.
"""

# %%
# The model
# ---------
# The model is a cubic Hermite spline. It has a height and a slope at each knot, and a cubic
# polynomial between neighbouring knots. The knots are unevenly spaced, so the interval cannot be
# found by a simple division.
import matplotlib.pyplot as plt
import numpy as np
import onnxruntime
import scipy.interpolate
import torch

import opferry
from opferry import gallery


class Spline(torch.nn.Module):
    def __init__(self, knots, heights, slopes):
        super().__init__()
        self.knots, self.heights, self.slopes = (
            torch.nn.Buffer(torch.tensor(each)) for each in (knots, heights, slopes)
        )

    def interval(self, x):
        return torch.searchsorted(self.knots[1:-1], x, right=True)

    def forward(self, x):
        k = self.interval(x)
        width = self.knots[k + 1] - self.knots[k]
        t = (x - self.knots[k]) / width
        rise = self.heights[k + 1] - self.heights[k]
        bend = (1 - t) * (self.slopes[k] * width - rise) - t * (self.slopes[k + 1] * width - rise)
        return self.heights[k] + t * (rise + (1 - t) * bend)


knots = np.linspace(0, 2, 500, dtype=np.float32) ** 2
heights = np.sin(5 * knots) * np.exp(-knots)
table = knots, heights, 5 * np.cos(5 * knots) * np.exp(-knots) - heights

example = (torch.linspace(0, 4, 10),)
options = {"dynamic_shapes": ({0: "values"},), "verbose": False}
with gallery.expect_error("No ONNX function found"):
    torch.onnx.export(Spline(*table).eval(), example, **options)

# %%
# A fix by hand: count the knots below each value
# -----------------------------------------------
# The index of a value's interval is the number of inner knots that are less than or equal to it.
# The stock exporter accepts this version, but its graph compares every value with every knot.


class CountingSpline(Spline):
    def interval(self, x):
        return (self.knots[1:-1] <= x[:, None]).sum(-1)


by_hand = torch.onnx.export(CountingSpline(*table).eval(), example, **options)

# %%
# Export it with opferry
# ----------------------
# :func:`opferry.export` writes a binary search as one ``Loop`` node. Each step handles all values
# at once, and nine steps are enough for 500 knots. To compare the memory of the two graphs, we find
# how many elements their largest tensor holds for each input value.
program = opferry.export(Spline(*table).eval(), example, **options)


def cells_per_value(program):
    shapes = [value.shape for node in program.model.graph.all_nodes() for value in node.outputs]
    rows = [shape[1:] for shape in shapes if shape and not isinstance(shape[0], int)]
    return max(int(np.prod(row)) for row in rows)


for name, each in {"by hand": by_hand, "opferry": program}.items():
    print(f"Elements for each input value, {name}: {cells_per_value(each)}")
assert cells_per_value(program) == 1

# %%
# Those elements are int64. For the million pixels of an image, the hand-written version therefore
# builds a tensor of 4 GB, while the largest tensor of the binary search takes 8 MB.
#
# Compare with SciPy
# ------------------
# The test values include both ends of the range, and some that lie exactly on a knot. The plot
# shows that both graphs differ from SciPy's float64 spline only by float32 rounding.
x = np.sort(np.concatenate([np.linspace(0, 4, 80, dtype=np.float32), knots[::25]]))
expected = scipy.interpolate.CubicHermiteSpline(*np.float64(table))(x)

results = {}
for name, each in {"opferry": program, "by hand": by_hand}.items():
    session = onnxruntime.InferenceSession(each.model_proto.SerializeToString())
    results[name] = session.run(None, {"x": x})[0]
    np.testing.assert_allclose(results[name], expected, atol=2e-7)

gallery.compare(
    expected, results, title="A spline of 500 uneven knots", x=x, xlabel="x", reference="SciPy"
)
plt.show()

# %%
# Next steps
# ----------
# - :doc:`/lowerings` describes ``searchsorted``, ``bucketize`` and the histograms that use them.
# - To export a median, read :ref:`sphx_glr_auto_export_plot_median_filter.py`.
# - To export loops and branches of your own, read :ref:`sphx_glr_auto_export_plot_control_flow.py`.
