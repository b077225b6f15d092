"""
Export torch.median and nanmedian: a median filter
==================================================

A sliding median removes spikes from a signal and keeps its steps sharp. It takes one line of
PyTorch, but ONNX has no median operator. The usual workaround is to sort and take the middle value.
This tutorial shows where that goes wrong, and exports the original model instead.
"""

# %%
# The model
# ---------
# The sensor reports NaN when it has no reading. The filter therefore uses ``nanmedian``, which
# ignores the NaN values in each window.
import matplotlib.pyplot as plt
import numpy as np
import onnxruntime
import scipy.ndimage
import torch

import opferry
from opferry import gallery

WIDTH = 7


def windows(signal):
    padded = torch.nn.functional.pad(signal[None], (WIDTH // 2, WIDTH // 2), mode="replicate")
    return padded[0].unfold(0, WIDTH, 1)


class MedianFilter(torch.nn.Module):
    def forward(self, signal):
        return windows(signal).nanmedian(-1).values


example = (torch.linspace(0, 1, 30),)
options = {"dynamic_shapes": ({0: "length"},), "verbose": False}
with gallery.expect_error("No ONNX function found"):
    torch.onnx.export(MedianFilter().eval(), example, **options)

# %%
# A fix by hand: sort, and take the middle value
# ----------------------------------------------
# The stock exporter supports ``sort``. On a signal with no missing readings, this version gives
# exactly the same result as SciPy's median filter.


class SortFilter(torch.nn.Module):
    def forward(self, signal):
        return windows(signal).sort(-1).values[:, WIDTH // 2]


def run(program, signal):
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    return session.run(None, {"signal": signal})[0]


rng = np.random.default_rng(0)
time = np.arange(100)
complete = (np.sin(time / 9) + 2 * (time > 55) + rng.normal(0, 0.1, 100)).astype(np.float32)
complete[5::13] += 3

by_hand = torch.onnx.export(SortFilter().eval(), example, **options)
smooth = scipy.ndimage.median_filter(complete, WIDTH, mode="nearest")
np.testing.assert_array_equal(run(by_hand, complete), smooth)

# %%
# When readings are missing, the middle of the sorted window is no longer the middle of its valid
# readings. The filter then returns NaN or, worse, a plausible number that is too large. Our
# reference uses ``method="lower"``, because PyTorch takes the lower of two middle values.
signal = complete.copy()
signal[[16, 17, 19, 40, 41, 42, 43, 68, 69, 71]] = np.nan
every = np.lib.stride_tricks.sliding_window_view(np.pad(signal, WIDTH // 2, "edge"), WIDTH)
expected = np.nanquantile(every, 0.5, axis=1, method="lower")

sorted_middle = run(by_hand, signal)
print(f"Sorting gets {np.sum(sorted_middle != expected)} of {len(signal)} outputs wrong.")
assert np.nanmax(np.abs(sorted_middle - expected)) > 1

# %%
# Export it with opferry
# ----------------------
# :func:`opferry.export` takes the model as it was written. The graph sorts NaN to the end of each
# window, counts the valid readings, and picks the middle one. It does no arithmetic on the values,
# so the result equals NumPy's exactly.
program = opferry.export(MedianFilter().eval(), example, **options)
filtered = run(program, signal)
np.testing.assert_array_equal(filtered, expected)
np.testing.assert_array_equal(run(program, complete), smooth)

# %%
# In the plot, opferry's export follows NumPy everywhere. The hand-written filter is wrong around
# each of the three gaps, and lets a spike through where three readings of its window are missing.

gallery.compare(
    expected,
    {"opferry": filtered, "middle of a sort": sorted_middle},
    title="A median filter on a signal with spikes and gaps",
    xlabel="time",
)
axes = plt.gcf().axes[0]
axes.plot(signal, color="0.8", linewidth=1, zorder=0, label="signal")
axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False)
plt.show()

# %%
# Next steps
# ----------
# - :doc:`/lowerings` describes ``median``, ``kthvalue``, ``mode`` and the stable sort, and how each
#   handles ties.
# - To search in a sorted tensor, read :ref:`sphx_glr_auto_export_plot_spline_lookup.py`.
# - To find the operator behind a wrong result, read
#   :ref:`sphx_glr_auto_export_plot_wrong_numbers.py`.
