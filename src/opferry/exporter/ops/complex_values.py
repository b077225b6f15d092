"""What models do to a spectrum and the stock exporter lacks, on the real and imaginary parts."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opferry.exporter.registry import Operator, decomposition

aten = torch.ops.aten


def _is_complex(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_complex()


def _parts(z: Tensor) -> Tensor:
    return torch.view_as_real(z.resolve_conj())


def _whole(parts: Tensor) -> Tensor:
    return torch.view_as_complex(parts.contiguous())


def _on_parts(*operators: Operator) -> Callable[[Callable[..., Tensor]], Any]:
    """The function gets, and returns, a real tensor with the two parts on a last axis."""

    def lower(function: Callable[..., Tensor], z: Tensor, *args: Any, **kwargs: Any) -> Any:
        return _whole(function(_parts(z), *args, **kwargs)) if z.is_complex() else NotImplemented

    return lambda f: decomposition(*operators, takes_complex=True)(functools.partial(lower, f))


def _axis(dim: int) -> int:
    return dim - 1 if dim < 0 else dim


@_on_parts(aten.unsqueeze.default)
def unsqueeze(parts: Tensor, dim: int) -> Tensor:
    return parts.unsqueeze(_axis(dim))


@_on_parts(aten.select.int)
def select(parts: Tensor, dim: int, index: int) -> Tensor:
    return parts.select(_axis(dim), index)


@_on_parts(aten.expand.default)
def expand(parts: Tensor, size: Sequence[int], *, implicit: bool) -> Tensor:
    return parts.expand(*size, 2)


@_on_parts(aten.constant_pad_nd.default)
def pad_with_a_constant(parts: Tensor, sides: Sequence[int], value: complex) -> Tensor:
    pairs = zip(parts.unbind(-1), (value.real, value.imag), strict=True)
    return torch.stack([aten.constant_pad_nd(part, sides, fill) for part, fill in pairs], -1)


@_on_parts(aten._conj_physical.default)
def conjugate(parts: Tensor) -> Tensor:
    return torch.stack([parts[..., 0], -parts[..., 1]], -1)


@_on_parts(aten.exp.default)
def exp(parts: Tensor) -> Tensor:
    return parts[..., :1].exp() * torch.stack([parts[..., 1].cos(), parts[..., 1].sin()], -1)


@decomposition(aten.mul.Tensor, takes_complex=True)
def times_a_real(a: Any, b: Any) -> Any:
    if isinstance(b, complex) and not _is_complex(a):  # As in exp(1j * phase).
        return _whole(torch.stack([a * b.real, a * b.imag], -1))
    z, factor = (a, b) if _is_complex(a) else (b, a)
    if not _is_complex(z) or _is_complex(factor) or isinstance(factor, complex):
        return NotImplemented
    return _whole(torch.stack([part * factor for part in _parts(z).unbind(-1)], -1))


@decomposition(aten.div.Tensor, takes_complex=True)
def over_a_real(z: Any, divisor: Any) -> Any:
    if not _is_complex(z) or _is_complex(divisor) or isinstance(divisor, complex):
        return NotImplemented
    return _whole(torch.stack([part / divisor for part in _parts(z).unbind(-1)], -1))
