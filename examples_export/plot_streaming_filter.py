"""
Export a streaming model that remembers its last chunk
======================================================

A streaming model gets its input in chunks, and keeps what it needs of the past in a buffer. An ONNX
model remembers nothing between runs, so a plain export starts every chunk from the same past. This
tutorial shows that error, exports the buffer as state, and checks the stream against SciPy.
"""

# %%
# The model
# ---------
# The model is a low-pass filter with 31 taps. Each output needs the 30 samples before it, so the
# model keeps the last 30 samples of each chunk for the next call.

import matplotlib.pyplot as plt
import numpy as np
import onnxruntime
import scipy.signal
import torch

import opferry
from opferry import gallery

TAPS = scipy.signal.firwin(31, 0.1)


class StreamingFilter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("taps", torch.tensor(TAPS[::-1].copy(), dtype=torch.float32))
        self.register_buffer("past", torch.zeros(len(TAPS) - 1))

    def forward(self, chunk):
        samples = torch.cat([self.past, chunk])
        self.past.copy_(samples[-len(self.past) :])
        return torch.nn.functional.conv1d(samples[None, None], self.taps[None, None])[0, 0]


model = StreamingFilter().eval()
example, any_length = (torch.ones(64),), ({0: "samples"},)

noise = np.random.default_rng(0).normal(0, 0.3, 300)
signal = (np.sin(np.arange(300) / 12) + noise).astype(np.float32)
chunks = np.split(signal, [80, 130, 220])
expected = scipy.signal.lfilter(TAPS, 1, signal)

# %%
# What the stock exporter does
# ----------------------------
# It reports no error. It stores the buffer as a constant, and drops the write to it, so the first
# 30 outputs of every later chunk are wrong.

stock = torch.onnx.export(model, example, dynamic_shapes=any_length, verbose=False)
session = onnxruntime.InferenceSession(stock.model_proto.SerializeToString())
forgetful = np.concatenate([session.run(None, {"chunk": chunk})[0] for chunk in chunks])
print(f"largest error: {np.abs(forgetful - expected).max():.2f}")

# %%
# Export it with opferry
# ----------------------
# opferry notices that one call writes the buffer and the next call reads it, and refuses to write a
# file that forgets.

print(opferry.diagnose(model, example, check=False))

# %%
# With ``stateful=True``, the buffer becomes an input ``state.past`` and an output
# ``next_state.past``. The input is optional, and its default is the buffer's value at the time of
# the export. ONNX Runtime logs a warning for any optional input, which the option below hides.

program = opferry.export(model, example, dynamic_shapes=any_length, stateful=True)
options = onnxruntime.SessionOptions()
options.log_severity_level = 3
session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)

# %%
# Run it chunk by chunk
# ---------------------
# The first run uses the default. Each later run gets the state that the run before it returned. As
# the state is in your hands, one session can serve many streams.

state, pieces = {}, []
for chunk in chunks:
    filtered, state["state.past"] = session.run(None, {"chunk": chunk, **state})
    pieces.append(filtered)

streamed = np.concatenate(pieces)
np.testing.assert_allclose(streamed, expected, atol=1e-6)

gallery.compare(
    expected,
    {"stock export": forgetful, "stateful=True": streamed},
    title="A signal filtered in four chunks",
    xlabel="sample",
    ylabel="amplitude",
    reference="SciPy, in one pass",
)
plt.show()

# %%
# The stock export falls back to zero at samples 80, 130 and 220, where the chunks begin. The
# stateful export matches one pass of ``scipy.signal.lfilter`` over the whole signal.
#
# Next steps
# ----------
# - :doc:`/gradients_complex_state` explains state that grows or starts as ``None``, and why a cache
#   is not state.
# - :ref:`sphx_glr_auto_export_plot_forces.py` exports a model that differentiates in ``forward``.
