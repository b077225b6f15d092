"""Take a complex tensor apart, and put one together.

A complex value in the graph is a real tensor with a last axis of two. Where one rule hands its
result to another, the second gets the first one's parts, and that tensor is never built.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils.weak import WeakIdKeyDictionary

from opferry.exporter.registry import aten, complex_rule, decomposition, primitive
from opferry.graph.builder import Traced, op, untyped_copy

_PARTS = WeakIdKeyDictionary()  # Of each complex tensor that a rule has made.
_VIEWED = WeakIdKeyDictionary()  # The complex tensor behind each result of view_as_real.


def is_complex(x: object) -> bool:
    return x.is_complex() if isinstance(x, Tensor) else isinstance(x, complex)


def _like(x: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=x.device)


@primitive("(Tensor z, int index) -> Tensor", lambda z, _: _like(z, z.shape, z.dtype.to_real()))
def _complex_part(z: Traced, index: int) -> Traced:
    return op.Gather(z, index, axis=-1)


@primitive("(Tensor a, Tensor b) -> Tensor", lambda a, _: _like(a, a.shape, a.dtype.to_complex()))
def _complex_pair(real: Traced, imag: Traced) -> Traced:
    # torch.onnx adds the last axis of a complex value only while it has no type.
    return untyped_copy(op.Concat(op.Unsqueeze(real, [-1]), op.Unsqueeze(imag, [-1]), axis=-1))


def _like_other_view(x: Tensor) -> Tensor:
    if x.is_complex():
        return _like(x, (*x.shape, 2), x.dtype.to_real())
    return _like(x, x.shape[:-1], x.dtype.to_complex())


@primitive("(Tensor x) -> Tensor", _like_other_view)
def _complex_view(x: Traced) -> Traced:
    return untyped_copy(x)


# PyTorch computes with small constants while it traces.
torch.library.register_kernel(_complex_part, "cpu", lambda z, i: (z.imag if i else z.real).clone())
torch.library.register_kernel(_complex_pair, "cpu", torch.complex)
torch.library.register_kernel(
    _complex_view,
    "cpu",
    lambda x: torch.stack([x.real, x.imag], -1) if x.is_complex() else torch.complex(*x.unbind(-1)),
)


def parts(z: Tensor | complex) -> tuple[Any, Any]:
    """Of a tensor or a number, real or not."""
    if isinstance(z, Tensor):
        if z.is_complex():
            return _complex_part(z, 0), _complex_part(z, 1)
        return z, torch.zeros_like(z)
    return (z.real, z.imag) if isinstance(z, complex) else (z, 0)


def pair(real: Tensor, imag: Tensor | complex) -> Tensor:
    """Unlike ``torch.complex``, it promotes types, and the imaginary part may be a number."""
    dtype = torch.result_type(real, imag)
    dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
    if not isinstance(imag, Tensor):
        imag = torch.full_like(real, imag, dtype=dtype)
    return torch.complex(real.to(dtype), imag.to(dtype))


def widened(z: Tensor) -> Tensor:
    return z.to(torch.complex128)


@complex_rule(aten.complex.default)
def joined(real: Tensor, imag: Tensor) -> Tensor:
    if real.dim() != imag.dim() or not statically_known_true(sym_eq(real.shape, imag.shape)):
        real, imag = torch.broadcast_tensors(real, imag)
    z = _complex_pair(real, imag)
    _PARTS[z] = real, imag
    return z


@complex_rule(_complex_part)
def known_part(z: Tensor, index: int) -> Any:
    return _PARTS[z][index] if z in _PARTS else NotImplemented


@complex_rule(aten.view_as_real, aten.view_as_real_copy)
@complex_rule(aten.view_as_complex, aten.view_as_complex_copy)
def other_view(x: Tensor) -> Tensor:
    view = _complex_view(x)
    if x.is_complex():
        _VIEWED[view] = x
    return view


@decomposition(aten.select.int)
def real_or_imag(x: Tensor, dim: int, index: int) -> Any:
    """``z.real`` arrives as ``view_as_real(z).select(-1, 0)``."""
    if x not in _VIEWED or dim not in (-1, x.dim() - 1) or type(index) is not int:
        return NotImplemented
    return _complex_part(_VIEWED[x], index % 2)


@complex_rule(aten._conj, aten._conj_copy, aten._conj_physical, aten.conj_physical)
def conjugate(z: Tensor) -> Tensor:
    real, imag = parts(z)
    return pair(real, -imag)


@decomposition(aten._neg_view, aten._neg_view_copy)
def imag_of_a_conjugate(x: Tensor) -> Tensor:
    return -x


@complex_rule(aten._to_copy.default)
def cast(z: Tensor, *, dtype: torch.dtype | None, **_: object) -> Tensor:
    dtype = dtype or z.dtype
    if dtype == torch.bool:
        return z != 0
    real, imag = parts(z)
    if not dtype.is_complex:
        return real.to(dtype, copy=True)
    return torch.complex(real.to(dtype.to_real()), imag.to(dtype.to_real()))


complex_rule(torch.ops.prims.convert_element_type.default)(lambda z, dtype: cast(z, dtype=dtype))


@complex_rule(aten.view.dtype)
def reinterpret(x: Tensor, dtype: torch.dtype) -> Any:
    if x.dtype.to_real() != dtype.to_real() or x.dtype == dtype:
        return NotImplemented
    return (
        _complex_view(x).flatten(-2) if x.is_complex() else _complex_view(x.unflatten(-1, (-1, 2)))
    )
