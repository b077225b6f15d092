"""
Remove spikes with a median filter
==================================

A sliding median takes spikes out of a signal and keeps its steps sharp. It is one line of
PyTorch, but ONNX has no median. A sort stands in for it only as long as no reading is missing.
"""

# %%
# The model
# ---------
# The sensor reports NaN when it has no reading, so the filter uses ``nanmedian``: the median of
# those readings of a window that exist.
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
# By hand: sort, and take the middle
# ----------------------------------
# The stock exporter can sort, and on a complete signal this gives SciPy's median filter exactly.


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
# With gaps it fails. The middle of a window is no longer the middle of its readings, so the filter
# returns NaN or, worse, a plausible number that is too large. NumPy gives the reference; of two
# middle readings, PyTorch takes the lower.
signal = complete.copy()
signal[[16, 17, 19, 40, 41, 42, 43, 68, 69, 71]] = np.nan
every = np.lib.stride_tricks.sliding_window_view(np.pad(signal, WIDTH // 2, "edge"), WIDTH)
expected = np.nanquantile(every, 0.5, axis=1, method="lower")

sorted_middle = run(by_hand, signal)
print("wrong by hand:", np.sum(sorted_middle != expected), "of", len(signal))
assert np.nanmax(np.abs(sorted_middle - expected)) > 1

# %%
# With opferry
# ------------
# :func:`opferry.export` takes the model as it was written. It sorts NaN to the end, counts the
# readings of each window, and picks the middle one of those. No arithmetic touches a value, so the
# result is equal to the last bit.
program = opferry.export(MedianFilter().eval(), example, **options)
filtered = run(program, signal)
np.testing.assert_array_equal(filtered, expected)
np.testing.assert_array_equal(run(program, complete), smooth)

# %%
# The hand-written filter lets a spike through wherever three readings of its window are missing.
import matplotlib.pyplot as plt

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
# Next
# ----
# - :doc:`/lowerings` covers ``median``, ``kthvalue``, ``mode``, the stable sort and their ties.
# - :ref:`sphx_glr_auto_export_plot_spline_lookup.py` searches a sorted axis.
# - :ref:`sphx_glr_auto_export_plot_wrong_numbers.py` finds the operator behind a wrong result.
