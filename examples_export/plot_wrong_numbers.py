"""
The export gives wrong numbers: find the operator
=================================================

Sometimes a model exports and ONNX Runtime runs it, but the output differs from PyTorch's. Usually a
single operator was translated wrongly, and every later operator inherits its error. This tutorial
uses :func:`opferry.verify` to find that operator and the line of code that calls it.
"""

# %%
# A model that exports wrongly
# ----------------------------
# This network sums its features over 2 x 2 windows, by calling average pooling with
# ``divisor_override=1``. The stock exporter silently ignores that argument.

import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.nn.functional as F

import opferry
from opferry import gallery


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(16, 16), torch.nn.Linear(8, 8)

    def forward(self, image):
        x = torch.tanh(self.first(image))
        x = x * x
        x = F.avg_pool2d(x, 2, divisor_override=1)
        x = torch.sin(self.second(x))
        return x.cumsum(-1)


torch.manual_seed(0)
model, image = Counter().eval(), torch.randn(1, 1, 8, 16)
stock = torch.onnx.export(model, (image,), verbose=False)
(wrong,) = stock(image)
print(f"Largest difference from PyTorch: {(wrong - model(image)).abs().max():.2f}")

# %%
# Find the operator
# -----------------
# That difference is far too large to be rounding. Pass the model and the program that the exporter
# returned to ``verify``. It runs both on the example inputs, and on any other inputs that you pass.

report = opferry.verify(model, stock)
print(report)
assert [finding.operator for finding in report.findings] == ["torch.nn.functional.avg_pool2d"]

# %%
# The report names ``avg_pool2d`` and its line in ``forward``.
#
# Follow the error through the model
# ----------------------------------
# ``report.steps`` holds two errors for each operator. ``error`` compares the two runs as they are,
# so it includes the error that the operator inherits. For ``own_error``, the PyTorch operator is
# given exactly the inputs that it had in ONNX Runtime, so that only its own error remains.

labels = [step.operator.rpartition(".")[2].strip("_") for step in report.steps]
places = np.arange(len(labels))
figure, axes = plt.subplots(figsize=(7, 4.9), layout="constrained")
axes.plot(places, [step.error for step in report.steps], "o-", label="total error")
axes.plot(places, [step.own_error for step in report.steps], "x--", label="own error")
axes.set_yscale("symlog", linthresh=1e-8)
axes.set_ylim(-2e-9, 10)
axes.set_xticks(places, labels)
axes.set(title="Where the numbers go wrong", xlabel="operator", ylabel="relative error")
axes.legend()

assert [step.own_error > 1e-4 for step in report.steps] == [name == "avg_pool2d" for name in labels]

# %%
# The total error jumps at ``avg_pool2d`` and stays high. The own error is high only there, so the
# operators after it are correct.
#
# Fix it
# ------
# :func:`opferry.export` translates this operator correctly. It also runs the same check on every
# export, and raises an error instead of writing a wrong file. The plot compares both exports with a
# NumPy version of the model.

(right,) = opferry.export(model, (image,))(image)

weights = {name: value.double().numpy() for name, value in model.state_dict().items()}
x = np.tanh(image.numpy() @ weights["first.weight"].T + weights["first.bias"]) ** 2
x = x.reshape(1, 1, 4, 2, 8, 2).sum((3, 5))
expected = np.sin(x @ weights["second.weight"].T + weights["second.bias"]).cumsum(-1)
np.testing.assert_allclose(right, expected, atol=1e-5)

results = {"torch.onnx.export": wrong, "opferry.export": right}
gallery.compare(expected, results, title="The output in ONNX Runtime")
plt.show()

# %%
# If you have only the .onnx file
# -------------------------------
# A saved model holds no example inputs, so you have to pass some. ``verify`` can then tell you that
# the outputs differ, but not which operator causes it.

report = opferry.verify(model, stock.model_proto, (image,))
print(report)
assert not report.ok

# %%
# Next steps
# ----------
# - :doc:`/checking` explains the tolerances, how ties and random operators are handled, and what
#   the check cannot see.
# - For a file that lost accuracy when it was quantised, read
#   :ref:`sphx_glr_auto_export_plot_quantised_embeddings.py`.
# - For a fault that appears only on large inputs, read
#   :ref:`sphx_glr_auto_export_plot_index_add_race.py`.
