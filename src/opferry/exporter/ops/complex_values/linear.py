"""Operators that move, pick or add values, and so treat the two parts alike and apart."""

import functools
from typing import Any

import torch
from torch import Tensor

from opferry.compat.operators import OpOverload, pytree, schema
from opferry.exporter.ops.complex_values.pairs import is_complex, pair, parts
from opferry.exporter.registry import aten, complex_rule

_LINEAR = """
    alias clone detach lift_fresh_copy view view_copy _unsafe_view expand permute transpose.int t
    squeeze squeeze.dim squeeze.dims unsqueeze select.int slice.Tensor diagonal unfold split.Tensor
    split_with_sizes unsafe_split.Tensor unbind.int flip roll repeat tile cat stack tril triu
    pixel_shuffle pixel_unshuffle im2col col2im embedding repeat_interleave.self_int
    pad constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d
    index.Tensor _unsafe_index.Tensor index_select gather take masked_select where.self
    copy fill.Scalar fill.Tensor select_scatter slice_scatter diagonal_scatter masked_scatter
    masked_fill.Scalar masked_fill.Tensor index_put _unsafe_index_put index_copy put
    index_fill.int_Scalar index_fill.int_Tensor scatter.src scatter.value scatter_add
    neg sum sum.dim_IntList mean mean.dim cumsum
    zeros zeros_like new_zeros full full_like new_full scalar_tensor linspace
    empty.memory_format empty_like new_empty
"""
# The names that schemas give to values, as opposed to indices, masks and sizes.
_VALUES = {"self", "input", "other", "tensors", "weight", "src", "source", "values"}
_NUMBERS = {"value", "fill_value", "s"}


def _on_each_part(operator: OpOverload, *args: Any, **kwargs: Any) -> Any:
    names = [formal.name for formal in schema(operator).arguments]
    values = _VALUES | _NUMBERS | ({"start", "end"} if operator is aten.linspace.default else set())
    dtype = kwargs.get("dtype")
    if dtype:
        kwargs = kwargs | {"dtype": dtype.to_real()}

    def call(index: int) -> Any:
        def part(x: Any) -> Any:
            return None if x is None else parts(x)[index]

        named = zip(names, args, strict=False)
        return operator(
            *(pytree.tree_map(part, x) if n in values else x for n, x in named), **kwargs
        )

    is_real = (
        not dtype.is_complex if dtype else operator is aten.copy.default and not is_complex(args[0])
    )
    return call(0) if is_real else pytree.tree_map(pair, call(0), call(1))


for _name in _LINEAR.split():
    _packet, _, _overload = _name.partition(".")
    _operator = getattr(getattr(aten, _packet), _overload or "default")
    complex_rule(_operator)(functools.partial(_on_each_part, _operator))


def _ones(operator: OpOverload, *args: Any, dtype: torch.dtype | None, **kwargs: Any) -> Tensor:
    dtype = dtype or args[0].dtype
    real = operator(
        *(parts(x)[0] if is_complex(x) else x for x in args), dtype=dtype.to_real(), **kwargs
    )
    return pair(real, 0) if dtype.is_complex else real


def _noise(operator: OpOverload, scale: float, *args: Any, **kwargs: Any) -> Tensor:
    first, second = (_ones(operator, *args, **kwargs) for _ in "12")
    return pair(parts(first)[0] * scale, parts(second)[0] * scale) if first.is_complex() else first


_ONES = aten.ones.default, aten.ones_like.default, aten.new_ones.default
for _operator in (*_ONES, aten.eye.default, aten.eye.m):
    complex_rule(_operator)(functools.partial(_ones, _operator))
for _operator in (aten.rand.default, aten.rand_like.default):
    complex_rule(_operator)(functools.partial(_noise, _operator, 1.0))
for _operator in (aten.randn.default, aten.randn_like.default):
    complex_rule(_operator)(functools.partial(_noise, _operator, 0.5**0.5))


@complex_rule(aten.index_add.default)
def index_add(z: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: complex) -> Tensor:
    both = zip(parts(z), parts(source if alpha == 1 else source * alpha), strict=True)
    return pair(*(part.index_add(dim, index, added) for part, added in both))


@complex_rule(aten.scatter.reduce, aten.scatter.value_reduce)
def scatter_with_reduction(
    z: Tensor, dim: int, index: Tensor, src: Tensor | complex, *, reduce: str
) -> Any:
    if reduce != "add":
        return NotImplemented
    return z.scatter_add(dim, index, src if torch.is_tensor(src) else z.new_full(index.shape, src))


@complex_rule(aten.add.Tensor, aten.add.Scalar)
def add(z: Tensor | complex, w: Tensor | complex, alpha: complex) -> Tensor:
    w = w if alpha == 1 else w * alpha
    (a, b), (c, d) = parts(z), parts(w)
    return pair(a + c, b + d if is_complex(z) and is_complex(w) else b if is_complex(z) else d)


@complex_rule(aten.sub.Tensor, aten.sub.Scalar)
def subtract(z: Tensor | complex, w: Tensor | complex, alpha: complex) -> Tensor:
    w = w if alpha == 1 else w * alpha
    (a, b), (c, d) = parts(z), parts(w)
    return pair(a - c, b - d if is_complex(w) else b)  # 0 - d, not -d: the sign picks a branch.
