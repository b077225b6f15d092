"""Inverse Fourier transforms: the real one at a dynamic length or in float64, and ``istft``.

A complex tensor here is a real one whose last axis has the two parts.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opferry.exporter.ops.nn.windows import scalar
from opferry.exporter.registry import capture_patch, decomposition, primitive, translation
from opferry.graph.builder import DOUBLE, Traced, dims, op


@translation(torch.ops.aten._fft_c2r.default, takes_complex=True)
def irfft(z: Traced, dims: Sequence[int], normalization: int, length: int | Traced) -> Any:
    """ONNX infers the wrong shape for a one-sided inverse, so mirror the upper frequencies in."""
    if not isinstance(length, Traced) and z.dtype != DOUBLE:
        return NotImplemented
    x, count = op.Unsqueeze(z, [0]), scalar(length)  # DFT wants a batch axis.
    for axis in dims[:-1]:
        x = op.DFT(x, axis=axis + 1, inverse=1)
    places = op.Range(0, count, 1)
    sources = op.Min(places, count - places)
    is_mirrored = op.Reshape(places > sources, [-1, *[1] * (z.rank - 1 - dims[-1])])
    signs = 1.0 - is_mirrored.to(z.dtype) * [0.0, 2.0]
    x = op.DFT(op.Gather(x, sources, axis=dims[-1] + 1) * signs, axis=dims[-1] + 1, inverse=1)
    signal = op.Gather(op.Squeeze(x, [0]), 0, axis=-1)
    if normalization == 2:  # Divided by the count of values, as DFT has done.
        return signal
    for axis in dims[:-1]:
        count = count * z.size(axis)
    return signal * (op.Sqrt(count.to(z.dtype)) if normalization else count.to(z.dtype))


def _times(a: Traced, b: Traced) -> Traced:
    return a * b.slice(-1, 0, 1) + op.Gather(a, [1, 0], axis=-1) * [-1, 1] * b.slice(-1, 1, 2)


def _lengthened(x: Traced, axis: int, rank: int, zeros: int | Traced) -> Traced:
    """With a pad for every axis, as opset 17 needs it."""
    return op.Pad(x, [0] * (rank + axis) + [zeros] + [0] * (rank - axis - 1))


def _overlap_add(frames: Traced, n_fft: int, hop: int, parts: int) -> Traced:
    """From (batch, frames, n_fft, parts) to (batch, samples, parts), zeros at the end."""
    pieces, count, width = -(-n_fft // hop), frames.size(1), hop * parts
    frames = _lengthened(frames, 2, 4, pieces * hop - n_fft)
    rows = op.Transpose(op.Reshape(frames, [0, 0, pieces, width]), perm=[0, 2, 1, 3])
    # Read back with rows one shorter, each row starts one hop later than the row above.
    rows = op.Reshape(_lengthened(rows, 2, 4, pieces), [0, -1, width]).slice(1, 0, -pieces)
    rows = op.Reshape(rows, [0, pieces, (count + (pieces - 1)) * hop, parts])
    return op.ReduceSum(rows, [1], keepdims=0)


@primitive(
    "(Tensor spectrum, Tensor window, int hop, int start, SymInt length, bool real) -> Tensor",
    lambda spectrum, window, hop, start, length, real: spectrum.new_empty(
        spectrum.shape[0], length, 1 if real else 2
    ),
)
def _inverse_frames(
    spectrum: Traced, window: Traced, hop: int, start: int, length: int | Traced, real: bool
) -> Traced:
    """Inverse DFTs, overlapped and added, in float64."""
    n_fft, window_parts = dims(window)
    bins, window = op.Transpose(spectrum.to(DOUBLE), perm=[0, 2, 1, 3]), window.to(DOUBLE)
    # The forward transform of the negated frequencies: ONNX Runtime's inverse scales in float32.
    numbers, scale = -np.arange(n_fft) % n_fft, np.full((n_fft, 2), 1 / n_fft)
    if real:  # The upper frequencies mirror the lower ones.
        scale[numbers > n_fft // 2, 1] *= -1
        numbers = np.minimum(numbers, n_fft - numbers)
    frames = op.DFT(op.Gather(bins, numbers, axis=2) * scale, axis=2)
    frames = frames.slice(-1, 0, 1) if real else frames
    times = _times if window_parts == 2 else op.Mul
    squares = op.Expand(times(window, window), [1, spectrum.size(2), 1, 1])
    stop = op.Min(scalar(length) + start, (spectrum.size(2) - 1) * hop + n_fft)
    signal = _overlap_add(times(frames, window), n_fft, hop, 1 if real else 2).slice(1, start, stop)
    envelope = _overlap_add(squares, n_fft, hop, window_parts).slice(1, start, stop)
    if window_parts == 2:
        signal, envelope = _times(signal, envelope * [1, -1]), op.ReduceSumSquare(envelope, [-1])
    signal = _lengthened(signal / envelope, 1, 3, scalar(length) - signal.size(1))
    return signal.to(spectrum.dtype)


@capture_patch(torch.istft, Tensor.istft)  # The operator takes its length as a fixed number.
@decomposition(torch.ops.aten.istft.default, takes_complex=True)
def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Any:
    hop = n_fft // 4 if hop_length is None else hop_length
    win_length = n_fft if win_length is None else win_length
    if not input.is_complex() or input.dim() not in (2, 3) or not 0 < hop <= win_length <= n_fft:
        return NotImplemented  # PyTorch says what is wrong.
    onesided = bool(input.shape[-2] != n_fft) if onesided is None else onesided
    spectrum = torch.view_as_real(input.resolve_conj())
    window = spectrum.new_ones(win_length) if window is None else window
    if (
        input.shape[-2] != (n_fft // 2 + 1 if onesided else n_fft)
        or window.shape != (win_length,)
        or (onesided if return_complex else window.is_complex())
    ):
        return NotImplemented
    window = torch.view_as_real(window) if window.is_complex() else window[:, None]
    left, start = (n_fft - win_length) // 2, n_fft // 2 if center else 0
    window = torch.nn.functional.pad(window, (0, 0, left, n_fft - win_length - left))
    if length is None:
        length = (input.shape[-1] - 1) * hop + n_fft - 2 * start
    batch = spectrum if input.dim() == 3 else spectrum[None]
    batch = batch.to(torch.promote_types(batch.dtype, window.dtype))
    signal = _inverse_frames(batch, window, hop, start, length, not return_complex)
    signal = signal * n_fft**0.5 if normalized else signal
    signal = signal if input.dim() == 3 else signal.squeeze(0)
    return torch.view_as_complex(signal) if return_complex else signal.squeeze(-1)
