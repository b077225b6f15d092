"""Time rivals against each other."""

import math
import time
from collections.abc import Callable, Mapping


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
