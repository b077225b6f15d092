"""
Export an audio model that uses torch.stft and torch.istft
==========================================================

A speech enhancer or a vocoder works on a spectrogram, and calls ``torch.istft`` to turn the result
back into sound. ONNX has an ``STFT`` operator, but none for its inverse. This tutorial exports such
a model to standard ONNX, for recordings of any length.
"""

# %%
# The model
# ---------
# The model is a denoiser. It turns down each cell of the spectrogram that is weak enough to be
# noise. Its frames are 25 ms long and 10 ms apart, as is usual for speech, and the ``length``
# argument makes the output as long as the input.
import matplotlib.pyplot as plt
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
# What goes wrong with torch.onnx.export
# --------------------------------------
# The stock exporter cannot keep the length of the recording dynamic, because ``istft`` takes
# ``length`` as a plain Python number.
with gallery.expect_error("inferred a static shape"):
    torch.onnx.export(model, example, dynamic_shapes=any_length, verbose=False)

# %%
# Fixing the length does not help. A model with nothing but a fixed-size ``istft`` does export, but
# ONNX Runtime cannot load the file.


class Inverse(torch.nn.Module):
    def forward(self, real, imag):
        return torch.istft(torch.complex(real, imag), 32, 8, window=torch.hann_window(32))


stock = torch.onnx.export(Inverse().eval(), tuple(torch.ones(2, 1, 17, 9)), verbose=False)
with gallery.expect_error("ScatterND"):
    onnxruntime.InferenceSession(stock.model_proto.SerializeToString())

# %%
# Export it with opferry
# ----------------------
# :func:`opferry.export` writes ``istft`` as its four steps. It takes the inverse Fourier transform
# of each frame, applies the window, adds up the overlapping frames, and divides by the sum of the
# squared windows. The graph computes the length from its input. All nodes are standard, so plain
# ONNX Runtime loads the model.
program = opferry.export(model, example, dynamic_shapes=any_length)
session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
assert all(node.domain == "" for node in program.model.graph.all_nodes())

# %%
# Compare with NumPy
# ------------------
# The reference takes the same steps one frame at a time, in float64. We try three lengths that
# differ from the example's, and two of them are not a multiple of the hop length.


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

print(f"Noise level before: {np.std(noisy - tone):.3f}, after: {np.std(cleaned - tone):.3f}")

# %%
# The model removes most of the noise, and at every length it differs from NumPy only by float32
# rounding. ONNX Runtime's float32 Fourier transform keeps only about four digits when its size,
# here 400, is not a power of two, so opferry computes such a transform in another way. The plot
# shows a short stretch of the longest recording.
shown = slice(8000, 8160)
gallery.compare(
    expected[shown],
    {"ONNX Runtime": cleaned[shown]},
    title="10 ms of the denoised recording",
    x=np.arange(samples)[shown] * 1000 / RATE,
    xlabel="milliseconds",
    ylabel="amplitude",
)
plt.show()

# %%
# Next steps
# ----------
# - :doc:`/lowerings` lists the other signal operators and their limits.
# - To remove spikes from a signal, read :ref:`sphx_glr_auto_export_plot_median_filter.py`.
# - If you need an operator that opferry lacks, read
#   :ref:`sphx_glr_auto_export_plot_own_lowering.py`.
