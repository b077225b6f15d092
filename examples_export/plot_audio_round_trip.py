"""
Export a denoiser that ends in torch.istft
==========================================

A speech enhancer or a vocoder works on a spectrogram, and ``torch.istft`` turns the result back
into sound. ONNX has an ``STFT`` node and no inverse. Here we export the whole round trip, for
recordings of any length, with standard nodes only.
"""

# %%
# The model
# ---------
# It damps each cell of the spectrogram that is weak enough to be noise. The frames are 25 ms long
# and 10 ms apart, as is usual for speech. ``length`` makes the output as long as the input.
import numpy as np
import onnxruntime
import torch

import opferry
from opferry import gallery

RATE, N_FFT, HOP, NOISE_POWER = 16_000, 400, 160, 30.0


class Denoiser(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(N_FFT))

    def forward(self, audio):
        spectrum = torch.stft(audio, N_FFT, HOP, window=self.window, return_complex=True)
        power = spectrum.abs() ** 2
        kept = spectrum * (power / (power + NOISE_POWER))
        return torch.istft(kept, N_FFT, HOP, window=self.window, length=audio.shape[-1])


def recording(samples):
    """A rising tone, and the same with noise."""
    time = np.arange(samples) / RATE
    tone = np.sin(2 * np.pi * (200 + 300 * time) * time)
    noise = np.random.default_rng(0).normal(0, 0.2, samples)
    return tone, (tone + noise).astype(np.float32)


model = Denoiser().eval()
example = (torch.from_numpy(recording(2000)[1]),)
any_length = ({0: torch.export.Dim.DYNAMIC},)

# %%
# What the stock exporter does
# ----------------------------
# It cannot keep the length dynamic, because the operator takes ``length`` as a plain number.
with gallery.expect_error("inferred a static shape"):
    torch.onnx.export(model, example, dynamic_shapes=any_length, verbose=False)

# %%
# A fixed length does not help. Even the inverse alone gives a file that ONNX Runtime cannot load.


class Inverse(torch.nn.Module):
    def forward(self, real, imag):
        return torch.istft(torch.complex(real, imag), 32, 8, window=torch.hann_window(32))


stock = torch.onnx.export(Inverse().eval(), tuple(torch.ones(2, 1, 17, 9)), verbose=False)
with gallery.expect_error("ScatterND"):
    onnxruntime.InferenceSession(stock.model_proto.SerializeToString())

# %%
# Export with opferry
# -------------------
# :func:`opferry.export` writes the inverse as what it is: an inverse DFT of each frame, a window,
# the sum of the overlapping frames, and a division by the sum of the squared windows. The length
# stays a value in the graph. The file runs in plain ONNX Runtime.
program = opferry.export(model, example, dynamic_shapes=any_length)
session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
print("domains:", {node.domain or "ai.onnx" for node in program.model_proto.graph.node})

# %%
# Check against NumPy
# -------------------
# The reference does the same steps one frame at a time, in float64. None of the lengths is the
# example's, and only one is a multiple of the hop.


def denoise(audio):
    window = np.hanning(N_FFT + 1)[:-1]
    padded = np.pad(audio.astype(np.float64), N_FFT // 2, mode="reflect")
    total, weight = np.zeros_like(padded), np.zeros_like(padded)
    for start in range(0, len(padded) - N_FFT + 1, HOP):
        frame = slice(start, start + N_FFT)
        spectrum = np.fft.rfft(padded[frame] * window)
        power = np.abs(spectrum) ** 2
        total[frame] += np.fft.irfft(spectrum * power / (power + NOISE_POWER)) * window
        weight[frame] += window**2
    inside = slice(N_FFT // 2, N_FFT // 2 + len(audio))
    return total[inside] / weight[inside]


for samples in (401, 4800, 16_001):
    tone, noisy = recording(samples)
    (cleaned,) = session.run(None, {"audio": noisy})
    expected = denoise(noisy)
    np.testing.assert_allclose(cleaned, expected, rtol=0, atol=1e-5)
    print(f"{samples:>6} samples: largest error {np.abs(cleaned - expected).max():.1e}")

print(f"noise before: {np.std(noisy - tone):.3f}, after: {np.std(cleaned - tone):.3f}")

# %%
# Most of the noise is gone, and the error against NumPy is float32 rounding. That takes some care:
# ONNX Runtime's float32 transform keeps only about four digits when its size, here 400, is no power
# of two, so opferry runs such a transform in float64.
shown = slice(8000, 8160)
gallery.compare(
    expected[shown],
    {"ONNX Runtime": cleaned[shown]},
    title="10 ms of the denoised recording",
    x=np.arange(samples)[shown] * 1000 / RATE,
    xlabel="milliseconds",
    ylabel="amplitude",
)

# %%
# Next
# ----
# - :doc:`/lowerings` lists the other signal operators and their limits.
# - :ref:`sphx_glr_auto_export_plot_median_filter.py` removes spikes from a signal.
# - :ref:`sphx_glr_auto_export_plot_own_lowering.py` adds an operator that opferry lacks.
