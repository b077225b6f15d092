"""How fast our files run beside the stock exporter's, for each model that stock exports right.

Start it with benchmarks/zoo/python. With no --only, it rewrites docs/benchmark_zoo.csv.
"""

import argparse
import contextlib
import functools
import gc
import sys
import tempfile
from pathlib import Path

import torch
from run import ROOT, catalogue, prepare_to_fork, read_verdicts, sweep, warm_up
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

sys.path.insert(0, str(ROOT / "benchmarks"))

from judging import EXPORTERS, difference, flat_tensors, judge, session_of
from timing import speeds, write_table

WORK = 30_000_000


class Work(TorchDispatchMode):
    """Counts the values that PyTorch writes, which unlike a time is the same in every run."""

    values = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.values += sum(each.numel() for each in flat_tensors(result))
        if self.values > 4 * WORK:
            raise MemoryError
        return result


def enlarged(case):
    """Doubles the dynamic axes in turn, as far as the model allows, until there is enough work."""
    inputs, axes, module = case.example, case.dynamic_axes(), case.module()
    growing = list(dict.fromkeys(name for each in axes for name in reversed(each.values())))
    while growing:
        name, larger = growing.pop(0), []
        for tensor, named in zip(inputs, axes, strict=True):
            for axis in (axis for axis in named if named[axis] == name):
                tensor = tensor.repeat_interleave(2, axis)
            larger.append(tensor)
        # PyTorch's fused attention would hide its scores, which ONNX Runtime writes out.
        plain_attention = sdpa_kernel(SDPBackend.MATH)
        with contextlib.suppress(Exception), Work() as work, torch.no_grad(), plain_attention:
            module(*larger)
            inputs, growing = larger, [*growing, name]
        if work.values > WORK:
            break
    return inputs


def measure(name, folder):
    entry = catalogue.ENTRIES[name]
    case = entry.build()
    names = [f"input{number}" for number in range(len(case.example))]
    sessions = []
    for mode in ("stock", "opferry"):
        path = folder / f"{name}.{mode}.onnx"
        if not path.exists():
            EXPORTERS[mode](entry.build(), str(path), names)
        sessions.append(session_of(str(path)))
    # The stock file is known to be right only at the zoo's own sizes.
    for inputs in (enlarged(case), case.second):
        with torch.no_grad():
            expected = flat_tensors(case.module()(*inputs))
        feeds = {key: x.contiguous().numpy() for key, x in zip(names, inputs, strict=True)}
        stock, ours = (
            functools.partial(each.run, None, {x.name: feeds[x.name] for x in each.get_inputs()})
            for each in sessions
        )
        if not fault(stock, expected):
            break
    assert not fault(stock, expected) and not fault(ours, expected)
    seconds, speed = speeds(stock, ours, seconds=1)
    return name, " × ".join(map(str, inputs[0].shape)), f"{1e3 * seconds:.3g}", f"{speed:.2f}"


def fault(run, expected):
    try:
        return difference(list(map(torch.as_tensor, run())), expected)
    except Exception as error:
        return str(error)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", metavar="NAME", help="models to time, without writing the table")
    add("--files", type=Path, help="a folder that keeps the files, and whose files are used again")
    add("--jobs", type=int, default=1, help="processes at a time")
    options = parser.parse_args(namespace=argparse.Namespace(timeout=600, verbose=False))
    verdicts = read_verdicts(ROOT / "docs")
    names = options.only or [n for n in catalogue.load() if verdicts[n, "stock"].result == "right"]
    catalogue.load()
    prepare_to_fork()
    judge(catalogue.Entry("", "", False, warm_up), "opferry")
    gc.freeze()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        jobs = [(name, options.files or Path(folder)) for name in names]
        for job, row in sweep(measure, jobs, options):
            assert row[0] == job[0], f"{job[0]} could not be timed: {row}"
            print(*row, sep="\t", flush=True)
            rows.append(row)
    if not options.only:
        write_table("zoo", [("Model", "First input", "Stock, ms", "Speed"), *sorted(rows)])


if __name__ == "__main__":
    main()
