"""Fake quantisation, and the advice for a model that is quantised for real."""

from contextlib import ExitStack
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.ao.quantization import (
    FakeQuantize,
    FixedQParamsFakeQuantize,
    FusedMovingAvgObsFakeQuantize,
)

from opferry.compat.modules import LearnableFakeQuantize
from opferry.compat.patching import patched
from opferry.compat.translation import QUANTIZE_PER_TENSOR
from opferry.exporter.diagnostics import advice
from opferry.exporter.registry import (
    Unsupported,
    aten,
    capture_patch,
    decomposition,
    during_capture,
    primitive,
    translation,
)
from opferry.graph.builder import FLOAT, Traced, constant, op

_BYTES = {torch.uint8: (0, 255), torch.int8: (-128, 127)}
_STOCK_RANGES = (*_BYTES.values(), (0, 127))


def _rounded(x: Tensor, scale: Tensor | float, zero: Tensor, low: int, high: int) -> Tensor:
    wide = x if x.dtype == torch.float64 else x.float()
    if zero.is_floating_point():
        steps = (wide * (1 / scale) + zero).round()
    else:
        steps = (wide * (1 / scale)).round() + zero
    return ((steps.clamp(low, high) - zero) * scale).to(x.dtype)


def _byte_for(zero: Tensor, low: int, high: int) -> torch.dtype | None:
    fitting = (byte for byte, ends in _BYTES.items() if ends[0] <= low and high <= ends[1])
    return None if zero.is_floating_point() else next(fitting, None)


@primitive(
    "(Tensor x, Tensor scale, Tensor zero) -> Tensor",
    lambda x, *_: torch.empty_like(x),
    lambda x, scale, zero: _rounded(x, scale, zero, *_BYTES[zero.dtype]),
)
def _through_a_byte(x: Traced, scale: Traced, zero: Traced) -> Traced:
    return op.DequantizeLinear(op.QuantizeLinear(x, scale, zero), scale, zero)


@capture_patch(torch.fake_quantize_per_tensor_affine)
def _per_tensor(input: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int) -> Any:
    """``QuantizeLinear`` saturates at the ends of a byte, so a narrower range is clamped first."""
    ends = quant_min, quant_max
    if not isinstance(scale, Tensor):
        if ends in _STOCK_RANGES:
            return NotImplemented
        scale, zero_point = torch.full((), scale), torch.full((), zero_point)
    scale, zero = scale.reshape(()).float(), zero_point.reshape(())
    byte = _byte_for(zero, *ends)
    if not byte:
        return _rounded(input, scale, zero, *ends)
    x = input.float()
    if ends != _BYTES[byte]:
        x = x.clamp(*((end - zero) * scale for end in ends))
    return _through_a_byte(x, scale, zero.to(byte)).to(input.dtype)


@decomposition(aten.fake_quantize_per_channel_affine.default)
def per_channel(x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int) -> Any:
    byte = _byte_for(zero, low, high)
    if byte and (low, high) in _STOCK_RANGES:
        return NotImplemented
    step, origin = (each.view(-1, *[1] * (x.dim() - 1 - axis)) for each in (scale, zero))
    if not byte:
        return _rounded(x, step, origin, low, high)
    inside = x.clamp((low - origin) * step, (high - origin) * step).to(x.dtype)
    return torch.fake_quantize_per_channel_affine(inside, scale, zero, axis, *_BYTES[byte])


@translation(QUANTIZE_PER_TENSOR)
def quantize(x: Traced, scale: float, zero: int, low: int, high: int, dtype: int) -> Any:
    """The stock translation saturates at the ends of the type, however narrow the range."""
    if (low, high) in _BYTES.values():
        return NotImplemented
    steps = op.QuantizeLinear(
        x.to(FLOAT), constant(scale, FLOAT), constant(zero, ir.DataType(dtype))
    )
    return op.Clip(steps, low, high)


def _frozen_forward(module: Any) -> Any:
    """The module keeps its switches in buffers, which capture would take for data."""
    is_learnable = isinstance(module, LearnableFakeQuantize)
    observes = bool(module.static_enabled if is_learnable else module.observer_enabled)
    observes &= not isinstance(module, FixedQParamsFakeQuantize)
    rounds, owner = bool(module.fake_quant_enabled), module.activation_post_process
    ends = (
        (module.quant_min, module.quant_max) if is_learnable else (owner.quant_min, owner.quant_max)
    )
    by_channel = "channel" in str(module.qscheme)
    floor = float(module.eps) if is_learnable else None

    def forward(X: Tensor) -> Tensor:  # The name is PyTorch's.
        if not rounds:
            return X
        if observes:
            raise Unsupported(
                f"The observer of a {type(module).__name__} is enabled, so each call changes the "
                "scale of the quantisation, even after model.eval().",
                advice.LIVE_OBSERVER,
            )
        scale, zero = module.scale, module.zero_point
        if is_learnable:
            zero = zero * 0 if "symmetric" in str(module.qscheme) else zero
            scale, zero = scale.clamp(min=floor), zero.round().clamp(*ends).int()
        if by_channel:
            return torch.fake_quantize_per_channel_affine(X, scale, zero, module.ch_axis, *ends)
        return torch.fake_quantize_per_tensor_affine(X, scale, zero, *ends)

    return forward


def _is_quantised(module: torch.nn.Module) -> bool:
    return any(
        kind.__module__.startswith("torch.ao.nn.")
        and ".quantized." in kind.__module__
        and ".reference." not in kind.__module__
        and "FloatFunctional" not in kind.__name__
        for kind in type(module).__mro__
    )


@during_capture
def _quantising_modules(model: torch.nn.Module, stack: ExitStack) -> None:
    known = {kind.forward for kind in (FakeQuantize, FusedMovingAvgObsFakeQuantize)}
    for name, module in model.named_modules():
        if _is_quantised(module):
            raise Unsupported(
                f"{name or 'The model'} is a quantised {type(module).__name__}, whose integer "
                "tensors and packed weights capture cannot follow.",
                advice.QUANTISED_MODULE,
            )
        if isinstance(module, LearnableFakeQuantize) or (
            isinstance(module, FakeQuantize) and type(module).forward in known
        ):
            stack.enter_context(patched(module, "forward", _frozen_forward(module)))
