"""Export whole models three ways, and record which come out right at two sizes.

With no arguments this rewrites the data of docs/models.rst, which explains the method. A run with
--only or --modes only prints, unless --update is given. Start it with benchmarks/zoo/python.
"""

import argparse
import collections
import csv
import gc
import importlib.metadata
import multiprocessing.connection
import os
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tests"))

import catalogue  # noqa: E402
from forked_worker import Worker, prepare_to_fork  # noqa: E402
from judging import EXPORTERS, judge  # noqa: E402
from opinfo_verdicts import Verdict  # noqa: E402

MODES = tuple(EXPORTERS)
RESULTS = {
    "right": "Right",
    "refused": "Refused by the exporter",
    "fails": "Fails in ONNX Runtime",
    "wrong": "Wrong without an error",
}
PACKAGES = """opferry torch onnxscript onnxruntime transformers diffusers timm torchvision
    torchaudio torch_geometric kornia nflows"""


def sweep(function, jobs, options):
    """Yields each job with its result. No process runs two, so that no export affects another."""

    def quietly(*job):
        if not options.verbose:  # PyTorch prints whole graphs when it fails, some from C++.
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        return function(*job)

    waiting, running = collections.deque(jobs), {}
    while waiting or running:
        while waiting and len(running) < options.jobs:
            worker = Worker(quietly, options.timeout)
            running[worker] = waiting.popleft()
            worker.start(*running[worker])
        multiprocessing.connection.wait([worker.pipe for worker in running], timeout=1)
        for worker in [worker for worker in running if worker.is_over()]:
            yield running.pop(worker), worker.result()
            worker.stop()


def read_verdicts(folder):
    def lines(name):
        with open(folder / name, newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    if not (folder / "models.csv").exists():
        return {}
    reasons = {
        (line["Model"], line["Exporter"]): line["Reason"].strip("`")
        for line in lines("models_failures.csv")
    }
    return {
        (name, mode): Verdict.parse(line[mode])._replace(detail=reasons.get((name, mode), ""))
        for line in lines("models.csv")
        for name in [line["Model"]]
        for mode in MODES
        if line[mode]
    }


def totals(verdicts):
    table = [["Exporter", *RESULTS.values(), "Models"]]
    for mode in MODES:
        count = collections.Counter(v.result for (_, m), v in verdicts.items() if m == mode)
        if models := count.total():
            right, *others = (count[result] for result in RESULTS)
            table.append([mode, f"{right} ({right / models:.0%})", *others, models])
    return table


def write(verdicts, folder):
    def literal(text):  # The page reads each cell as reST.
        return f"``{text.replace('`', '').strip()}``" if text else ""

    entries = catalogue.ENTRIES
    tables = {
        "models.csv": [["Model", "Package", "Task", *MODES]]
        + [
            [name, entry.package, entry.task, *(verdicts.get((name, m), "") for m in MODES)]
            for name, entry in entries.items()
        ],
        "models_failures.csv": [["Model", "Exporter", "Verdict", "Reason"]]
        + [
            [name, mode, verdict, literal(verdict.detail)]
            for mode in MODES
            for name in entries
            if (verdict := verdicts.get((name, mode))) and verdict.result != "right"
        ],
        "models_totals.csv": totals(verdicts),
        "models_versions.csv": [["Package", "Version"]]
        + [[name, importlib.metadata.version(name)] for name in PACKAGES.split()],
    }
    for name, table in tables.items():
        with open(folder / name, "w", newline="", encoding="utf-8") as file:
            csv.writer(file, lineterminator="\n").writerows(table)


def read_options(entries):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", metavar="NAME", help="models or packages, such as t5 or timm")
    add("--modes", nargs="+", choices=MODES, default=MODES)
    add("--quick", action="store_true", help="a few models, with opferry alone, as in CI")
    add("--update", action="store_true", help="write these verdicts into the tables")
    add("--jobs", type=int, default=1, help="processes at a time")
    add("--timeout", type=int, default=600, help="seconds for a model in one mode")
    add("--output", type=Path, default=ROOT / "docs", help="the folder of the tables")
    add("--verbose", action="store_true", help="print the traceback of each failure")
    options = parser.parse_args()
    if options.jobs < 1 or options.timeout < 1:
        parser.error("--jobs and --timeout must be at least 1")
    if not options.output.is_dir():
        parser.error(f"--output is not a folder: {options.output}")
    only = set(options.only or entries)
    if unknown := only - {*entries, *(entry.package for entry in entries.values())}:
        parser.error(f"not in the zoo: {', '.join(sorted(unknown))}")
    options.names = [
        name
        for name, entry in entries.items()
        if only & {name, entry.package} and (entry.quick or not options.quick)
    ]
    options.modes = ["opferry"] if options.quick else [m for m in MODES if m in options.modes]
    options.update |= not options.only and len(options.modes) == len(MODES)
    return options


def warm_up():
    return catalogue.Case(torch.nn.Linear(2, 2), *catalogue.signals((2, 2), (3, 2)))


def main():
    options = read_options(catalogue.load())
    prepare_to_fork()
    for mode in options.modes:  # Each fork then starts with all imports and caches in place.
        judge(catalogue.Entry("", "", False, warm_up), mode)
    gc.freeze()
    published, verdicts = read_verdicts(options.output), {}
    jobs = [(name, mode) for name in options.names for mode in options.modes]

    def verdict_of(name, mode):
        return judge(catalogue.ENTRIES[name], mode, options.verbose)

    for job, verdict in sweep(verdict_of, jobs, options):
        verdicts[job] = verdict
        print(f"{job[0]:<27}{job[1]:<13}{verdict} {verdict.detail}", flush=True)
        if options.update:
            write(read_verdicts(options.output) | {job: verdict}, options.output)
    for line in totals(verdicts):
        print(*(f"{cell!s:<24}" for cell in line))
    broken = [
        name
        for (name, mode), verdict in verdicts.items()
        if mode == "opferry" and verdict.result != "right"
        if verdict.result == "wrong" or published.get((name, mode)) == Verdict("right")
    ]
    if broken:
        sys.exit(f"Wrong without an error, or no longer right: {', '.join(broken)}")


if __name__ == "__main__":
    main()
