"""How far one export raises a process's peak memory, in copies of the model's weights."""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from timing import write_table
from torch import nn

import opferry

# Each has 403 MB of weights. The exporters transpose those of the second, and fuse the third's.
MODELS = {
    "Linear layers on rows": (lambda: [nn.Linear(2048, 2048), nn.ReLU()], (2, 2048)),
    "Linear layers on sequences": (lambda: [nn.Linear(2048, 2048), nn.GELU()], (2, 3, 2048)),
    "Convolutions with batch norm": (
        lambda: [nn.Conv1d(1024, 1024, 4, padding=2), nn.BatchNorm1d(1024)],
        (2, 1024, 3),
    ),
}
EXPORTS = {
    "torch.onnx.export": lambda *args, **named: torch.onnx.export(*args, **named, verbose=False),
    "opferry.export with the check": opferry.export,
}


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def copies(name, exporter):
    layers, shape = MODELS[name]
    export, x = EXPORTS[exporter], torch.randn(shape)
    with tempfile.TemporaryDirectory() as folder:
        options = {"f": Path(folder, "model.onnx"), "dynamic_shapes": ({0: "n"},)}
        export(nn.ReLU().eval(), (x,), **options)  # What the first export imports does not count.
        model = nn.Sequential(*(layer for _ in range(24) for layer in layers())).eval()
        before = peak()
        export(model, (x,), **options)
    return (peak() - before) / sum(weight.nbytes for weight in model.parameters())


def in_own_process(*arguments):
    command = [sys.executable, __file__, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()[-1]


if __name__ == "__main__":
    if sys.argv[1:]:
        print(f"{copies(*sys.argv[1:]):.2f}")
    else:
        rows = [[name, *(in_own_process(name, each) for each in EXPORTS)] for name in MODELS]
        write_table("export_memory", [["Model", *EXPORTS], *rows])
