"""Convolutions."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from opferry.exporter.ops.nn.windows import each_axis
from opferry.exporter.registry import aten, decomposition


@decomposition(aten.convolution.default)
def transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Any:
    """With a dilation, PyTorch lets the output's padding reach the stride. ONNX does not."""
    count = weight.dim() - 2
    steps, cuts, extras = (each_axis(v, count) for v in (stride, padding, output_padding))
    if not transposed or all(extra < step for extra, step in zip(extras, steps, strict=True)):
        return NotImplemented
    full = aten.convolution(
        x, weight, None, steps, [0] * count, dilation, True, [0] * count, groups
    )
    sides = [side for i in reversed(range(count)) for side in (-cuts[i], extras[i] - cuts[i])]
    return pad(full, sides) if bias is None else pad(full, sides) + bias.view(-1, *[1] * count)


@decomposition(aten._convolution.default)
def traced_convolution(*arguments: object) -> Tensor:
    """What ``torch.jit.trace`` records. Its last four arguments are for cuDNN."""
    return aten.convolution(*arguments[:-4])
