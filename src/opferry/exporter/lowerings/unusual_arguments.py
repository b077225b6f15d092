"""Ranks and settings of common operators that the stock translation does not cover."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from opferry.exporter.lowerings._nodes import Traced, op
from opferry.exporter.lowerings._registry import lowering, translation
from opferry.exporter.lowerings._windows import dims

aten = torch.ops.aten


@translation(aten.copy.default)
def copy(x: Traced, src: Any, non_blocking: bool) -> Any:
    """The stock translation does not broadcast the source."""
    if not isinstance(src, Traced) or src.shape == x.shape:
        return NotImplemented
    return op.Expand(src.to(x.dtype), op.Shape(x))


# The stock exporter promotes mixed types only under an operator's usual name.
_USUAL_NAMES = {
    aten.divide: aten.div,
    aten.true_divide: aten.div,
    aten.multiply: aten.mul,
    aten.subtract: aten.sub,
    aten.greater: aten.gt,
    aten.greater_equal: aten.ge,
    aten.less: aten.lt,
    aten.less_equal: aten.le,
    aten.not_equal: aten.ne,
}
for _alias, _usual in _USUAL_NAMES.items():
    lowering(_alias.Tensor)(_usual.Tensor)
    lowering(_alias.Scalar)(_usual.Scalar)


@lowering(aten.scaled_dot_product_attention.default)
def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *rest: Any, **options: Any
) -> Any:
    if query.dim() == key.dim() == value.dim() == 4:
        return NotImplemented
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
    return aten._scaled_dot_product_attention_math(query, key, value, mask, *rest, **options)[0]


@lowering(aten.convolution.default)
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
    steps, cuts, extras = (list(v) * (count // len(v)) for v in (stride, padding, output_padding))
    if not transposed or all(extra < step for extra, step in zip(extras, steps, strict=True)):
        return NotImplemented
    full = aten.convolution(
        x, weight, None, steps, [0] * count, dilation, True, [0] * count, groups
    )
    sides = [side for i in reversed(range(count)) for side in (-cuts[i], extras[i] - cuts[i])]
    return pad(full, sides) if bias is None else pad(full, sides) + bias.view(-1, *[1] * count)


@lowering(aten.pad.default)
def pad_and_crop(x: Tensor, sides: Sequence[Any], mode: str, value: float | None) -> Any:
    """ONNX crops first. PyTorch repeats or mirrors the edge that it had before the crop."""
    if mode not in ("reflect", "replicate") or not all(isinstance(side, int) for side in sides):
        return NotImplemented
    if min(sides) >= 0:
        return NotImplemented
    return pad(pad(x, [max(side, 0) for side in sides], mode), [min(side, 0) for side in sides])


@lowering(aten.rrelu_with_noise_functional.default)
def rrelu(x: Tensor, noise: Tensor, lower: float, upper: float, training: bool, _: Any) -> Any:
    if training:
        return NotImplemented
    return torch.nn.functional.leaky_relu(x, (lower + upper) / 2), noise.clone()


@lowering(aten.native_dropout.default)
def dropout_of_everything(x: Tensor, p: float, train: bool | None) -> Any:
    if train is False or p != 1:
        return NotImplemented
    return x * 0, torch.zeros_like(x, dtype=torch.bool)


@translation(aten.squeeze.dim, aten.squeeze.dims, aten.squeeze_copy.dim, aten.squeeze_copy.dims)
def squeeze(x: Traced, axes: Any) -> Any:
    """PyTorch passes over an axis that is longer than 1, where ONNX fails."""
    sizes, axes = dims(x), [axes] if isinstance(axes, int) else axes
    axes = [axis for axis in axes if sizes and (sizes[axis] == 1 or type(sizes[axis]) is not int)]
    return op.Squeeze(x, axes) if axes else x


@lowering(aten.topk.default)
def topk_of_a_scalar(x: Tensor, *options: Any) -> Any:
    return NotImplemented if x.dim() else (x.clone(), x.new_zeros((), dtype=torch.int64))


@translation(aten.nonzero.default)
def nonzero_of_a_scalar(x: Traced) -> Any:
    return (
        NotImplemented if dims(x) else op.Transpose(op.NonZero(op.Reshape(x, [1])).slice(0, 0, 0))
    )


@lowering(aten.take.default)
def take(x: Tensor, index: Tensor) -> Tensor:
    # ONNX counts a negative index from the end, as take does.
    return x.flatten().index_select(0, index.flatten()).view(index.shape)


@lowering(aten.einsum.default)
def einsum(equation: str, operands: Sequence[Tensor], *, path: Any) -> Any:
    """ONNX wants every ellipsis to stand for as many axes, and to appear in the result."""
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    spans = {i: operands[i].dim() - len(term) + 3 for i, term in enumerate(terms) if "..." in term}
    widest = max(spans.values(), default=0)
    if widest and arrow and "..." not in result:
        return torch.einsum(f"{inputs}->...{result}", *operands).sum(list(range(widest)))
    if len(set(spans.values())) < 2:
        return NotImplemented
    padded = list(operands)
    for i, span in spans.items():
        for _ in range(widest - span):
            padded[i] = padded[i].unsqueeze(terms[i].index("..."))
    return torch.einsum(equation, padded)
