"""
Look values up in a spline: searchsorted
========================================

A calibration curve, a tone map and a spline flow all begin by finding the interval that each
value falls in. That is ``torch.searchsorted``, which the stock exporter refuses. The usual way
around it is right, but its memory grows with the values times the knots.
"""

# %%
# The model
# ---------
# A cubic Hermite spline: a height and a slope at each knot, and a cubic between neighbours. The
# knots crowd towards zero, so no division can replace the search.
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
# By hand: count the knots below
# ------------------------------
# The number of an interval is the number of inner knots that do not exceed the value. The stock
# exporter accepts that, and builds a table that compares every value with every knot.


class CountingSpline(Spline):
    def interval(self, x):
        return (self.knots[1:-1] <= x[:, None]).sum(-1)


by_hand = torch.onnx.export(CountingSpline(*table).eval(), example, **options)

# %%
# With opferry
# ------------
# :func:`opferry.export` writes a binary search as one ``Loop``. All values take each of its steps
# together, and nine steps are enough for 500 knots. We ask both graphs for their widest tensor
# that has a row for each value.
program = opferry.export(Spline(*table).eval(), example, **options)


def cells_per_value(program):
    shapes = [value.shape for node in program.model.graph.all_nodes() for value in node.outputs]
    rows = [shape[1:] for shape in shapes if shape and not isinstance(shape[0], int)]
    return max(int(np.prod(row)) for row in rows)


for name, each in {"by hand": by_hand, "opferry": program}.items():
    print(f"{name}: {cells_per_value(each)} for each value")
assert cells_per_value(program) == 1

# %%
# Each cell of that table is an int64. For the million pixels of an image that makes 4 GB, where
# each tensor of the search takes 8 MB.
#
# Compare with SciPy
# ------------------
# The values include some that lie exactly on a knot, and both ends of the range. Both graphs
# differ from SciPy's float64 spline by the rounding of float32.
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

# %%
# Next
# ----
# - :doc:`/lowerings` covers ``searchsorted``, ``bucketize`` and the histograms built on them.
# - :ref:`sphx_glr_auto_export_plot_median_filter.py` reads a statistic from a sorted axis.
# - :ref:`sphx_glr_auto_export_plot_control_flow.py` exports loops and branches of your own.
