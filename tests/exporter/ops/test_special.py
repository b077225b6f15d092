"""Special and elementwise functions, against mpmath over wide ranges and eager at the edges."""

import functools
import itertools
import math

import mpmath as mp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from exporting import assert_exports, assert_matches, export, mostly_slow, plain_runner
from opinfo import assert_opinfo, assert_samples_export, samples, table
from torch import special

FLOATS = [torch.float32, torch.float64]
INF, NAN = math.inf, math.nan


def decades(low, high, count=40):
    return np.logspace(low, high, count)


def both_signs(*parts):
    return np.concatenate([*parts, *(-part for part in parts)])


def around(centre):
    return centre + both_signs(decades(-14, -1, 14))


def normal_tail(x):
    return mp.erfc(x / mp.sqrt(2)) / 2


def ndtri(p):
    if p > 0.5:
        return -ndtri(1 - p)
    guess = special.ndtri(torch.tensor(float(p), dtype=torch.float64)).item()
    return mp.findroot(lambda x: mp.log(normal_tail(-x) / p), guess) if 0 < p < 0.5 else guess


def erfcx(x):
    return mp.exp(x * x) * mp.erfc(x) if x < 1e10 else 1 / (x * mp.sqrt(mp.pi))


def bessel(order, scaled):
    def reference(x):
        if abs(x) > 1e17:
            return mp.sign(x) ** order / mp.sqrt(2 * mp.pi * abs(x)) if scaled else mp.nan
        return mp.besseli(order, x) * (mp.exp(-abs(x)) if scaled else 1)

    return reference


ANY = both_signs(decades(-300, -30, 8), decades(-30, 0), np.linspace(0.03, 40, 150))
WIDE = np.concatenate([ANY, both_signs(decades(1, 2.84))])
HUGE = decades(2, 300, 60)
GAMMA = np.concatenate([ANY[abs(ANY) != 40], HUGE, around(1), around(2), around(-3)])
UNIT = np.concatenate([decades(-300, -1, 90), np.linspace(0.01, 0.99, 99), 1 - decades(-16, -1)])

# Each name has a function, its reference, and the points where they are compared.
UNARY = {
    "lgamma": (torch.lgamma, lambda x: mp.re(mp.loggamma(x)), GAMMA),
    "digamma": (torch.digamma, mp.digamma, GAMMA),
    **{
        f"polygamma{n}": (functools.partial(torch.polygamma, n), functools.partial(mp.psi, n), at)
        for n, at in ((1, GAMMA[::2]), (2, GAMMA[::4]), (25, ANY[::6] + 0.003))
    },
    "erf": (torch.erf, mp.erf, ANY),
    "erfc": (torch.erfc, mp.erfc, ANY),
    "erfcx": (special.erfcx, erfcx, np.concatenate([ANY, HUGE])),
    "ndtr": (special.ndtr, lambda x: normal_tail(-x), ANY),
    "log_ndtr": (
        special.log_ndtr,
        lambda x: mp.log(normal_tail(-x)) if x < 0 else mp.log1p(-normal_tail(x)),
        np.concatenate([ANY, -decades(1, 15)]),
    ),
    "erfinv": (torch.erfinv, mp.erfinv, both_signs(UNIT[::2])),
    "ndtri": (special.ndtri, ndtri, np.concatenate([UNIT, around(0.5)])),
    "i0": (special.i0, bessel(0, False), WIDE),
    "i1": (special.i1, bessel(1, False), WIDE),
    "i0e": (special.i0e, bessel(0, True), np.concatenate([WIDE, HUGE])),
    "i1e": (special.i1e, bessel(1, True), np.concatenate([WIDE, -HUGE])),
    "atan": (torch.atan, mp.atan, np.concatenate([ANY, HUGE])),
    "asin": (torch.asin, mp.asin, both_signs(UNIT)),
    "acos": (torch.acos, mp.acos, both_signs(UNIT)),
    "log1p": (torch.log1p, mp.log1p, np.concatenate([-UNIT, UNIT, HUGE])),
    "expm1": (torch.expm1, mp.expm1, WIDE),
    "logsigmoid": (F.logsigmoid, lambda x: -mp.log1p(mp.exp(-x)), WIDE),
    "softplus": (
        lambda x: F.softplus(x, threshold=1000),
        lambda x: mp.log1p(mp.exp(x)),
        WIDE,
    ),
}
RELATIVE = {torch.float32: 5e-7, torch.float64: 5e-13}


@functools.cache
def exported(function, dtype, arity=1):
    inputs = [torch.full((5,), 0.5, dtype=dtype) for _ in range(arity)]
    return plain_runner(export(function, inputs, [[0]] * arity))


def assert_accurate(function, reference, dtype, *points):
    inputs = [torch.tensor(np.asarray(each)).to(dtype) for each in points]
    expected = []
    with mp.workdps(40):
        for values in zip(*(x.tolist() for x in inputs), strict=True):
            try:
                usable = all(map(math.isfinite, values))
                expected.append(float(reference(*map(mp.mpf, values))) if usable else NAN)
            except (ValueError, ZeroDivisionError):  # Rounding to float32 made it a pole.
                expected.append(NAN)
    expected = torch.tensor(expected, dtype=torch.float64).to(dtype)
    kept = ~expected.isnan()
    assert kept.double().mean() > 0.7
    got = exported(function, dtype, len(inputs))(*inputs)[0]
    rtol, atol = RELATIVE[dtype], torch.finfo(dtype).tiny
    assert_matches([got[kept]], expected[kept], rtol=rtol, atol=atol)


@pytest.mark.parametrize("dtype", mostly_slow(FLOATS, torch.float32))
@pytest.mark.parametrize("name", UNARY)
def test_relative_accuracy(name, dtype):
    function, reference, points = UNARY[name]
    assert_accurate(function, reference, dtype, points)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", UNARY)
def test_edges_and_sizes(name, dtype):
    function = UNARY[name][0]
    run = exported(function, dtype)
    x = torch.tensor([0, -0.0, 1, -1, 2, -2, INF, -INF, NAN, -1e30, 1e30], dtype=dtype)
    expected = function(x.double()).to(dtype)
    if name.startswith("polygamma"):
        # Eager's trigamma has rounding noise at its poles, and its zeta NaN at infinity.
        pole = function(torch.zeros((), dtype=dtype))
        expected = torch.where((x < 0), pole, torch.where(x == INF, 0, expected))
    for length in (len(x), 1, 0):
        assert_matches(run(x[:length]), expected[:length], rtol=1e-6, atol=1e-37)


def pairs(first, second):
    return np.array(list(itertools.product(first, second))).T


def regularised_gamma(upper):
    def reference(a, x):
        return mp.gammainc(a, *((x, mp.inf) if upper else (0, x)), regularized=True)

    return reference


MAGNITUDES = both_signs(np.array([1e-300, 1e-160, 1e-30, 1e-8, 0.7, 1, 3, 200, 1e8, 1e30, 1e200]))
EXPONENTS = both_signs(np.array([1e-9, 0.3, 5, 30, 200, 201, 2000, 1e30]))
SHAPES = pairs([0.05, 0.5, 1, 2, 7.5, 40, 150], [1e-20, 0.01, 0.9, 1.6, 3, 9, 39, 42, 140, 600])
BINARY = {
    "atan2": (torch.atan2, mp.atan2, pairs(MAGNITUDES, MAGNITUDES)),
    "hypot": (torch.hypot, mp.hypot, pairs(MAGNITUDES, MAGNITUDES)),
    "logaddexp": (
        torch.logaddexp,
        lambda a, b: mp.log(mp.exp(a) + mp.exp(b)),
        pairs(EXPONENTS, EXPONENTS),
    ),
    "logaddexp2": (
        torch.logaddexp2,
        lambda a, b: mp.log(2**a + 2**b, 2),
        pairs(EXPONENTS, EXPONENTS),
    ),
    "zeta": (
        special.zeta,
        lambda s, q: mp.zeta(s, q) if s < 9 else mp.fsum((q + k) ** -s for k in range(300)),
        np.hstack([pairs([1.001, 1.5, 2, 3.7, 30], decades(-8, 1.5, 9)), pairs([2, 3], [-7.3])]),
    ),
    "igamma": (torch.igamma, regularised_gamma(False), SHAPES),
    "igammac": (torch.igammac, regularised_gamma(True), SHAPES),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", BINARY)
def test_relative_accuracy_of_binary_functions(name, dtype):
    function, reference, points = BINARY[name]
    if name == "atan2" and dtype == torch.float32:
        points = points[:, (abs(points) > 1e-38).all(0)]  # mpmath has no signed zero.
        points = points[:, (abs(points) < 1e38).all(0)]
    assert_accurate(function, reference, dtype, *points)


EDGES = [0.0, -0.0, 1.0, -1.0, 2.5, INF, -INF, NAN]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", [*BINARY, "copysign", "fmax", "fmin"])
def test_binary_functions_at_every_pair_of_edges(name, dtype):
    function = BINARY[name][0] if name in BINARY else getattr(torch, name)
    a, b = torch.tensor(pairs(EDGES, EDGES)).to(dtype)
    if name in ("zeta", "igamma", "igammac"):
        # Eager's answers to NaN, and zeta's to infinity, follow only the order of its tests.
        usable = (a + b).isfinite() if name == "zeta" else ~(a + b).isnan()
        a, b = a[usable], b[usable]
    run = exported(function, dtype, 2)
    got, expected = run(a, b)[0], function(a, b)
    assert_matches([got], expected)
    if name in ("atan2", "copysign"):
        numbers = ~expected.isnan()
        assert torch.equal(got.signbit()[numbers], expected.signbit()[numbers])
    assert run(a[:0], b[:0])[0].shape == (0,)


@pytest.mark.parametrize("name", ["igamma", "igammac"])
def test_incomplete_gamma_of_shape_zero(name):
    x = torch.tensor([1e-9, 0.5, 3.0])
    got = exported(BINARY[name][0], torch.float32, 2)(torch.zeros(3), x)[0]
    assert got.tolist() == [float(name == "igamma")] * 3


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float16])
def test_signs_angles_and_exponents(dtype):
    limits = torch.finfo(dtype)
    extremes = [limits.max, -limits.tiny, limits.tiny * limits.eps, 8 - 4 * limits.eps, 8]
    x = torch.tensor([*EDGES, *extremes], dtype=dtype)

    def function(x):
        signs = x.signbit(), x.copysign(-0.0).signbit() | x.isnan(), x.copysign(2)
        return *signs, x.angle(), x.frexp()

    assert_matches(plain_runner(export(function, [x]))(x), function(x), rtol=0, atol=0)


def test_angle_of_complex_numbers_on_the_axes():
    real, imaginary = torch.tensor(pairs(EDGES[:5], EDGES[:5])).float()

    def phase(real, imaginary):
        return torch.complex(real, imaginary).angle()

    run = plain_runner(export(phase, [real, imaginary]))
    assert_matches(run(real, imaginary), np.arctan2(imaginary.numpy(), real.numpy()))


def test_mixed_types_and_dynamic_broadcasting():
    def function(x, counts):
        return (
            torch.atan2(counts, x),
            torch.hypot(x, x[:1].double()),
            torch.fmax(counts, x),
            torch.copysign(counts, x),
            special.zeta(2, x.abs()),
            torch.logaddexp(x, x.double().sum()),
            counts.lgamma(),
            torch.mvlgamma(x.abs() + 2, 3),
        )

    def make_inputs(n, generator):
        return torch.randn(n, 3, generator=generator), torch.randint(9, (n, 1), generator=generator)

    assert_exports(function, make_inputs, sizes=(1, 40))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_are_computed_wider(dtype):
    def function(x):
        x = x.to(dtype)
        results = x.lgamma(), x.erfinv(), x.log1p(), x.expm1(), x.i0(), x.hypot(x), x.atan2(-x)
        return [each.float() for each in (*results, x.fmax(1 - x), x.logaddexp(x))]

    x = torch.linspace(0.01, 0.99, 30).to(dtype).float()
    run = plain_runner(export(function, [x]))
    assert_matches(run(x), function(x), rtol=2 * torch.finfo(dtype).eps, atol=0)


OPINFO = [
    *("lgamma", "digamma", "erfinv", "i0", "erf", "erfc", "log1p", "expm1", "frexp", "signbit"),
    *("atan2", "angle", "hypot", "copysign", "fmax", "fmin", "logaddexp", "logaddexp2"),
    *("igamma", "igammac", "nn.functional.logsigmoid", "nn.functional.softplus"),
    *(f"special.{name}" for name in ("i0e", "i1", "i1e", "ndtr", "ndtri", "log_ndtr", "erfcx")),
    *("special.zeta", "special.modified_bessel_i0", "special.modified_bessel_i1"),
    *(f"polygamma.polygamma_n_{n}" for n in range(5)),
    *(f"mvlgamma.mvlgamma_p_{p}" for p in (1, 3, 5)),
    "special.polygamma.special_polygamma_n_0",
]


def is_trigamma(sample):
    return any(leaf == 1 for leaf in sample.leaves if isinstance(leaf, int))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        (name, dtype)
        for name in OPINFO
        for dtype in (torch.float32, torch.float64, torch.int64)
        if table()[name].supports_dtype(dtype, "cpu")
    ],
)
def test_opinfo(name, dtype):
    if "polygamma" not in name:
        assert_opinfo(name, dtype)
        return
    # Eager's trigamma is off by up to 1e-3 near its poles in float32, and 1e-9 in float64.
    chosen = samples(name, dtype)
    for sample in chosen:
        if dtype == torch.int64 and is_trigamma(sample):
            sample.inputs = [x.abs() for x in sample.inputs]  # On a pole it gives only noise.
    assert_samples_export(chosen, rtol=1e-8 if dtype == torch.float64 else 1e-3, atol=1e-9)
