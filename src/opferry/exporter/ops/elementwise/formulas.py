"""What elementwise formulas share: type promotion, exact helpers, and fitted polynomials."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.polynomial import chebyshev
from onnx_ir import tensor_adapters

from opferry.compat.translation import onnx_dtype
from opferry.exporter.registry import Function, Operator, translation
from opferry.graph.builder import DOUBLE, FLOAT, Traced, as_traced, constant, op, widened

Sampled = Callable[[torch.Tensor], torch.Tensor]
_FIT_POINTS = 96


def floating_type(*operands: Any) -> ir.DataType:
    """The type of the result when PyTorch applies a real function to one or two operands."""

    def like(x: object) -> Any:
        if not isinstance(x, ir.Value):
            return x
        assert x.dtype is not None
        dtype = tensor_adapters.to_torch_dtype(x.dtype)
        return torch.empty((1,) * len(x.shape or ()), dtype=dtype, device="meta")

    dtype = torch.result_type(like(operands[0]), like(operands[-1]))
    return onnx_dtype(dtype if dtype.is_floating_point else torch.get_default_dtype())


def tolerance_of(dtype: ir.DataType | None) -> float:
    """Where a series may stop, for a result of this type."""
    return 4e-16 if dtype == DOUBLE else 1e-9


def formula(*operators: Operator, in_float64: bool = False) -> Callable[[Function], Function]:
    """Translate real functions, on operands that are promoted and then at least float32.

    With ``in_float64`` the operands are doubles, and a last argument gives the tolerance.
    """

    def decorate(function: Function) -> Function:
        @translation(*operators)
        def translate(*operands: Any) -> Traced:
            dtype = floating_type(*operands)
            values = [as_traced(x, dtype) for x in operands]
            if in_float64:
                return function(*(x.to(DOUBLE) for x in values), tolerance_of(dtype)).to(dtype)
            return function(*map(widened, values)).to(dtype)

        return function

    return decorate


def finite(x: Traced) -> Traced:
    """Infinities become the largest finite numbers."""
    largest = np.finfo(np.float64 if x.dtype == DOUBLE else np.float32).max
    return op.Clip(x, -largest, largest)


def is_negative(x: Traced) -> Traced:
    """The sign bit of any number but NaN: the reciprocal of -0.0 is -inf."""
    return x + op.Reciprocal(x) < 0


def with_sign(magnitude: Traced, of: Traced) -> Traced:
    # A product, because ONNX Runtime's Where turns -0.0 into 0.0.
    return magnitude * (1 - 2 * is_negative(of).to(magnitude.dtype))


def times_power_of_two(x: Traced, exponent: Traced) -> Traced:
    """``x * 2**exponent`` on doubles, even where that power alone is out of range."""
    exponent = op.Clip(exponent, -2044, 2044)
    half = op.Floor(exponent / 2)
    two = constant(2, DOUBLE)
    return x * op.Pow(two, half) * op.Pow(two, exponent - half)


def any_of(flags: Traced) -> Traced:
    """Whether any element is true, as a scalar."""
    return op.ReduceSum(flags.to(FLOAT), keepdims=0) > 0


def polynomial(x: Traced, coefficients: Sequence[float]) -> Traced:
    """Horner's rule; the constant term comes first."""
    total = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        total = (total + coefficient) * x
    return total + coefficients[0]


@functools.cache
def _fit(sample: Sampled, low: float, high: float, tolerance: float) -> list[float]:
    # The cosines of whole multiples of one angle, reduced as integers, stay exact to the last bit.
    multiples = np.outer(np.arange(_FIT_POINTS), 2 * np.arange(_FIT_POINTS) + 1) % (4 * _FIT_POINTS)
    cosines = np.cos(multiples * (math.pi / (2 * _FIT_POINTS)))
    values = sample(torch.from_numpy(low + (cosines[1] + 1) * (high - low) / 2)).numpy()
    mean = values.mean()
    series = cosines @ (values - mean) * (2 / _FIT_POINTS)
    series[0] = mean
    small = np.abs(series) < tolerance * np.abs(values).max()
    length = np.flatnonzero(small[:-1] & small[1:])[0]
    return chebyshev.cheb2poly(series[:length]).tolist()


def fitted(sample: Sampled, x: Traced, low: float, high: float, tolerance: float) -> Traced:
    """A smooth function on ``[low, high]``: its Chebyshev series, cut off at the tolerance."""
    if (low, high) != (-1, 1):
        x = (x - (low + high) / 2) * (2 / (high - low))
    return polynomial(x, _fit(sample, low, high, tolerance))
