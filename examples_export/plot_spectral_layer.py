"""
Export a Fourier layer with complex weights
===========================================

A Fourier neural operator transforms its input, multiplies the lowest frequencies by complex
weights, and transforms back. ONNX Runtime has no complex tensors. This tutorial exports such a
layer unchanged, and checks it against ``numpy.fft`` at a resolution that the export never saw.
"""

# %%
# The model
# ---------
# The layer mixes the channels of each of the 8 lowest frequencies, and drops all the others. It
# also returns the new spectrum, to show what becomes of a complex output.

import matplotlib.pyplot as plt
import numpy as np
import onnxruntime
import torch

import opferry
from opferry import gallery

MODES = 8


class FourierLayer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(2, 2, MODES, dtype=torch.complex64))

    def forward(self, signal):
        spectrum = torch.fft.rfft(signal)
        mixed = torch.zeros_like(spectrum)
        mixed[:, :MODES] = torch.einsum("im,iom->om", spectrum[:, :MODES], self.weight)
        return torch.fft.irfft(mixed, signal.shape[-1]), mixed


torch.manual_seed(0)
model = FourierLayer().eval()
example = (torch.randn(2, 32),)

# %%
# What the stock exporter does
# ----------------------------
# It can export only a few operators on complex tensors. Here it stops at the assignment.

with gallery.expect_error("complex dtype"):
    torch.onnx.export(model, example, verbose=False)

# %%
# Export it with opferry
# ----------------------
# :func:`opferry.export` writes each complex operation on the real and imaginary parts. The complex
# ``einsum`` becomes four real ones, and the assignment becomes one for each part.

program = opferry.export(
    model,
    example,
    output_names=["filtered", "spectrum"],
    dynamic_shapes=({1: torch.export.Dim("samples", min=2 * MODES)},),
)
session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())

signal = np.random.default_rng(0).normal(size=(2, 99)).astype(np.float32)
filtered, pairs = session.run(None, {"signal": signal})
print(pairs.dtype, pairs.shape)

# %%
# A complex input or output is a real tensor with a last dimension of two, which holds the real part
# and then the imaginary part. NumPy stores complex numbers in the same way, so a view converts it.

spectrum = pairs.view(np.complex64)[..., 0]

# %%
# Compare with NumPy
# ------------------

weight = model.weight.detach().numpy().astype(np.complex128)
low = np.einsum("im,iom->om", np.fft.rfft(signal.astype(np.float64))[:, :MODES], weight)
expected = np.fft.irfft(low, signal.shape[-1])
np.testing.assert_allclose(spectrum[:, :MODES], low, atol=1e-4)
np.testing.assert_allclose(filtered, expected, atol=1e-5)

gallery.compare(
    expected[0],
    {"ONNX Runtime": filtered[0]},
    title="The first channel, at 99 samples",
    xlabel="sample",
    ylabel="amplitude",
    reference="numpy.fft",
)
plt.show()

# %%
# The result is smooth, because only the lowest frequencies are left. It agrees with NumPy's to
# float32 rounding.
#
# Next steps
# ----------
# - :doc:`/coverage` lists every complex operator, and whether it exports.
# - :ref:`sphx_glr_auto_export_plot_audio_round_trip.py` exports ``torch.stft`` and its inverse.
# - :ref:`sphx_glr_auto_export_plot_streaming_filter.py` filters a signal one chunk at a time.
