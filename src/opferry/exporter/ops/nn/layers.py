"""Activations, batch normalisation and convolutions, in the cases that stock gets wrong."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from opferry.compat.operators import native_batch_norm_legit
from opferry.exporter.ops.elementwise.formulas import formula
from opferry.exporter.ops.elementwise.logarithms import log1p
from opferry.exporter.ops.nn.windows import each_axis
from opferry.exporter.registry import (
    aten,
    capture_patch,
    decomposition,
    for_float64,
    prefer_pytorchs,
    pytorchs_for_float64,
    translation,
)
from opferry.graph.builder import DOUBLE, Traced, op

pytorchs_for_float64(aten.elu.default, aten.leaky_relu.default, aten.mish.default)
pytorchs_for_float64(aten.hardsigmoid.default, aten.hardswish.default, aten.hardtanh.default)
pytorchs_for_float64(aten.selu.default, aten.celu.default, aten.gelu.default)
pytorchs_for_float64(aten.group_norm.default, aten.native_group_norm.default)
pytorchs_for_float64(aten.instance_norm.default)
# RMSNormalization has neither the digits nor the default epsilon of float64, and no bfloat16.
prefer_pytorchs(aten.rms_norm.default, when=lambda x, *_: x.dtype not in (torch.float, torch.half))
prefer_pytorchs(aten.pixel_shuffle.default, when=lambda x, _: not x.is_floating_point())


@for_float64(aten.prelu.default)
def prelu(x: Tensor, slopes: Tensor) -> Tensor:
    along_channels = slopes.reshape(-1, *[1] * (x.dim() - 2)) if x.dim() else slopes.reshape(())
    return torch.where(x > 0, x, x * along_channels)


@decomposition(aten.rrelu_with_noise_functional.default)
def rrelu(x: Tensor, noise: Tensor, lower: float, upper: float, training: bool, _: object) -> Any:
    if training:
        return NotImplemented
    return torch.nn.functional.leaky_relu(x, (lower + upper) / 2), noise.clone()


def _log1p_exp(x: Traced) -> Traced:
    # ONNX Runtime's float32 Softplus is accurate. For float64 it takes log(1 + exp(x)) literally.
    return log1p(op.Exp(x)) if x.dtype == DOUBLE else op.Softplus(x)


@formula(aten.log_sigmoid.default)
def log_sigmoid(x: Traced) -> Traced:
    return op.Min(x, 0) - _log1p_exp(-abs(x))


@translation(aten.softplus.default)
def softplus(x: Traced, beta: float, threshold: float) -> Any:
    if x.dtype != DOUBLE:
        return NotImplemented
    scaled = x * beta
    smooth = (op.Max(scaled, 0) + _log1p_exp(-abs(scaled))) / beta
    return op.Where(scaled > threshold, x, smooth)


# The stock translation uses the running statistics, even in training, which is argument 5.
prefer_pytorchs(aten._native_batch_norm_legit_functional.default, when=lambda *args: args[5])
prefer_pytorchs(aten._native_batch_norm_legit.no_stats)


@decomposition(aten._native_batch_norm_legit_no_training.default)
def batch_norm_of_a_half_type(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, *rest: object
) -> Any:
    """Under autocast, the optimiser would fold float32 statistics into float16 weights."""
    if x.dtype == mean.dtype:
        return NotImplemented
    norm = aten._native_batch_norm_legit_no_training
    result, *statistics = norm(x.to(mean.dtype), weight, bias, mean, *rest)
    return result.to(x.dtype), *statistics


@capture_patch(torch.native_batch_norm, native_batch_norm_legit)
def _native_batch_norm(*arguments: Any, **named: object) -> Any:
    """Out of training its two statistics are empty."""
    if named or len(arguments) != 8 or arguments[5]:
        return NotImplemented
    result = torch.batch_norm(*arguments, False)  # type: ignore[call-arg]
    return result, result.new_zeros(0), result.new_zeros(0)


@decomposition(aten.convolution.default)
def transposed_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    """With a dilation, PyTorch lets the output's padding reach the stride. ONNX does not."""
    stride, padding, dilation, transposed, output_padding, groups = settings
    count = weight.dim() - 2
    steps, cuts, extras = (each_axis(v, count) for v in (stride, padding, output_padding))
    if not transposed or all(extra < step for extra, step in zip(extras, steps, strict=True)):
        return NotImplemented
    zeros = [0] * count
    full = aten.convolution(x, weight, None, steps, zeros, dilation, True, zeros, groups)
    sides = [side for i in reversed(range(count)) for side in (-cuts[i], extras[i] - cuts[i])]
    return pad(full, sides) if bias is None else pad(full, sides) + bias.view(-1, *[1] * count)


@decomposition(aten._convolution.default)
def traced_convolution(*arguments: object) -> Tensor:
    """What ``torch.jit.trace`` records. Its last four arguments are for cuDNN."""
    return aten.convolution(*arguments[:-4])
