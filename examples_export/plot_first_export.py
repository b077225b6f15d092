"""
Export your first model to ONNX, and run it
===========================================

This tutorial takes a PyTorch model to a ``model.onnx`` file on disk, and runs that file in plain
ONNX Runtime. The model calls a function that ``torch.onnx.export`` does not support, and it needs
no change to export with opferry.
"""

# %%
# The model
# ---------
# The model takes a batch of sensor readings. It subtracts each row's median, which is a common way
# to remove an offset, and passes the result through a small network.

import matplotlib.pyplot as plt
import numpy as np
import onnxruntime
import torch

import opferry
from opferry import gallery


class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.output = torch.nn.Linear(9, 16), torch.nn.Linear(16, 1)

    def forward(self, readings):
        centred = readings - readings.median(dim=1, keepdim=True).values
        return self.output(self.hidden(centred).relu())


torch.manual_seed(0)
model = Scorer().eval()
example = (torch.randn(4, 9),)

# %%
# An exporter records what the model does with an example input. PyTorch's own exporter, which these
# pages call the *stock exporter*, stops here because ONNX has no median operator.
# ``gallery.expect_error`` prints the one line of the traceback that matters.

with gallery.expect_error("No ONNX function found"):
    torch.onnx.export(model, example, verbose=False)

# %%
# Export it with opferry
# ----------------------
# :func:`opferry.export` takes the same arguments as ``torch.onnx.export``. Here are the usual ones:
#
# - ``dynamic_shapes`` lists, for each input, the dimensions that may vary. Without it, the file
#   would accept only a batch of four.
# - ``external_data=False`` keeps the weights inside ``model.onnx``. By default they go into a
#   second file, ``model.onnx.data``, as they must for a model over 2 GB.

opferry.export(
    model,
    example,
    "model.onnx",
    input_names=["readings"],
    output_names=["score"],
    dynamic_shapes=({0: "batch"},),
    external_data=False,
)

# %%
# Before it saved the file, opferry ran the exported model in ONNX Runtime and compared the results
# with PyTorch's, on the example and on another batch size. If they had differed, it would have
# raised an :class:`opferry.ExportError` that names the operator and its line in your code.
#
# Run the file in ONNX Runtime
# ----------------------------
# The file holds only standard ONNX operators, so the code that runs it needs neither opferry nor
# PyTorch. ONNX Runtime takes NumPy arrays by name, and their type must match the example's.

session = onnxruntime.InferenceSession("model.onnx")
for value in (*session.get_inputs(), *session.get_outputs()):
    print(f"{value.name}: {value.type} of shape {value.shape}")

readings = np.random.default_rng(0).normal(20, 1, size=(40, 9)).astype(np.float32)
(score,) = session.run(None, {"readings": readings})

# %%
# The first dimension is called ``batch`` and has no fixed size, so the file accepted 40 rows.
#
# Compare with NumPy
# ------------------
# As an independent check, we compute the same scores in NumPy, in float64.

weights = {name: value.double().numpy() for name, value in model.state_dict().items()}
centred = readings - np.median(readings, axis=1, keepdims=True)
hidden = np.maximum(centred @ weights["hidden.weight"].T + weights["hidden.bias"], 0)
expected = hidden @ weights["output.weight"].T + weights["output.bias"]
np.testing.assert_allclose(score, expected, atol=1e-6)

gallery.compare(
    expected, {"ONNX Runtime": score}, title="The scores of 40 rows", xlabel="row", ylabel="score"
)
plt.show()

# %%
# ONNX Runtime's scores lie on NumPy's line. The lower plot shows the differences, which are around
# 1e-7 or less. That is the rounding error of float32, so the export is correct.
#
# Next steps
# ----------
# - If your own model does not export, read :ref:`sphx_glr_auto_export_plot_every_blocker.py`.
# - If you have an error message, paste it into the :doc:`error index </errors>`.
# - :doc:`/checking` explains what the export compares, and with which tolerance.
