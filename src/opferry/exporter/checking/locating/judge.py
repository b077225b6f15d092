"""Judge one operator alone: PyTorch gets the very inputs that ONNX Runtime had."""

import contextlib
import enum
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from opferry.compat.operators import OpOverload, short_name
from opferry.exporter.checking.locating.non_unique import (
    excuse_singular,
    is_another_right_answer,
    is_factor,
    picks_among_ties,
)
from opferry.exporter.checking.locating.replay import Replay, Values
from opferry.exporter.checking.tolerance import (
    DEFAULT,
    Tolerance,
    absolute_error,
    is_alike,
    relative_error,
)
from opferry.exporter.diagnostics.origin import origin_of

# ONNX Runtime's kernels for these are accurate near 1, but not relative to a tiny result.
_SATURATING = {"sigmoid", "silu", "gelu", "tanh", "erf", "erfc", "softplus", "mish", "elu", "glu"}
_RECURRENT = re.compile("lstm|gru|rnn_tanh")
SATURATION_ERROR = 1e-6
# Each value on its own, however small beside the others.
ELEMENTWISE = Tolerance(rtol=1e-2, atol=0.0)


class Verdict(enum.Enum):
    RIGHT = enum.auto()
    FREE = enum.auto()  # Another of several right answers.
    RANDOM = enum.auto()  # Its distribution is judged instead.
    UNKNOWN = enum.auto()  # After a free result that cannot be seen.
    IMPRECISE = enum.auto()  # Right but for its smallest values, which may matter later.
    WRONG = enum.auto()


#: After these, PyTorch goes on from ONNX Runtime's value.
CHOICES = (Verdict.FREE, Verdict.RANDOM, Verdict.UNKNOWN)


class Judgement(NamedTuple):
    verdict: Verdict
    error: float
    expected: Tensor | None  # Kept only where it is in doubt.


def judge(node: Node, replay: Replay, known: Values) -> Judgement:
    random_state = torch.get_rng_state()
    got, expected = known[node], replay.tensor(node, known)
    # A random mask may decide a size, but not a type or the number of axes.
    is_like = (got.dtype, got.dim()) == (expected.dtype, expected.dim())
    if not torch.equal(random_state, torch.get_rng_state()) and is_like:
        is_free = _hides_a_choice(node, replay, known)
        return Judgement(Verdict.UNKNOWN if is_free else Verdict.RANDOM, 0.0, None)
    if not is_alike(got, expected):
        return Judgement(Verdict.WRONG, torch.inf, expected)
    segment, error = replay.segment([node], known), relative_error(got, expected)
    is_pointwise = len(segment) == 1 and torch.Tag.pointwise in getattr(node.target, "tags", ())
    is_gated = any(_RECURRENT.search(origin_of(each).operator) for each in segment)
    saturates = (is_gated or short_name(node.target) in _SATURATING) and got.dtype != torch.float64
    if DEFAULT.accepts(got, expected, SATURATION_ERROR if saturates else 0.0):
        is_fine = got.dtype in (torch.float32, torch.float64)
        if (is_pointwise or saturates) and is_fine and not ELEMENTWISE.accepts(got, expected):
            return Judgement(Verdict.IMPRECISE, error, expected)
        return Judgement(Verdict.RIGHT, error, None)
    if is_another_right_answer(node, expected, replay, known):
        return Judgement(Verdict.FREE, 0.0, None)
    if _hides_a_choice(node, replay, known):
        return Judgement(Verdict.UNKNOWN, 0.0, expected)
    # A lone step function had exact inputs, and noise would excuse any error at its steps.
    lone = sum(isinstance(each.target, OpOverload) for each in segment) == 1
    is_exact = (is_pointwise and got.element_size() > 2) or (lone and _is_discrete(got))
    # ONNX Runtime hands on more digits of a half type than it shows.
    sources = (known.get(source) for each in segment for source in each.all_input_nodes)
    is_exact = is_exact and not any(not _is_discrete(x) and x.element_size() <= 2 for x in sources)  # type: ignore[union-attr]
    got = excuse_singular(node, expected, replay, known)
    if DEFAULT.accepts(got, expected) or _matches_float64(node, replay, known):
        return Judgement(Verdict.RIGHT, error, None)
    if not is_exact and DEFAULT.accepts(got, expected, 8 * _noise(node, expected, replay, known)):
        return Judgement(Verdict.RIGHT, error, None)
    return Judgement(Verdict.WRONG, error, expected)


def _hides_a_choice(node: Node, replay: Replay, known: Values) -> bool:
    before = replay.segment([node], known)[:-1]
    return any(is_factor(each) or picks_among_ties(each, replay, known) for each in before)


def _is_discrete(value: Any) -> bool:
    return not isinstance(value, Tensor) or not (value.is_floating_point() or value.is_complex())


def _matches_float64(node: Node, replay: Replay, known: Values) -> bool:
    """PyTorch may be the one that rounds badly."""

    def widen(_: Node, x: Any) -> Any:
        return x if _is_discrete(x) else x.to(torch.promote_types(x.dtype, torch.float64))

    with contextlib.suppress(Exception):
        return DEFAULT.accepts(known[node], replay.tensor(node, known, widen).to(known[node].dtype))
    return False


def _noise(node: Node, expected: Tensor, replay: Replay, known: Values) -> Tensor | float:
    """How far the result moves when every value before it is off in its last digits."""
    generator = torch.Generator().manual_seed(0)

    # A normalisation subtracts a mean, which has the rounding of a whole sum in it.
    digits = 16 if "_norm" in origin_of(node).operator else 1

    def shake(signs: Iterator[int], _: Node, value: Any) -> Any:
        if _is_discrete(value) or value.layout != torch.strided:
            return value
        steps = torch.tensor(2 * next(signs))
        steps = steps if steps else torch.randint(-2, 3, value.shape, generator=generator)
        return value + value * (steps * digits * torch.finfo(value.dtype).eps).to(value.dtype)

    # At random; and for a threshold, which chance could miss, all up and all down.
    patterns = [[0]] * 4 + [[1], [-1], [1, -1], [-1, 1]] * _is_discrete(expected)
    noise = absolute_error(expected, expected)
    for pattern in patterns:
        with contextlib.suppress(Exception):
            shaken = replay.tensor(node, known, functools.partial(shake, itertools.cycle(pattern)))
            if is_alike(shaken, expected):
                noise = noise.maximum(absolute_error(shaken, expected).nan_to_num(posinf=0.0))
    # Four runs miss the spread of some elements; their neighbours fill in.
    return noise.maximum(noise.median(-1, keepdim=True).values).maximum(noise.median())
