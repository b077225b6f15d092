"""Models on which a capture that trusts samples, or lets the unknown through, is silently wrong."""

import itertools
import math
import random
import sys

import numpy as np
import pytest
import torch
from soundness import RAISES, REFUSED, RIGHT, imported, outcome, ramp
from torch import nn

import opferry

QUIET, LOUD = ramp(4, 3), 80 * ramp(4, 3)
PLACES = pytest.mark.parametrize("place", ["project", "site-packages"])


@PLACES
@pytest.mark.parametrize(
    ("body", "example", "other"),
    [
        ("x[::3, ::3] if min(x.shape) > 20 and len(x) > 30 else x", ramp(5, 4), ramp(33, 21)),
        ("(x[:: len(x) // 5] if len(x) > 5 else x).sum(0)", ramp(5, 2), ramp(77, 2, low=0)),
        ("x - x.amax(0) if len(x) > 11 else x + 0", torch.zeros(5, 2), ramp(12, 2)),
        ("x[-16:] * 1 if len(x) >= 16 else x * 1", ramp(5), ramp(40)),
        ("x.T * 1 if x.shape[0] * x.shape[1] == 91 else x * 1", ramp(3, 4), ramp(7, 13)),
        ("x.new_full((2,), 7) if not all(x.shape) else x.sum(0)", ramp(3, 2), ramp(0, 2)),
    ],
    ids=["two sizes", "stride", "zeros", "boundary", "product", "empty"],
)
def test_a_decision_on_sizes_is_a_branch_wherever_it_lives(tmp_path, place, body, example, other):
    layers = imported(tmp_path / place, f"def apply(x): return {body}")
    assert outcome(layers.apply, example, other) == RIGHT


@PLACES
@pytest.mark.parametrize(
    "check",
    [
        "assert x.min() > -5, 'too low'",
        "torch._assert(x.min() > -5, 'too low')",
        "torch._check(x.min().item() > -5)",
    ],
)
def test_a_check_of_the_model_holds_wherever_it_lives(tmp_path, place, check):
    layers = imported(tmp_path / place, f"def apply(x):\n    {check}\n    return x.exp()")
    assert outcome(layers.apply, QUIET, LOUD) == RIGHT


def test_a_side_that_cannot_be_traced_on_the_example_is_ruled_out():
    model = lambda x: (x[:: len(x) // 24] if len(x) > 24 else x).sum(0)  # noqa: E731
    assert outcome(model, ramp(6, 2), ramp(77, 2, low=0)) == RAISES


def test_axes_that_broadcast_are_not_taken_for_one():
    def weighted(values, weights):
        return (values * weights).sum(0) * len(weights)

    calls = [(ramp(n, 2), ramp(m, 2, low=1, high=2)) for n, m in [(3, 3), (6, 1), (1, 6), (5, 5)]]
    assert outcome(weighted, *calls) == RAISES


def test_a_call_of_numpy_hides_no_branch():
    def squashed(x):
        y = torch.from_numpy(np.arctan(x.numpy()))
        return -y if len(y) > 700 else y

    assert outcome(squashed, ramp(5), ramp(701)) == RIGHT


def test_a_declared_range_that_settles_a_branch_is_enforced():
    shapes = (({0: torch.export.Dim("n", max=30)},),)
    model = lambda x: -x if len(x) > 30 else x * 3  # noqa: E731
    assert outcome(model, ramp(5), ramp(31), dynamic_shapes=shapes) == RAISES


def cholesky_or_identity(a):
    try:
        return torch.linalg.cholesky(a)
    except torch.linalg.LinAlgError:
        return torch.eye(2)


def share_or_nothing(counts):
    try:
        share = 100 / int(counts.sum())
    except ArithmeticError:
        share = 0.0
    return counts * share


def scaled_by_numpy(x):
    try:
        spread = float(np.ptp(x.numpy()))
    except Exception:
        spread = 2.0
    return x / spread


def averaged_by_numpy(x, valid):
    try:
        total = int(np.count_nonzero(valid.numpy()))
    except Exception:
        total = len(valid)
    return x.masked_fill(~valid, 0).sum() / total


def padded_to_a_known_length(x):
    extra = {"6": 1.0, "20": 5.0}
    return x + extra[f"{len(x)}"] if f"{len(x)}" in extra else x


def cropped_if_an_integer(x):
    length = x.size(0)
    return (x[:9] if type(length) is int and isinstance(length, int) else x) + 1


def centred_if_clipped(x):
    clipped = x.clamp(-3, 3) if x.max() > 3 else x
    return x + 1 if clipped is x else clipped - clipped.max()


def zero_for_nan(x):
    total = x.sum().item()
    return x.new_zeros(x.shape) if total != total else x + total


def rounded_to_hundreds(x):
    return x + round(int(x.max()), -2) if x.min() < 0 else x


def small_step_on_a_large_number(x):
    large = x.max().item()
    return torch.tensor([(large + 0.125) - large])


def polynomial_hash(ids):
    code = 7
    for each in ids.tolist():
        code = code * 131 + each
    return torch.tensor([code % 97])


def tagged_in_a_branch(x):
    y = x.clone()
    y.gain = 3.0
    if x.max() > 3:
        y.gain = 0.5
    return y * y.gain


class Alarm:
    level = 1.0

    def warning(self):
        self.level = 0.25


def damped_by_an_alarm(x):
    alarm = Alarm()
    if x.max() > 3:
        alarm.warning()
    return alarm.level * x


def pieces_written_in_place(x):
    y = x * 1
    for piece in y.split(3):
        piece.sub_(piece.mean())
    return y


def record_copied_on_one_side(x):
    first = {"signal": x}
    second = {**first} if x.max() < 3 else first
    second["signal"] = x.abs()
    return first["signal"] - 2 * second["signal"]


def skipped_by_python(x):
    return x * 3 if random.uniform(0, 1) > 0.05 else x


def skipped_by_numpy(x):
    return x * 3 if np.random.rand() > 0.05 else x


def reseeded(x):
    torch.manual_seed(3)
    return x + torch.rand(x.shape)


def approximated_for_export(x):
    return x.clamp(0, 1) * 0.22 + 0.505 if torch.onnx.is_in_onnx_export() else x.sigmoid()


def annotated(x):
    from torch import Tensor

    def inner():
        doubled: Tensor = 2 * x
        return doubled if x.max() > 3 else -doubled

    return inner()


def idle_calls_on_one_side(x):
    y = x + 2
    z = nn.functional.dropout(y.float(), 0.5, False).sin() if x.max() > 3 else x
    return z * y


def counted_on_one_side(x):
    class Ticks(itertools.count):
        __reduce__ = None  # As from Python 3.14 on.

    ticks = Ticks(2)
    y = x + next(ticks) if x.max() > 3 else x
    return y * next(ticks)


def counted_after_slicing(x):
    return x.sum() + len(x[:1]) + (x[-1:] * 2).shape[0]


def averaged_after_slicing(x):
    return x[:1].mean()


def asserted_for_one_row_or_none(x):
    passes = 0
    while passes < 3 and len(x[1:]) == 0:
        passes += 1
        for _ in x.split(3):
            assert str(len(x[1:])) == "7"
    return x + 1


def counted_unless_empty(x):
    return x[1:] * len(x[1:]) if len(x) else x


def only_sliced(x):
    return x[1:] - x[:-1] + x[:1].sum()


FLAGS = torch.tensor([True, False, True, False])
CASES = {
    cholesky_or_identity: (RAISES, torch.eye(2) * 4, -torch.eye(2)),
    share_or_nothing: (RAISES, torch.tensor([2, 3]), torch.tensor([0, 0])),
    scaled_by_numpy: (RIGHT, QUIET, LOUD),
    averaged_by_numpy: (RIGHT, (ramp(4), FLAGS | True), (ramp(4), FLAGS)),
    padded_to_a_known_length: (RIGHT, ramp(3), ramp(6), ramp(20)),
    cropped_if_an_integer: (RIGHT, ramp(4), ramp(30)),
    centred_if_clipped: (RIGHT, LOUD, QUIET),
    zero_for_nan: (RIGHT, ramp(2), torch.tensor([math.nan, 1])),
    rounded_to_hundreds: (RIGHT, ramp(3, low=1), 250 * ramp(3), 351 * ramp(3)),
    small_step_on_a_large_number: (RIGHT, ramp(2), 1e9 * ramp(2)),
    polynomial_hash: (RAISES, torch.arange(3), torch.arange(30)),
    tagged_in_a_branch: (RIGHT, QUIET, LOUD),
    damped_by_an_alarm: (REFUSED, QUIET, LOUD),
    pieces_written_in_place: (RAISES, QUIET, ramp(8, 3)),
    counted_after_slicing: (RAISES, ramp(4), ramp(1), ramp(0)),
    averaged_after_slicing: (RAISES, ramp(4), ramp(1), ramp(0)),
    asserted_for_one_row_or_none: (RIGHT, ramp(4), ramp(1), ramp(0)),
    counted_unless_empty: (RIGHT, ramp(4), ramp(1), ramp(0)),
    only_sliced: (RIGHT, ramp(4), ramp(1), ramp(0)),
    record_copied_on_one_side: (RIGHT, QUIET, LOUD),
    skipped_by_python: (REFUSED, QUIET),
    skipped_by_numpy: (REFUSED, QUIET),
    annotated: (RIGHT, QUIET, LOUD),
    idle_calls_on_one_side: (RIGHT, QUIET, LOUD),
    counted_on_one_side: (REFUSED, QUIET, LOUD),
    reseeded: (REFUSED, QUIET),
    approximated_for_export: (REFUSED, ramp(5, low=0)),
}


@pytest.mark.parametrize("model", CASES, ids=lambda model: model.__name__)
def test_python_means_what_it_means_in_pytorch(model):
    expected, *calls = CASES[model]
    assert outcome(model, *calls) == expected


@PLACES
def test_a_branch_may_set_a_global_of_another_module(tmp_path, place):
    source = """
        gain = 1.0
        def use(value):
            global gain
            gain = value
        def amplified(x):
            return x * gain + offset
    """
    settings = imported(tmp_path / place, source)
    settings.offset = 0.0

    def model(x):
        if x.max() > 3:
            settings.use(0.5)
            settings.offset = 2.0
        else:
            settings.use(4.0)
            settings.offset = 1.0
        return settings.amplified(x)

    assert outcome(model, QUIET, LOUD, QUIET) == RIGHT


class Ceiling(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("highest", torch.tensor(5.0))

    def forward(self, x):
        if x.max() > self.highest:
            self.highest.fill_(x.max())
        return x - self.highest


class CalibratedOnce(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.is_set = nn.Parameter(torch.ones(3), requires_grad=False), False

    def forward(self, x):
        if not self.is_set:
            self.gain.copy_(1 / x.std(0))
            self.is_set = True
        return x * self.gain


class WidestSoFar(nn.Module):
    width = 40

    def forward(self, x):
        self.width = len(x) if len(x) > self.width else self.width
        return x * (torch.arange(len(x))[:, None] / self.width).cos()


class ResetNowAndThen(nn.Module):
    ticks = 0

    def forward(self, x):
        self.ticks += 1
        return -x if self.ticks % 37 == 0 else x


@pytest.mark.parametrize(
    ("model", "name"),
    [(Ceiling, "highest"), (CalibratedOnce, "gain"), (WidestSoFar, "width")]
    + [(ResetNowAndThen, "ticks")],
)
def test_state_on_any_path_is_named(model, name):
    report = opferry.diagnose(model().eval(), (QUIET,), dynamic_shapes=({0: "n"},))
    assert "has state" in report.findings[0].message and name in report.findings[0].message


def test_state_in_a_global_is_refused(tmp_path):
    source = """
        steps = 0
        def warmed_up(x):
            global steps
            steps += 1
            return x if steps > 50 else x / 2
    """
    layers = imported(tmp_path, source)
    assert outcome(layers.warmed_up, QUIET) == REFUSED
    assert layers.steps == 0


def test_an_early_exit_may_come_after_any_of_many_layers():
    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Linear(3, 3) for _ in range(14)))

    def model(x):
        for layer in layers:
            x = x + layer(x)
            if x.norm() > 40:
                break
        return x

    assert outcome(model, QUIET, 10 * QUIET, LOUD) == RIGHT


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Python 3.11 lacks this syntax.")
def test_type_statements_and_type_parameters_are_converted(tmp_path):
    source = """
        def first[Item](items: list[Item]) -> Item:
            return items[0] if items[0].max() > 3 else items[1]
        def model(x):
            type Signals = list[torch.Tensor]
            def negated[Item](item: Item) -> Item:
                return -item
            signals: Signals = [x + 1, negated(x)]
            return first(signals) if x.min() < 0 else x
    """
    assert outcome(imported(tmp_path, source).model, QUIET, LOUD) == RIGHT
