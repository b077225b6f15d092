"""
"KeyError: 'var'": compose an operator that ONNX lacks
======================================================

ONNX has no variance. Early PyTorch exporters stopped at it with ``KeyError: 'var'``, and the
usual advice was to compose it from simpler operators. Today's exporter does that for you. But
compositions that are equal on paper are not equal in float32, and two of the three below give a
wrong number without a word.
"""

# %%
# Three ways to export a variance
# -------------------------------
# The textbook formula is the mean of the squares minus the square of the mean. The stock exporter
# subtracts the mean first. :func:`opferry.export` does so too, but in float64.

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


example, sizes = (torch.randn(8, 4),), ({0: "rows"},)
programs = {
    "textbook": torch.onnx.export(Textbook().eval(), example, dynamic_shapes=sizes, verbose=False),
    "stock": torch.onnx.export(Variance().eval(), example, dynamic_shapes=sizes, verbose=False),
    "opferry": opferry.export(Variance(), example, dynamic_shapes=sizes),
}

# %%
# The wrong number
# ----------------
# Take 200,000 readings of four sensors, each near 10,000 with variance 1.


def readings(rows, offset):
    return (offset + np.random.default_rng(0).standard_normal((rows, 4))).astype(np.float32)


x = readings(200_000, 1e4)
expected = x.astype(np.float64).var(0)
results = {name: program(torch.from_numpy(x))[0].numpy() for name, program in programs.items()}
for name, result in {"NumPy, float64": expected, **results}.items():
    print(f"{name:15}", " ".join(f"{value:14.6f}" for value in result))

np.testing.assert_allclose(results["opferry"], expected, rtol=1e-6)
assert not np.allclose(results["stock"], expected, rtol=0.5)

# %%
# A float32 holds seven digits. The textbook formula subtracts two numbers near 1e8, so their
# rounding errors are all that is left. The stock export avoids that, but its running sum reaches
# 2e9, where each reading is rounded to a multiple of 128. So its mean is off, and the variance
# measures that error.
#
# When it matters
# ---------------
# The error grows with the offset and with the length.


def relative_error(program, x):
    expected = x.astype(np.float64).var(0)
    return np.abs(program(torch.from_numpy(x))[0].numpy() / expected - 1).max()


offsets, lengths = np.logspace(0, 5, 11), np.logspace(1, 6, 11).astype(int)
figure, (left, right) = plt.subplots(1, 2, sharey=True, figsize=(8, 4.4), layout="constrained")
for name, program in programs.items():
    by_offset = [relative_error(program, readings(200_000, offset)) for offset in offsets]
    by_length = [relative_error(program, readings(rows, 1e4)) for rows in lengths]
    left.loglog(offsets, by_offset, "o-", label=name)
    right.loglog(lengths, by_length, "o-")
    assert name != "opferry" or max(by_offset + by_length) < 1e-6
left.set(title="200,000 rows", xlabel="offset", ylabel="relative error against float64 NumPy")
right.set(title="Offset 10,000", xlabel="rows")
left.legend()
figure.suptitle("A variance in ONNX Runtime")

# %%
# The graphs
# ----------
# opferry's graph makes the stock exporter's two passes, between casts to float64 and back.

gallery.draw_graphs(programs, title="Three variances")

# %%
# The whole family
# ----------------
# ``std``, ``var_mean`` and ``std_mean`` export in the same way, with any ``dim``, ``correction``
# and ``keepdim``.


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
family = opferry.export(Family(), example, dynamic_shapes=sizes)
for result, reference in zip(family(torch.from_numpy(x)), wanted, strict=True):
    np.testing.assert_allclose(result, reference, rtol=1e-6)

# %%
# Next
# ----
# - Find such a fault in your own model: :ref:`sphx_glr_auto_export_plot_wrong_numbers.py`.
# - Compose an operator yourself: :ref:`sphx_glr_auto_export_plot_own_lowering.py`.
