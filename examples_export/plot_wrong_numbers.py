"""
The export gives wrong numbers: find the operator
=================================================

The model exports, ONNX Runtime runs it, and the output differs from PyTorch's. One operator is
wrong, and every later one inherits its error. :func:`opferry.verify` names the first, with its
line.
"""

# %%
# The wrong number
# ----------------
# This network sums its features over windows, by setting the divisor of an average to 1. The
# stock exporter ignores that argument.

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
# Find it
# -------
# Give ``verify`` the model and the program that the exporter returned. It tries the example
# inputs, and any more that you pass.

report = opferry.verify(model, stock)
print(report)
assert [finding.operator for finding in report.findings] == ["torch.nn.functional.avg_pool2d"]

# %%
# The error along the graph
# -------------------------
# ``report.steps`` holds two errors for each operator. One compares the two runs as they are, and
# stays high after the fault. For the other, PyTorch's operator gets the very inputs that ONNX
# Runtime's had, so only an operator that is wrong itself stands out.

labels = [step.operator.rpartition(".")[2].strip("_") for step in report.steps]
places = np.arange(len(labels))
figure, axes = plt.subplots(figsize=(7, 4.9), layout="constrained")
axes.plot(places, [step.error for step in report.steps], "o-", label="with what it inherits")
axes.plot(places, [step.own_error for step in report.steps], "x--", label="its own")
axes.set_yscale("symlog", linthresh=1e-8)
axes.set_ylim(-2e-9, 10)
axes.set_xticks(places, labels)
axes.set(title="Where the numbers go wrong", xlabel="operator", ylabel="relative error")
axes.legend()

assert [step.own_error > 1e-4 for step in report.steps] == [name == "avg_pool2d" for name in labels]

# %%
# Fix it
# ------
# :func:`opferry.export` translates this operator correctly. It also makes the same check by
# default, so it raises an error where it would be wrong. We hold it against NumPy.

(right,) = opferry.export(model, (image,))(image)

weights = {name: value.double().numpy() for name, value in model.state_dict().items()}
x = np.tanh(image.numpy() @ weights["first.weight"].T + weights["first.bias"]) ** 2
x = x.reshape(1, 1, 4, 2, 8, 2).sum((3, 5))
expected = np.sin(x @ weights["second.weight"].T + weights["second.bias"]).cumsum(-1)
np.testing.assert_allclose(right, expected, atol=1e-5)

results = {"torch.onnx.export": wrong, "opferry.export": right}
gallery.compare(expected, results, title="The output in ONNX Runtime")

# %%
# If you have only the file
# -------------------------
# A saved model holds no example inputs, so pass some. ``verify`` then compares the outputs, but
# cannot name the operator.

report = opferry.verify(model, stock.model_proto, (image,))
print(report)
assert not report.ok

# %%
# Next
# ----
# - Tolerances, ties, random operators and the limits of the check: :doc:`/checking`.
# - A fault that shows only on large inputs: :ref:`sphx_glr_auto_export_plot_index_add_race.py`.
