"""Export PyTorch's OpInfo operators three ways, and record which come out right.

With no arguments this rewrites the float32 tables of docs/coverage.rst, which explains the method,
and with --dtype complex64 --modes standard the complex ones. Any other run only prints, unless
--output names a folder. With --update it replaces just its own verdicts in tables that were made
with the same settings.
"""

import argparse
import collections
import csv
import functools
import gc
import importlib.metadata
import multiprocessing
import multiprocessing.connection
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

import opinfo  # noqa: E402
from forked_worker import Worker, prepare_to_fork  # noqa: E402
from opinfo_verdicts import Verdict, judge, pick_samples, unseeded  # noqa: E402

MODES = ("stock", "standard", "fallback")
PUBLISHED = {"float32": MODES, "complex64": ("standard",)}  # The columns on the site.
DTYPES = ("float32", "float64", "complex64", "complex128", "int64", "int32", "bool")
RESULTS = ("right", "refused", "wrong")  # From best to worst.
PACKAGES = ("opferry", "torch", "onnx", "onnxscript", "onnxruntime")


def worst_verdict(name, mode, options):
    """None if the operator is left out. Prints each sample that is not right, if asked to."""
    chosen = pick_samples(name, options.seed, options.samples, getattr(torch, options.dtype))
    if not chosen:
        return None
    verdicts = judge(chosen, mode, options.check)
    for sample, verdict in zip(chosen, verdicts, strict=True):
        if options.verbose and verdict.result != "right":
            detail = " ".join(verdict.detail.split())[:400]
            print(f"  {name} {mode}: {verdict} on {sample.text}: {detail}", flush=True)
    return max(verdicts, key=lambda verdict: RESULTS.index(verdict.result))


def sweep(names, options, verdict_of=worst_verdict):
    """Map each operator that is not left out to its verdict in each mode."""
    rows, running, idle = {}, {}, []
    judge_one = functools.partial(verdict_of, options=options)
    waiting = collections.deque((name, options.modes) for name in names)
    while waiting or running:
        while waiting and len(running) < options.jobs:
            worker = idle.pop() if idle else Worker(judge_one, options.timeout)
            name, modes = running[worker] = waiting.popleft()
            worker.start(name, modes[0])
        multiprocessing.connection.wait([worker.pipe for worker in running], timeout=1)
        for worker in [worker for worker in running if worker.is_over()]:
            name, (mode, *later) = running.pop(worker)
            verdict = worker.result()
            if not worker.pipe.closed:
                idle.append(worker)
            if verdict is None:
                continue
            row = rows.setdefault(name, {})
            row[mode] = verdict
            if later:
                waiting.appendleft((name, later))
            else:
                print(name, *(f"{mode}: {row[mode]}" for mode in row), sep="\t", flush=True)
    for worker in idle:
        worker.stop()
    return dict(sorted(rows.items()))


def regressions(rows, published):
    """The operators that opferry gets right in the published table, and not in these rows."""
    return [
        name
        for name, row in rows.items()
        for mode in row.keys() & published.get(name, {}).keys() - {"stock"}
        if published[name][mode].result == "right" and row[mode].result != "right"
    ]


def totals(rows, modes):
    table = [["Export", "Right", "Refused with an error", "Wrong without an error", "Operators"]]
    for mode in modes:
        count = collections.Counter(row[mode].result for row in rows.values())
        right = f"{count['right']} ({count['right'] / len(rows):.1%})"
        table.append([mode, right, count["refused"], count["wrong"], len(rows)])
    return table


def settings_of(options):
    settings = {"seed": options.seed, "samples": options.samples, "dtype": options.dtype}
    settings |= {package: importlib.metadata.version(package) for package in PACKAGES}
    return {name: str(value) for name, value in settings.items()}


def read_table(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def table_path(folder, dtype, suffix=""):
    return folder / f"coverage{'' if dtype == 'float32' else f'_{dtype}'}{suffix}.csv"


def read_rows(folder, dtype="float32"):
    table = read_table(table_path(folder, dtype))
    lines = {line.pop("operator").replace("\\", ""): line for line in table}
    return {
        name: {mode: Verdict.parse(line[mode]) for mode in line} for name, line in lines.items()
    }


def write(rows, options):
    if options.update:
        old = read_rows(options.output, options.dtype)
        rows = {name: old.get(name, {}) | rows.get(name, {}) for name in sorted({*old, *rows})}
    modes = [mode for mode in MODES if all(mode in row for row in rows.values())]
    # The page reads each cell as reST, in which a last underscore makes a link.
    names = [name[:-1] + "\\_" if name.endswith("_") else name for name in rows]
    settings = settings_of(options)
    tables = {
        "": [
            ["operator", *modes],
            *([name, *map(row.get, modes)] for name, row in zip(names, rows.values(), strict=True)),
        ],
        "_totals": totals(rows, modes),
        "_versions": [settings.keys(), settings.values()],
    }
    options.output.mkdir(parents=True, exist_ok=True)
    for suffix, table in tables.items():
        path = table_path(options.output, options.dtype, suffix)
        with open(path, "w", newline="", encoding="utf-8") as file:
            csv.writer(file, lineterminator="\n").writerows(table)


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def read_options(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0, help="picks the samples and their values")
    add("--samples", type=positive, default=3, help="the most samples for an operator")
    add("--only", nargs="+", metavar="NAME", help="operators, such as linalg.svd")
    add("--modes", nargs="+", choices=MODES, default=MODES)
    add("--dtype", default="float32", choices=DTYPES)
    add("--no-check", dest="check", action="store_false", help="export with check=False")
    add("--jobs", type=positive, default=1, help="processes at a time")
    add("--timeout", type=positive, default=300, help="seconds for an operator in one mode")
    add("--output", type=Path, help="the folder for the tables")
    add("--update", action="store_true", help="keep the other verdicts in the tables")
    add("--verbose", action="store_true", help="say why for each sample that is not right")
    options = parser.parse_args(arguments)
    options.modes = [mode for mode in MODES if mode in options.modes]
    if unknown := set(options.only or ()) - opinfo.table().keys():
        parser.error(f"not in PyTorch's OpInfo table: {', '.join(sorted(unknown))}")
    if not 0 <= options.seed < 2**32:
        parser.error("--seed must be between 0 and 2**32 - 1")
    is_whole = not options.only and tuple(options.modes) == PUBLISHED.get(options.dtype)
    if options.output is None and options.check and options.dtype in PUBLISHED:
        options.output = ROOT / "docs" if is_whole or options.update else None
    if options.update:
        made_with = options.output and table_path(options.output, options.dtype, "_versions")
        if (
            not made_with
            or not made_with.exists()
            or read_table(made_with) != [settings_of(options)]
        ):
            parser.error("--update needs tables with the same seed, samples, type and versions")
    return options


def main():
    options = read_options()
    prepare_to_fork()
    with unseeded():
        for mode in options.modes:  # Each fork then starts with all imports and caches in place.
            judge(pick_samples("nn.functional.mse_loss", 0, 1), mode, options.check)
        gc.freeze()
        rows = sweep(options.only or opinfo.table(), options)
    if not rows:
        sys.exit("None of these operators has a dense, deterministic sample.")
    for line in totals(rows, options.modes):
        print(*(f"{cell!s:<23}" for cell in line))
    is_published = table_path(ROOT / "docs", options.dtype).exists()
    is_comparable = is_published and (options.seed, options.samples) == (0, 3)
    lost = regressions(rows, read_rows(ROOT / "docs", options.dtype)) if is_comparable else []
    if options.output:
        write(rows, options)
    wrong = [n for n, row in rows.items() for m in row if m != "stock" and row[m].result == "wrong"]
    if wrong:
        sys.exit(f"Wrong without an error: {', '.join(dict.fromkeys(wrong))}")
    if lost:
        sys.exit(f"Right in the published table, and no longer: {', '.join(dict.fromkeys(lost))}")


if __name__ == "__main__":
    main()
