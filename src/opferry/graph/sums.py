"""Long float32 sums that keep their digits: sums of blocks, then sums of those.

Cutting an axis into blocks is a ``Reshape``, which copies nothing, so the data is read once, as by
the plain node. Only a length that no block size divides is copied, to be padded with zeros.
"""

import functools
import itertools
import json
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import onnx_ir as ir

from opferry.graph.builder import FLOAT, Traced, branch, constant, dims, guarded, op

#: The most terms that a plain node may add, for an error of at most about 5e-6.
SHORT = 512
#: ONNX Runtime spreads the sum of a contiguous row over this many running sums.
LANES = 8
#: In the metadata of the last node of a sum in blocks: the plain node that it stands for.
PLAIN_KEY = "opferry.sum"
#: In the metadata of a plain node that runs only when its axis is short.
SHORT_KEY = "opferry.short"
_BLOCK = 64
_ROW_BLOCK = 256
_RUNNING_BLOCK = 32
# How often an axis of unknown length is cut. That leaves 512 terms of 134 and of 17 million.
_LEVELS = 3

# A length is a number, or a vector of one element if it is known only at run time.
Length = Any


@dataclass(frozen=True)
class Reduction:
    """A ``ReduceSum``, ``ReduceMean``, ``ReduceL1``, ``ReduceL2`` or ``ReduceSumSquare``."""

    op_type: str
    axes: Sequence[int]  # Ascending, and not negative.
    keepdims: int
    branches: bool = False
    #: Whether it may take a slice of a computed length, which tract cannot do inside a branch.
    slices: bool = False  # Whether it may use an If, where a length is dynamic.

    def plain(self, x: Traced) -> Traced:
        return getattr(op, self.op_type)(x, list(self.axes), keepdims=self.keepdims)

    def short(self, x: Traced) -> Traced:
        result = self.plain(x)
        node = result.producer()
        assert node is not None
        node.metadata_props[SHORT_KEY] = "1"
        return result

    def is_row(self, x: ir.Value) -> bool:
        is_last = list(self.axes) == list(range(self.axes[0], len(dims(x))))
        return is_last and self.op_type in ("ReduceSum", "ReduceMean")

    def limit(self, x: ir.Value) -> int:
        return SHORT * LANES if self.is_row(x) else SHORT

    def accurate(self, x: Traced) -> Traced:
        """The plain node where it is short, and blocks otherwise. The mean of nothing is NaN."""
        if self._is_over_pixels(x):
            result = self._row_by_row(x)
        else:
            result, op_type = x, self.op_type
            runs = itertools.groupby(enumerate(self.axes), lambda pair: pair[1] - pair[0])
            branches = self.branches
            for run in reversed([[axis for _, axis in pairs] for _, pairs in runs]):
                shape, ones = dims(result), [1] * len(run) * self.keepdims
                result = Reduction(op_type, run, self.keepdims, branches).of_neighbours(result)
                result.shape = ir.Shape(shape[: run[0]] + ones + shape[run[-1] + 1 :])
                op_type = _of_parts(op_type)
                branches &= all(isinstance(shape[axis], int) for axis in run)  # One If at most.
        last = result.producer()
        assert last is not None
        last.metadata_props[PLAIN_KEY] = json.dumps(astuple(self))
        return result

    def with_blocks(self, x: Traced, build: Callable[[Callable[..., Traced]], Traced]) -> Traced:
        """Call ``build`` with the function that reduces a tensor like ``x`` in blocks."""
        length = count(x, self.axes)
        most = _ROW_BLOCK if self.is_row(x) else _BLOCK

        def padded() -> Traced:
            return build(functools.partial(self._in_blocks, cut=_Cut.padded(length, most)))

        def divided() -> Traced:
            blocks = length // block if isinstance(length, int) else length / block
            return build(functools.partial(self._in_blocks, cut=_Cut(length, block, blocks)))

        if not (self.branches or isinstance(length, int)):
            return padded()
        block = _divisor(length, most)
        pays = block >= most // 8
        if isinstance(pays, bool):
            return divided() if pays else padded()
        return branch(pays, divided, padded)

    def of_neighbours(self, x: Traced) -> Traced:
        def careful() -> Traced:
            return self.with_blocks(x, lambda reduce: reduce(x))

        length = count(x, self.axes)
        if not (self.branches or isinstance(length, int)):
            return (
                self._without_branch(x, length) if self.slices and not self.axes[1:] else careful()
            )
        is_rare = length > self.limit(x)
        if self.op_type == "ReduceMean":
            is_rare = is_rare | (length < 1)
        if isinstance(is_rare, bool):
            return careful() if is_rare else self.plain(x)
        return guarded(is_rare, careful, lambda: self.plain(x))

    def _without_branch(self, x: Traced, length: Length) -> Traced:
        """Take both ways. The careful one copies its terms, so of a short axis it gets only one."""
        limit, axis = self.limit(x), self.axes[0]
        part = op.Slice(x, [0], op.Min(length, length / (limit + 1) * (2 * limit + 1) + 1), [axis])
        part.shape = ir.Shape([None if each == axis else n for each, n in enumerate(dims(x))])
        careful = self.with_blocks(part, lambda reduce: reduce(part))
        terms = op.Squeeze(length).to(FLOAT)
        return op.Where((terms < limit + 1) & (terms > 0), self.plain(x), careful)

    def _is_over_pixels(self, x: Traced) -> bool:
        sides = dims(x)[2:]
        is_free = len(sides) > 1 and not any(isinstance(side, int) for side in sides)
        return is_free and not self.branches and self.axes[0] == 2 and self.is_row(x)

    def _row_by_row(self, x: Traced) -> Traced:
        """Without an If, blocks would cost a copy. The sides of an image are short enough."""
        total = x
        for first in reversed(range(len(self.axes))):
            # ONNX Runtime is far slower unless it reduces the axes of length 1 at the end too.
            keepdims = 1 if first else self.keepdims
            total = getattr(op, self.op_type)(total, list(self.axes[first:]), keepdims=keepdims)
        return self._nan_if_empty(total, count(x, self.axes))

    def _in_blocks(self, x: Traced, cut: "_Cut") -> Traced:
        axis, length, op_type = self.axes[0], cut.length, self.op_type
        before, after = _sizes(x, 0, axis), _sizes(x, self.axes[-1] + 1, len(dims(x)))
        shape = before, [1] * len(self.axes) * self.keepdims, after
        is_flat = len(self.axes) == 1 or _is_zero(cut.padding)
        terms = x if is_flat else _reshape(x, before, length, after)
        for level in itertools.count(1):
            terms = getattr(op, op_type)(cut.of(terms, before, after, axis), [axis + 1], keepdims=0)
            if op_type == "ReduceMean" and not _is_zero(cut.padding):
                # Means of means, and a count in no other form: float16 would overflow.
                terms = terms * (_share(cut.padding, cut.length, x) + 1)
            op_type = _of_parts(op_type)
            if cut.blocks <= _BLOCK if isinstance(length, int) else level == _LEVELS:
                break
            if cut.full_blocks is None and not isinstance(length, int):
                # quant_pre_process cannot follow the divisor, but can go on from a tensor's shape.
                before = before and op.Shape(terms, end=axis)
                after = after and op.Shape(terms, start=axis + 1)
                cut = _Cut.padded(op.Shape(terms, start=axis, end=axis + 1), _BLOCK)
            else:
                cut = cut.of_blocks(_BLOCK)
        total = self._nan_if_empty(getattr(op, op_type)(terms, [axis], keepdims=0), length)
        return _reshape(total, *shape)

    def _nan_if_empty(self, total: Traced, length: Length) -> Traced:
        if self.op_type != "ReduceMean" or (isinstance(length, int) and length):
            return total
        return total / (_vector(length).to(total.dtype) > 0).to(total.dtype)


@dataclass(frozen=True)
class _Cut:
    """An axis of ``length`` elements as ``blocks`` blocks of ``size``, filled up with zeros."""

    length: Length
    size: Length
    blocks: Length
    padding: Length = 0
    full_blocks: Length = None

    @staticmethod
    def padded(length: Length, most: int, below: Length = None) -> "_Cut":
        """``below`` is the length or one less. tract's algebra fails on a quotient of a sum."""
        if isinstance(length, int):
            return _Cut(length, most, -(-length // most), -length % most)
        size, full = op.Min(length, [most]), (length if below is None else below) / most
        return _Cut(length, size, full + 1, (full + 1) * size - length, full)

    def of_blocks(self, most: int) -> "_Cut":
        return _Cut.padded(self.blocks, most, self.full_blocks)

    def of(self, x: Traced, before: Any, after: Any, axis: int) -> Traced:
        if not _is_zero(self.padding):  # tract takes no Pad of a dynamic size.
            zeros = op.Expand(constant(0, x.dtype), _vector(before, self.padding, after))
            x = op.Concat(x, zeros, axis=axis)
        return _reshape(x, before, self.blocks, self.size, after)


def count(x: Traced, axes: Sequence[int]) -> Length:
    """The number of elements along some neighbouring axes."""
    sizes = [dims(x)[axis] for axis in axes]
    fixed = math.prod(size for size in sizes if isinstance(size, int))
    factors = [_sizes(x, a, a + 1) for a in axes if not isinstance(dims(x)[a], int)]
    # A ReduceProd would hide from tract that this is a size.
    return functools.reduce(operator.mul, factors + [fixed] * (fixed != 1 or not factors))


def running_sum(x: Traced, axis: int) -> Traced:
    """``CumSum`` within blocks, plus the running sum of the blocks that come before."""
    before, after = _sizes(x, 0, axis), _sizes(x, axis + 1, len(dims(x)))

    def level(terms: Traced, cut: _Cut, number: int) -> Traced:
        blocks, is_fixed = cut.of(terms, before, after, axis), isinstance(cut.length, int)
        within = op.CumSum(blocks, axis + 1, exclusive=int(number > 1))
        if number == 1:
            totals = op.Gather(within, -1, axis=axis + 1)
        else:
            totals = op.ReduceSum(blocks, [axis + 1], keepdims=0)
        if cut.blocks <= _RUNNING_BLOCK if is_fixed else number == _LEVELS:
            earlier = op.CumSum(totals, axis, exclusive=1)
        else:
            earlier = level(totals, cut.of_blocks(_RUNNING_BLOCK), number + 1)
        whole = within + _reshape(earlier, before, cut.blocks, 1, after)
        whole = _reshape(whole, before, cut.blocks * cut.size, after)
        if _is_zero(cut.padding):
            return whole
        return op.Slice(whole, [0], _vector(cut.length), [axis])

    length = count(x, [axis])
    result = level(x, _Cut.padded(length, _RUNNING_BLOCK), 1)
    # quant_pre_process cannot tell the length of the slice.
    return result if isinstance(length, int) else _reshape(result, before, length, after)


def _of_parts(op_type: str) -> str:
    return "ReduceSum" if op_type == "ReduceSumSquare" else op_type


def _divisor(length: Length, most: int) -> Length:
    """The largest block size that divides a length."""
    if isinstance(length, int):
        return max(size for size in range(1, most + 1) if not length % size)
    divides = op.Equal(op.Mod(length, list(range(most, 0, -1))), 0)
    return most - op.ArgMax(divides.to(FLOAT))  # quant_pre_process fails after a ReduceMax.


def _share(part: Length, whole: Length, like: Traced) -> Any:
    return part / whole if isinstance(whole, int) else part.to(like.dtype) / whole.to(like.dtype)


def _is_zero(length: Length) -> bool:
    return isinstance(length, int) and not length


def _sizes(x: Traced, start: int, stop: int) -> Any:
    sizes = dims(x)[start:stop]
    is_fixed = all(isinstance(size, int) for size in sizes)
    return sizes if is_fixed else op.Shape(x, start=start, end=stop)


def _vector(*pieces: Any) -> Traced:
    vectors: Any = [[piece] if isinstance(piece, int) else piece for piece in pieces if piece != []]
    if all(isinstance(vector, list) for vector in vectors):
        return constant([size for vector in vectors for size in vector])
    return op.Concat(*vectors, axis=0) if len(vectors) > 1 else vectors[0]


def _reshape(x: Traced, *pieces: Any) -> Traced:
    return op.Reshape(x, _vector(*pieces), allowzero=1)
