"""When two tensors count as equal."""

from dataclasses import dataclass

import torch
from torch import Tensor

from opferry.comparing.files import RTOL
from opferry.compat.tracing import as_real


def default_rtol(dtype: torch.dtype) -> float:
    """Any other type gets that of bfloat16."""
    return RTOL.get(str(dtype.to_real()).removeprefix("torch."), RTOL["bfloat16"])


def widened(tensor: Tensor) -> Tensor:
    tensor = as_real(tensor)
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.double()


def typical_size(tensor: Tensor) -> float:
    """The median magnitude, which a few huge values such as a mask do not move."""
    flat = widened(tensor).flatten()
    for sample in (flat[:: flat.numel() // 10007 * 2 + 1], flat):
        sizes = sample[sample.isfinite() & (sample != 0)].abs()
        if sizes.numel():
            return sizes.median().item()
    return 0.0


def absolute_error(got: Tensor, expected: Tensor) -> Tensor:
    """Zero where both are NaN or the same infinity, and infinite where only one is."""
    got, expected = widened(got), widened(expected)
    same = (got == expected) | (got.isnan() & expected.isnan())
    return (got - expected).abs_().nan_to_num_(torch.inf, torch.inf).masked_fill_(same, 0)


def is_alike(got: Tensor, expected: Tensor) -> bool:
    return got.shape == expected.shape and got.dtype == expected.dtype


def relative_error(got: Tensor, expected: Tensor) -> float:
    """The largest error, relative to the expected value plus the typical one."""
    if not is_alike(got, expected):
        return torch.inf
    size = widened(expected).abs().nan_to_num(1.0, 1.0) + (typical_size(expected) or 1.0)
    return (absolute_error(got, expected) / size).max().item() if got.numel() else 0.0


@dataclass(frozen=True)
class Tolerance:
    """``|got - expected| <= atol + rtol * |expected|``; integers must be equal.

    By default ``rtol`` follows the type, and ``atol`` is ``rtol`` times the typical value.
    """

    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not value >= 0:
                raise ValueError(f"{name} must be zero or more, not {value}.")

    def wrong(self, got: Tensor, expected: Tensor, slack: Tensor | float = 0.0) -> Tensor:
        """The elements that differ by more than the tolerance and ``slack``."""
        got, expected = as_real(got), as_real(expected)
        if not expected.is_floating_point():
            return (got != expected) & (absolute_error(got, expected) >= slack)
        rtol = default_rtol(expected.dtype) if self.rtol is None else self.rtol
        atol = rtol * typical_size(expected) if self.atol is None else self.atol
        atol += torch.finfo(expected.dtype).tiny if self.atol is None and rtol else 0.0
        allowed = widened(expected).abs().nan_to_num_(0.0, 0.0).mul_(rtol).add_(atol + slack)
        return absolute_error(got, expected) > allowed

    def accepts(self, got: Tensor, expected: Tensor, slack: Tensor | float = 0.0) -> bool:
        return is_alike(got, expected) and not self.wrong(got, expected, slack).any()

    def accepts_all(self, got: list[Tensor], expected: list[Tensor]) -> bool:
        return len(got) == len(expected) and all(map(self.accepts, got, expected))

    def describe(self, got: Tensor, expected: Tensor) -> str:
        """How a tensor that is not accepted differs."""
        if got.dtype != expected.dtype:
            return f"its type is {got.dtype} in ONNX Runtime and {expected.dtype} in PyTorch"
        if got.shape != expected.shape:
            shapes = list(got.shape), list(expected.shape)
            return f"its shape is {shapes[0]} in ONNX Runtime and {shapes[1]} in PyTorch"
        wrong = self.wrong(got, expected)
        errors = absolute_error(got, expected).masked_fill(~wrong, -1).flatten()
        worst = errors.argmax()
        ours, theirs = (as_real(tensor).flatten()[worst].item() for tensor in (got, expected))
        has_nan = ours != ours or theirs != theirs
        size = "in NaN positions" if has_nan else f"by up to {errors[worst]:.3g}"
        digits = ".7g" if isinstance(theirs, float) else ""
        pair = f"ONNX Runtime {ours:{digits}}, PyTorch {theirs:{digits}}"
        return f"{int(wrong.sum())} of {wrong.numel()} values differ, {size} ({pair})"


DEFAULT = Tolerance()
# Beyond this, a difference is worth telling even if rounding explains it.
NOTICEABLE = Tolerance(rtol=5e-2)
