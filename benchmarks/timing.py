"""What the benchmarks share: timing calls in turns, and writing a table into the docs."""

import csv
import statistics
import time
from pathlib import Path


def speeds(peer, *rivals, seconds):
    """The peer's time in seconds, and then that time divided by each rival's.

    The calls take turns. The median over the rounds leaves out those that were disturbed.
    """
    rounds, end = [], time.thread_time() + seconds
    while time.thread_time() < end or len(rounds) < 7:
        rounds.append([])
        for call in (peer, *rivals):
            call()  # It finds the caches as a second call of its own would.
            start = time.thread_time()
            call()
            rounds[-1].append(time.thread_time() - start)
    ratios = (statistics.median(r[0] / r[i] for r in rounds) for i in range(1, len(rivals) + 1))
    return statistics.median(r[0] for r in rounds), *ratios


def write_table(name, rows):
    path = Path(__file__).parents[1] / "docs" / f"benchmark_{name}.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)
    print(path.read_text("utf-8"))
