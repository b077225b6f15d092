"""The plots that most tutorials end with, and the timings that one of them shows."""

import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence

import matplotlib.pyplot as plt
import numpy as np
from numpy.typing import ArrayLike

from opferry.comparing.report import Report

_MARKERS = "ox+^sv"


def compare(
    expected: ArrayLike,
    results: Mapping[str, ArrayLike],
    *,
    title: str,
    x: ArrayLike | None = None,
    xlabel: str = "element",
    ylabel: str = "value",
    reference: str = "NumPy",
) -> None:
    """Plot each of ``results`` over the ``expected`` values, and its absolute error below.

    It returns nothing, and leaves a new matplotlib figure for ``plt.show()``.
    """
    wanted = np.asarray(expected, np.float64).ravel()
    at = np.arange(wanted.size) if x is None else np.asarray(x).ravel()
    figure, (values, errors) = plt.subplots(
        2, 1, sharex=True, figsize=(7, 4.9), height_ratios=(2, 1), layout="constrained"
    )
    values.plot(at, wanted, color="0.55", linewidth=2, label=reference)
    size = 8 if wanted.size <= 40 else 5.5 if wanted.size <= 100 else 2.5
    for (label, result), marker in zip(results.items(), itertools.cycle(_MARKERS)):
        got = np.asarray(result, np.float64).ravel()
        values.plot(at, got, marker, markersize=size, fillstyle="none", label=label)
        errors.plot(at, np.abs(got - wanted), marker, markersize=size, fillstyle="none")
    values.set(ylabel=ylabel)
    values.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    errors.set(xlabel=xlabel, ylabel="absolute error")
    if not any(np.any(line.get_ydata()) for line in errors.lines):
        errors.set(ylim=(-0.2, 1), yticks=[0])
        errors.text(0.5, 0.6, "exactly equal", ha="center", transform=errors.transAxes)
    figure.suptitle(title)


def plot_errors(report: Report, *, title: str = "Error by layer") -> None:
    """Plot the total and the own error of each of ``report.steps``, and name the worst three.

    It returns nothing, and leaves a new matplotlib figure for ``plt.show()``.
    """
    if not report.steps:
        raise ValueError("The report has no steps: verify makes them only after a mismatch.")
    errors = np.array([(step.error, step.own_error) for step in report.steps])
    top = 1.1 * errors[np.isfinite(errors)].max(initial=0) or 1  # An overflow is drawn here.
    total, own = np.minimum(errors, top).T
    _, axes = plt.subplots(figsize=(7, 4.9), layout="constrained")
    axes.plot(total, color="0.55", label="total error")
    axes.vlines(range(len(own)), 0, own, label="own error")
    for place, marker in zip(np.argsort(-own, kind="stable")[:3], "os^", strict=False):
        step = report.steps[place]
        axes.plot(place, own[place], marker, label=step.module or step.node or step.operator)
    axes.set(title=title, xlabel="step, from input to output", ylabel="relative error")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=2, frameon=False)


def plot_speed(
    sizes: Sequence[float],
    timings: Sequence[Mapping[str, float]],
    *,
    title: str,
    xlabel: str = "elements",
) -> None:
    """Plot time against size, from one result of :func:`time_calls` for each size.

    It returns nothing, and leaves a new matplotlib figure for ``plt.show()``.
    """
    _, axes = plt.subplots(figsize=(7, 4.9), layout="constrained")
    for label, marker in zip(timings[0], itertools.cycle(_MARKERS)):
        axes.loglog(sizes, [1e6 * timing[label] for timing in timings], marker=marker, label=label)
    axes.set(title=title, xlabel=xlabel, ylabel="time per call in microseconds")
    axes.grid(alpha=0.3)
    axes.legend()


def time_calls(calls: Mapping[str, Callable[[], object]], seconds: float = 0.2) -> dict[str, float]:
    """Time several functions that take no arguments.

    The calls take turns for about ``seconds``, and at least three rounds, so that a busy machine
    slows them alike. A short call is repeated to fill a millisecond.

    :return: A dict with the best time of each call, in seconds.
    """
    best = dict.fromkeys(calls, math.inf)
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < 3 or time.perf_counter() < deadline:
        for label, call in calls.items():
            repeats = max(1, int(1e-3 / best[label]))
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            best[label] = min(best[label], (time.perf_counter() - start) / repeats)
        rounds += 1
    return best
