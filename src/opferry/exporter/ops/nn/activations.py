"""Activation functions. Most need a rule only in float64."""

from typing import Any

import torch
from torch import Tensor

from opferry.exporter.ops.elementwise.formulas import formula
from opferry.exporter.ops.elementwise.logarithms import log1p
from opferry.exporter.ops.float64 import for_float64, pytorchs_for_float64
from opferry.exporter.registry import aten, decomposition, translation
from opferry.graph.builder import DOUBLE, Traced, op

pytorchs_for_float64(aten.elu.default, aten.leaky_relu.default, aten.mish.default)
pytorchs_for_float64(aten.hardsigmoid.default, aten.hardswish.default, aten.hardtanh.default)
pytorchs_for_float64(aten.selu.default, aten.celu.default, aten.gelu.default)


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
