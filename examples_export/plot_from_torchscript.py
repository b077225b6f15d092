"""
Move from the TorchScript exporter
==================================

``torch.onnx.export`` used to trace a model with TorchScript. PyTorch has deprecated that exporter,
and its successor refuses many of the models that it took. With opferry, an old export script needs
only its import changed.
"""

# %%
# A model written for the old exporter
# ------------------------------------
# This model scores recordings of unequal length. It has three habits of its time: a function under
# ``torch.jit.script``, a packed sequence, and an ``if`` that turns down a loud input.

import io
import warnings

import matplotlib.pyplot as plt
import numpy as np
import onnxruntime
import torch
from torch.nn.utils import rnn

import opferry
from opferry import gallery

with warnings.catch_warnings(action="ignore"):  # torch.jit.script is deprecated too.

    @torch.jit.script
    def swish(x):
        return x * torch.sigmoid(x)


class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = torch.nn.GRU(4, 8, batch_first=True), torch.nn.Linear(8, 1)

    def forward(self, frames, lengths):
        peak = frames.abs().max()
        if peak > 1:
            frames = frames / peak
        packed = rnn.pack_padded_sequence(frames, lengths, batch_first=True, enforce_sorted=False)
        states, _ = rnn.pad_packed_sequence(self.gru(packed)[0], batch_first=True)
        return self.head(swish(states.sum(1)))


torch.manual_seed(0)
model = Scorer().eval()
example = (torch.rand(3, 7, 4), torch.tensor([4, 7, 2]))


def old_script(export, dynamo=False):
    file = io.BytesIO()  # A path works too.
    export(
        model,
        example,
        file,
        input_names=["frames", "lengths"],
        output_names=["score"],
        dynamic_axes={"frames": {0: "batch", 1: "time"}, "lengths": {0: "batch"}},
        opset_version=17,
        dynamo=dynamo,
        verbose=False,
    )
    return file.getvalue()


# %%
# The old exporter writes a file, among several warnings that we hide here. The new one, which has
# been the default since PyTorch 2.9, refuses the model.

with warnings.catch_warnings(action="ignore"):
    traced = old_script(torch.onnx.export)

with gallery.expect_error("data-dependent expression"):
    old_script(torch.onnx.export, dynamo=True)

# %%
# Change the import
# -----------------
# :func:`opferry.export` takes the old arguments, ``dynamo=False`` among them. As the old exporter
# did, it then exports the model in evaluation mode and keeps the weights inside the file.

ours = old_script(opferry.export)

# %%
# Compare the two files
# ---------------------
# We run both on a batch of another size, which we play louder and louder.

frames, lengths = torch.rand(5, 11, 4), torch.tensor([11, 3, 9, 5, 1])
gains = np.linspace(0.2, 3, 15, dtype=np.float32)
with torch.no_grad():
    expected = np.stack([model(frames * gain, lengths) for gain in gains])

results = {}
for label, file in {"TorchScript exporter": traced, "opferry": ours}.items():
    session = onnxruntime.InferenceSession(file)
    feeds = ({"frames": frames.numpy() * gain, "lengths": lengths.numpy()} for gain in gains)
    results[label] = np.stack([session.run(None, each)[0] for each in feeds])

np.testing.assert_allclose(results["opferry"], expected, atol=1e-5)
assert np.abs(results["TorchScript exporter"] - expected).max() > 1e-2

gallery.compare(
    expected[:, 0],
    {label: scores[:, 0] for label, scores in results.items()},
    title="The score of the first recording",
    x=gains,
    xlabel="gain",
    ylabel="score",
    reference="PyTorch",
)
plt.show()

# %%
# The old file was wrong all along for a loud input. A trace records the side of an ``if`` that the
# example takes, and the example was quiet. opferry's file holds both sides, so you no longer need
# ``torch.jit.script`` to keep a branch or a loop.
#
# What else carries over
# ----------------------
# - A scripted or traced module exports, as a part of the model or as the whole of it. So does one
#   from ``torch.jit.load``, whose Python source you may not have. A traced module has already lost
#   its branches, so prefer the original.
# - ``symbolic`` methods and ``register_custom_op_symbolic`` are honoured.
# - The export now checks the file in ONNX Runtime, so it may report a fault that was always there.
#
# Next steps
# ----------
# - :ref:`sphx_glr_auto_export_plot_from_symbolic.py` is about code that calls ``g.op``.
# - :doc:`/models` compares the three exporters on whole models.
