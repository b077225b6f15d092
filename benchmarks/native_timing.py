"""For native.py: time sessions against their peers, and keep the rows of its tables."""

import math
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import torch
from timing import write_table

import opferry

TABLES = {
    "speed": [("Work", "Peer", "Ours, ms", "Peer, ms", "Speed", "Target", "Met")],
    "scaling": [("Work", "Speed", "A copy's speed", "Memory, MiB", "At ten times, MiB")],
    "rewrites": [("Nodes", "Small input", "Large input")],
    "machine": [],
}


def record(table, *row):
    TABLES[table].append(row)
    print(f"{row[0]:38} {row[1]:24}", *(f"{cell:>9}" for cell in row[2:]), flush=True)


def write_tables():
    for name, rows in TABLES.items():
        write_table(f"native_{name}", rows)


def best_times(*calls, rounds=9, clock=time.thread_time):
    """The calls take turns, so that a busy machine slows them alike."""
    best = [math.inf] * len(calls)
    for _ in range(rounds):
        for i, call in enumerate(calls):
            deadline = clock() + 0.03
            while (start := clock()) < deadline or best[i] == math.inf:
                call()
                best[i] = min(best[i], clock() - start)
    return best


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def export_native(function, arrays, axes=None):
    module, args = Function(function).eval(), tuple(map(torch.from_numpy, arrays))
    options = {"dynamic_shapes": axes and (axes,), "native": True, "check": False}
    return opferry.export(module, args, **options).model_proto


def runner(model, arrays, threads=1):
    options = ort.SessionOptions()
    options.register_custom_ops_library(opferry.library_path())
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(model.SerializeToString(), options)
    feeds = {each.name: array for each, array in zip(model.graph.input, arrays, strict=True)}
    return lambda: session.run(None, feeds)


def compare(work, model, arrays, peers, two_threads=False):
    """``peers`` holds pairs of named calls, of which the fastest counts, and a target."""

    def show(peer, ours, theirs, target, work=work):
        verdict = (
            ("", "") if target is None else (target, "yes" if theirs >= target * ours else "NO")
        )
        figures = f"{1e3 * ours:.4g}", f"{1e3 * theirs:.4g}", f"{theirs / ours:.2f}"
        record("speed", work, peer, *figures, *verdict)

    one = runner(model, arrays)
    calls = {name: call for group, _ in peers for name, call in group.items()}
    ours, *others = best_times(one, *calls.values())
    times = dict(zip(calls, others, strict=True))
    for group, target in peers:
        fastest = min(group, key=times.get)
        label = f"fastest of {len(group)}: {fastest}" if len(group) > 1 else fastest
        show(label, ours, times[fastest], target)
    if two_threads:
        two = runner(model, arrays, threads=2)
        np.testing.assert_array_equal(one()[0], two()[0])
        two_time, one_time = best_times(two, one, rounds=30, clock=time.perf_counter)
        show("one thread", two_time, min(one_time, ours), 1.5, f"{work}, two threads")


def working_memory(model, arrays):
    """The bytes that a first run adds to a fresh process at its peak."""
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, f"{folder}/model.onnx")
        np.savez(f"{folder}/inputs.npz", *arrays)
        script = Path(__file__).with_name("native_memory.py")
        return int(subprocess.check_output([sys.executable, script, folder]))


def scaling(work, model, small, large):
    """Growth on ten times the input, beside that of a plain copy, which leaves the caches too."""
    biggest = [max(arrays, key=lambda array: array.nbytes) for arrays in (small, large)]
    copies = [partial(np.copyto, array.copy(), array) for array in biggest]
    times = best_times(runner(model, small), runner(model, large), *copies)
    memory = [f"{working_memory(model, arrays) / 2**20:.1f}" for arrays in (small, large)]
    kept = (f"{10 * small / large:.2f}" for small, large in (times[:2], times[2:]))
    record("scaling", work, *kept, *memory)
