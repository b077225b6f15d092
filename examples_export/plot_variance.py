"""
torch.var loses its accuracy after export
=========================================

ONNX has no variance operator. Early PyTorch exporters failed on it with ``KeyError: 'var'``, and
the usual advice was to build it from simpler operators. The current exporter does that for you. But
formulas that are equal on paper are not equal in float32, and two of the three exports in this
tutorial return a wrong number without any warning.
"""

# %%
# Three ways to export a variance
# -------------------------------
# The textbook formula takes the mean of the squares and subtracts the square of the mean. The stock
# exporter subtracts the mean first, and then takes the mean of the squares. :func:`opferry.export`
# uses the same formula as the stock exporter, but guards its sums against rounding.

import matplotlib.pyplot as plt
import numpy as np
import torch

import opferry
from opferry import gallery


class Textbook(torch.nn.Module):
    def forward(self, x):
        return (x * x).mean(0) - x.mean(0) ** 2


class Variance(torch.nn.Module):
    def forward(self, x):
        return x.var(0, correction=0)


example = (torch.randn(8, 4),)
options = {"dynamic_shapes": ({0: "rows"},), "output_names": ["variance"], "verbose": False}
programs = {
    "textbook formula": torch.onnx.export(Textbook().eval(), example, **options),
    "torch.onnx.export": torch.onnx.export(Variance().eval(), example, **options),
    "opferry.export": opferry.export(Variance().eval(), example, **options),
}

# %%
# Two of them give a wrong number
# -------------------------------
# We take 200,000 readings from each of four sensors. The readings lie near 10,000, and their true
# variance is about 1.


def readings(rows, offset):
    return (offset + np.random.default_rng(0).standard_normal((rows, 4))).astype(np.float32)


x = readings(200_000, 1e4)
expected = x.astype(np.float64).var(0)
results = {name: program(torch.from_numpy(x))[0].numpy() for name, program in programs.items()}
print("The variance of each sensor:")
for name, result in {"NumPy, float64": expected, **results}.items():
    print(f"{name:18}", " ".join(f"{value:14.6f}" for value in result))

np.testing.assert_allclose(results["opferry.export"], expected, rtol=1e-6)
assert not np.allclose(results["torch.onnx.export"], expected, rtol=0.5)

# %%
# Only opferry's export agrees with NumPy. A float32 number holds about seven digits. The textbook
# formula subtracts two numbers near 1e8, so nothing is left but their rounding errors. The stock
# export avoids that subtraction, but its running sum reaches 2e9, where every reading that is added
# gets rounded to a multiple of 128. Its mean is therefore wrong, and the variance mostly measures
# that error.
#
# When it matters
# ---------------
# The next plot varies the mean of the data on the left, and the number of rows on the right.


def relative_errors(x):
    expected = x.astype(np.float64).var(0)
    results = (program(torch.from_numpy(x))[0].numpy() for program in programs.values())
    return [np.abs(result / expected - 1).max() for result in results]


offsets, lengths = np.logspace(0, 5, 6), np.logspace(1, 6, 6).astype(int)
by_offset = np.array([relative_errors(readings(200_000, offset)) for offset in offsets])
by_length = np.array([relative_errors(readings(rows, 1e4)) for rows in lengths])
assert by_offset[:, -1].max() < 1e-6 and by_length[:, -1].max() < 1e-6

figure, (left, right) = plt.subplots(1, 2, sharey=True, figsize=(8, 4.4), layout="constrained")
left.loglog(offsets, by_offset, "o-", label=list(programs))
right.loglog(lengths, by_length, "o-")
left.set(
    title="200,000 rows", xlabel="mean of the data", ylabel="relative error against float64 NumPy"
)
right.set(title="A mean of 10,000", xlabel="rows")
left.legend()
figure.suptitle("A variance in ONNX Runtime")

# %%
# The errors of the textbook formula and of the stock export grow with both, until no digit is
# correct. The error of opferry's export stays below 1e-6 everywhere.
#
# The three graphs
# ----------------
# The stock graph makes two passes over the data, one for the mean and one for the squared distances
# from it. opferry's graph does its arithmetic inside an ``If`` node, which adds a long axis in
# blocks, as :doc:`/guards` describes. On either side of that node it also takes the mean of the
# distances, which is the rounding error of the first mean, and corrects for it.

gallery.draw_graphs(programs, title="Three variances")
plt.show()

# %%
# std, var_mean and std_mean
# --------------------------
# These functions export in the same way, with any ``dim``, ``correction`` and ``keepdim``.


class Family(torch.nn.Module):
    def forward(self, x):
        return x.std(), *torch.var_mean(x, 0, keepdim=True), *torch.std_mean(x, 1, correction=2)


wide = x.astype(np.float64)
wanted = (
    wide.std(ddof=1),
    wide.var(0, ddof=1, keepdims=True),
    wide.mean(0, keepdims=True),
    wide.std(1, ddof=2),
    wide.mean(1),
)
family = opferry.export(Family().eval(), example, dynamic_shapes=({0: "rows"},))
for result, reference in zip(family(torch.from_numpy(x)), wanted, strict=True):
    np.testing.assert_allclose(result, reference, rtol=1e-6)

# %%
# Next steps
# ----------
# - To find a fault like this in your own model, read
#   :ref:`sphx_glr_auto_export_plot_wrong_numbers.py`.
# - To build an operator from simpler ones yourself, read
#   :ref:`sphx_glr_auto_export_plot_own_lowering.py`.
