"""The gamma function's logarithm, its derivatives, Hurwitz's zeta, and the incomplete gamma.

Asymptotic series in Bernoulli numbers serve large arguments, and reflection negative ones.
"""

import functools
import math
from fractions import Fraction

from torch import Tensor

from opferry.exporter.ops.elementwise import formulas
from opferry.exporter.ops.elementwise.formulas import any_of, formula, tolerance_of
from opferry.exporter.registry import aten, translation
from opferry.graph.builder import DOUBLE, Traced, branch, constant, loop, op

_LARGE = 9  # From here on, the series below reach float64's precision...
_ORDERS = range(2, 18, 2)  # ...with the Bernoulli numbers of these orders.
_WHOLE = 2.0**53  # Every larger double is an integer.
_MOST_TERMS = 100_000  # The incomplete gamma needs about 9 * sqrt(a) where x is near a.


@functools.cache
def _bernoulli(n: int) -> Fraction:
    earlier = sum(math.comb(n + 1, k) * _bernoulli(k) for k in range(n))
    return -Fraction(earlier, n + 1) if n else Fraction(1)


def _lgamma_without_roots(logarithm: Tensor) -> Tensor:
    x = logarithm.exp()
    return x.lgamma() / ((x - 1) * (x - 2))


def _from_one_half(x: Traced, tolerance: float) -> Traced:
    """``lgamma(x)`` for ``x >= 0.5``."""
    logarithm = op.Log(x)
    rootless = formulas.fitted(
        _lgamma_without_roots, logarithm, math.log(0.5), math.log(_LARGE), tolerance
    )
    terms = [float(_bernoulli(n) / (n * (n - 1))) for n in _ORDERS]
    terms = [term for k, term in enumerate(terms) if abs(term) / _LARGE ** (2 * k + 1) > tolerance]
    stirling = (x - 0.5) * (logarithm - 1) + (math.log(2 * math.pi) - 1) / 2
    stirling = stirling + formulas.polynomial(op.Reciprocal(x * x), terms) / x
    return op.Where(x < _LARGE, rootless * (x - 1) * (x - 2), stirling)


@formula(aten.lgamma.default, in_float64=True)
def lgamma(x: Traced, tolerance: float) -> Traced:
    x = op.Max(x, -_WHOLE)
    mirrored = _from_one_half(op.Max(x, 1 - x), tolerance)
    sine = op.Sin(math.pi * abs(x - op.Round(x)))
    return op.Where(x < 0.5, math.log(math.pi) - op.Log(sine) - mirrored, mirrored)


@formula(aten.digamma.default, in_float64=True)
def digamma(x: Traced, tolerance: float) -> Traced:
    # No term is spared in float32: near the root, all of the result is in the last digits.
    positive = op.Where(x < 0, 1 - x, x)
    skipped = op.Reciprocal(positive)
    for step in range(1, _LARGE):
        skipped = skipped + op.Reciprocal(positive + step)
    large = positive + _LARGE
    square = op.Reciprocal(large * large)
    series = square * formulas.polynomial(square, [float(_bernoulli(n) / n) for n in _ORDERS])
    mirrored = op.Log(large) - 0.5 / large - series - skipped
    angle = math.pi * (x - op.Round(x))
    cotangent = op.Where(op.Equal(angle, 0), math.nan, op.Cos(angle) / op.Sin(angle))
    return op.Where(x < 0, mirrored - math.pi * cotangent, mirrored)


def _euler_maclaurin(s: Traced, q: Traced) -> Traced:
    """The sum of ``(q + k) ** -s`` over all ``k >= 0``, for ``q > 0``."""
    inverse = op.Reciprocal(q + _LARGE)
    square = inverse * inverse
    bounded = op.Min(s, 1e15)  # Beyond, the series would overflow, and its factor is zero.
    weights = constant([float(_bernoulli(n) / math.factorial(n)) for n in (*_ORDERS, 18)], DOUBLE)

    def step(index: Traced, direct: Traced, series: Traced, term: Traced) -> list[Traced]:
        k = index.to(DOUBLE)
        rising = bounded + (2 * k + 1)
        return [
            direct + op.Pow(op.Reciprocal(q + k), s),
            series + op.Gather(weights, index) * term,
            term * (rising * (rising + 1) * square),
        ]

    first = bounded * square
    zeros = op.Expand(constant(0, DOUBLE), op.Shape(first))
    direct, series, _ = loop(_LARGE, step, zeros, zeros, first)
    return direct + op.Pow(inverse, s - 1) * (op.Reciprocal(s - 1) + inverse / 2 + series)


def _hurwitz(s: Traced, q: Traced) -> Traced:
    def with_negatives() -> Traced:
        # The terms on each side of zero are a sum of their own, less those to the left of q.
        sign = op.Pow(constant(-1, DOUBLE), s)
        right = _euler_maclaurin(s, op.Where(q < 0, q - op.Floor(q), q))
        both = right + sign * _euler_maclaurin(s, op.Ceil(q) - q)
        return op.Where(q < 0, both - sign * _euler_maclaurin(s, 1 - q), right)

    total = branch(any_of(q < 0), with_negatives, lambda: _euler_maclaurin(s, q))
    return op.Where((q <= 0) & op.Equal(q, op.Floor(q)), math.inf, total)


@formula(aten.special_zeta, in_float64=True)
def zeta(s: Traced, q: Traced, tolerance: float) -> Traced:
    return op.Where(op.Equal(s, 1), math.inf, op.Where(s < 1, math.nan, _hurwitz(s, q)))


@translation(aten.polygamma.default)
def polygamma(n: int, x: Traced) -> Traced:
    dtype = formulas.floating_type(x)
    wide = x.to(dtype).to(DOUBLE)
    if n == 0:
        return digamma(wide, tolerance_of(dtype)).to(dtype)
    factorial = math.prod(map(float, range(1, n + 1)))
    return ((-1) ** (n + 1) * factorial * _hurwitz(constant(n + 1, DOUBLE), wide)).to(dtype)


def _incomplete(a: Traced, x: Traced, tolerance: float, upper: bool) -> Traced:
    """A power series gives the lower part for ``x < a + 1``; else a fraction gives the upper."""
    factor = op.Exp(a * op.Log(x) - x - lgamma(a, tolerance_of(DOUBLE)))
    factor = op.Where(op.IsInf(a) | op.IsInf(x), 0, factor)
    below, negligible = (x < a + 1) & (a > 0), ~(factor > 0)
    # Each element gives the expansion that it does not need an argument that ends it at once.
    near, far = op.Where(below & ~negligible, x, 0), op.Where(below | negligible, 1e300, x)
    shape = op.Where(negligible, 1, a)

    def unsettled(term: Traced, total: Traced) -> Traced:
        return abs(term) > abs(total) * (tolerance / 4)

    def step(index: Traced, term: Traced, total: Traced, ratio: Traced) -> list[Traced]:
        # Steed's method turns Legendre's continued fraction into a sum as well.
        k = index.to(DOUBLE) + 1
        numerator = k * (shape - k) * ratio
        ratio = op.Reciprocal(far + 2 * k + 1 - shape + numerator)
        term = term * op.Where(below, near / (shape + k), -numerator * ratio)
        return [term, total + term, ratio]

    ratio = op.Reciprocal(far + 1 - shape)
    first = op.Where(below, op.Reciprocal(shape), ratio)
    term, total, _ = loop(
        _MOST_TERMS, step, first, first, ratio, proceed=lambda t, s, _: any_of(unsettled(t, s))
    )
    part = factor * total
    part = op.Where(below, 1 - part, part) if upper else op.Where(below, part, 1 - part)
    undefined = ~((a >= 0) & (x >= 0)) | (op.IsInf(a) & op.IsInf(x))
    return op.Where(undefined | unsettled(term, total), math.nan, part)


formula(aten.igamma.default, in_float64=True)(functools.partial(_incomplete, upper=False))
formula(aten.igammac.default, in_float64=True)(functools.partial(_incomplete, upper=True))
