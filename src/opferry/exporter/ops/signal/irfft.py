"""The inverse of a real Fourier transform, with a dynamic length or in float64."""

from collections.abc import Sequence
from typing import Any

import torch

from opferry.exporter.ops.nn.windows import scalar
from opferry.exporter.registry import translation
from opferry.graph.builder import DOUBLE, Traced, op


@translation(torch.ops.aten._fft_c2r.default, takes_complex=True)
def irfft(z: Traced, dims: Sequence[int], normalization: int, length: Any) -> Any:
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
