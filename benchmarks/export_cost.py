"""What opferry's export and its check cost beside torch.onnx.export, on pretrained models."""

import argparse
import logging
import resource
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from timing import write_table

import opferry
from opferry.gallery import time_calls

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from pretrained import LOADERS, PLANTED, load

TARGETS = {
    "Speed of the export with check=False, beside stock": 1 / 1.2,
    "Speed of the file, beside the stock file": 1 / 1.05,
    "Speed of the export with the check, beside that without": 1 / 1.5,
    "Peak memory of a stock export, beside that of locating a fault": 1 / 3,
}


def runner(program, args):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    feeds = {each.name: x.numpy() for each, x in zip(session.get_inputs(), args, strict=True)}
    return lambda: session.run(None, feeds)[0]


def measure_times(name):
    model, args, sizes = load(name)
    exports = {
        "stock": lambda: torch.onnx.export(model, args, dynamic_shapes=sizes, verbose=False),
        "unchecked": lambda: opferry.export(model, args, dynamic_shapes=sizes, check=False),
        "checked": lambda: opferry.export(model, args, dynamic_shapes=sizes),
    }
    runs = {label: runner(exports[label](), args) for label in ("stock", "unchecked")}
    np.testing.assert_allclose(runs["unchecked"](), runs["stock"](), rtol=1e-4, atol=1e-4)
    return time_calls(exports, seconds=0), time_calls(runs, seconds=4)


def peak_memory(name, work):
    """In a process of its own, in the unit of ru_maxrss."""
    command = [sys.executable, __file__, "--peak", work, name]
    return int(subprocess.run(command, check=True, capture_output=True).stdout.split()[-1])


def print_own_peak(work, name):
    model, args, sizes = load(name)
    if work == "plain":
        torch.onnx.export(model, args, dynamic_shapes=sizes, verbose=False)
    else:
        table, operator = PLANTED[name]
        report = opferry.diagnose(model, args, dynamic_shapes=sizes, custom_translation_table=table)
        assert report.findings[0].operator.endswith(operator), report
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peak", nargs=2, help=argparse.SUPPRESS)
    peak = parser.parse_args().peak
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if peak:
        return print_own_peak(*peak)
    # First, since a child process starts from the peak of its parent.
    memory = {name: peak_memory(name, "plain") / peak_memory(name, "locate") for name in LOADERS}
    rows = [["Ratio", "Target"], *([name, f"{target:.2f}"] for name, target in TARGETS.items())]
    for name in LOADERS:
        export, run = measure_times(name)
        ratios = [
            export["stock"] / export["unchecked"],
            run["stock"] / run["unchecked"],
            export["unchecked"] / export["checked"],
            memory[name],
        ]
        cells = [name.rpartition("/")[2], *(f"{ratio:.2f}" for ratio in ratios)]
        for row, cell in zip(rows, cells, strict=True):
            row.append(cell)
    write_table("export", rows)


if __name__ == "__main__":
    main()
