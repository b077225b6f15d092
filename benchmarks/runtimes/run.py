"""Run the stock export and ours on other runtimes, and fail where ours is the worse.

``make runtimes`` installs them and runs this. Ours must be right wherever the stock file is, give
no wrong number anywhere, and gain no float64 or uint8 tensor over a stock file that is right.
"""

import argparse
import contextlib
import csv
import functools
import io
import json
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import gpu_tables
import numpy as np
import onnx
import onnx_ir as ir
import torch
from cases import CASES, Model
from engines import decode, encode
from onnxruntime.quantization.shape_inference import quant_pre_process
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch.onnx._internal.exporter._registration import ONNXRegistry
from torch.utils import _pytree as pytree

import opferry

HERE = Path(__file__).resolve().parent
DOCS, INSTALLED = HERE.parents[1] / "docs", HERE.parents[1] / ".venv" / "runtimes"
EXPORTERS = {
    "stock": lambda *args, **options: torch.onnx.export(*args, verbose=False, **options),
    "ours": lambda *args, **options: opferry.export(*args, check=False, **options),
}
# Each column's package, the folder that it is installed in, and the form of the file that it gets.
COLUMNS = {
    "ONNX Runtime": ("onnxruntime", None, "plain"),
    "ORT 1.20": ("onnxruntime", "ort-1.20", "plain"),
    "Web": ("web", None, "plain"),
    "OpenVINO": ("openvino", "pip", "plain"),
    "tract": ("tract", "pip", "plain"),
    "OpenCV": ("cv2", "pip", "plain"),
    "Opset 17": ("onnxruntime", None, "opset17"),
    "quant_pre_process": ("onnxruntime", None, "prepared"),
    "To float16": ("onnxruntime", None, "half"),
}
RARE_TYPES = {ir.DataType.DOUBLE, ir.DataType.UINT8}


def write_forms(export, model, calls, dynamic, stem):
    """Each form of one export that can be made. Returns the errors of the others."""

    def exported(path, opset=None):
        options = {"dynamic_shapes": dynamic, "opset_version": opset}
        proto = export(model, calls[0], **options).model_proto
        if opset and next(o.version for o in proto.opset_import if not o.domain) != opset:
            raise ValueError("The file stayed at another opset.")
        onnx.save(proto, path)

    def half(path):
        onnx.save(convert_float_to_float16(onnx.load(plain), keep_io_types=True), path)

    plain, errors = f"{stem}-plain.onnx", {}
    for form, write in {
        "plain": exported,
        "opset17": lambda path: exported(path, 17),
        "prepared": lambda path: quant_pre_process(plain, path),
        "half": half,
    }.items():
        path = Path(f"{stem}-{form}.onnx")
        try:
            if "plain" in errors:
                raise ValueError(errors["plain"])
            with contextlib.redirect_stderr(io.StringIO()):
                write(str(path))
        except Exception as error:
            errors[form] = f"{type(error).__name__}: {error}"
            path.unlink(missing_ok=True)
            continue
        graph = onnx.load(plain).graph
        feeds = [
            [encode(x.numpy(), each.name) for each, x in zip(graph.input, call, strict=True)]
            for call in calls
        ]
        job = {"calls": feeds, "outputs": [each.name for each in graph.output]}
        path.with_suffix(".inputs.json").write_text(json.dumps(job))
    return errors


def prepare(case, stem):
    torch.manual_seed(0)
    model, calls = Model(case.function).eval(), [case.make_inputs(n) for n in case.sizes]
    axes = tuple(
        {
            axis: torch.export.Dim.DYNAMIC
            for axis in range(a.dim())
            if a.shape[axis] != b.shape[axis]
        }
        for a, b in zip(calls[0], calls[-1], strict=True)
    )
    with torch.no_grad():
        expected = [[y.numpy() for y in pytree.tree_leaves(model(*call))] for call in calls]
    dynamic = (axes,) if any(axes) else None
    return expected, {
        who: write_forms(export, model, calls, dynamic, f"{stem}-{who}")
        for who, export in EXPORTERS.items()
    }


def run_engine(package, folder, files):
    if package == "web":
        command = ["node", HERE / "web.mjs", INSTALLED]
    else:
        command = [sys.executable, HERE / "engines.py", package]
    variables = os.environ | ({"PYTHONPATH": str(INSTALLED / folder)} if folder else {})
    done = subprocess.run([*command, *files], env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{package} did not start:\n{done.stderr}")


def judge(answer, expected, tolerance):
    if "error" in answer:
        return "fails", answer["error"]
    for results, wanted in zip(answer["results"], expected, strict=True):
        for got, want in zip(map(decode, results), wanted, strict=True):
            if got.shape != want.shape:
                return "wrong", f"The shape is {got.shape}, not {want.shape}."
            slack = tolerance if want.dtype.kind == "f" else 0
            scale = np.abs(np.nan_to_num(want)).mean()
            if not np.allclose(got, want, rtol=slack, atol=slack * scale, equal_nan=True):
                return "wrong", f"It gives {got.ravel()[:6]} for {want.ravel()[:6]}."
    return "right", ""


def run_all(names, folder):
    """For each case, column and exporter: the verdict and its reason."""
    prepared = {name: prepare(CASES[name], folder / str(i)) for i, name in enumerate(names)}
    verdicts = {}
    for column, (package, installed, form) in COLUMNS.items():
        run_engine(package, installed, sorted(folder.glob(f"*-{form}.onnx")))
        for i, (name, (expected, errors)) in enumerate(prepared.items()):
            for who in EXPORTERS:
                path = folder / f"{i}-{who}-{form}.{package}.json"
                error = errors[who].get(form)
                answer = {"error": error} if error else json.loads(path.read_text())
                verdicts[name, column, who] = judge(
                    answer, expected, 3e-2 if form == "half" else 1e-3
                )
    return verdicts


def load_typed(path):
    return ir.from_proto(onnx.shape_inference.infer_shapes(onnx.load(path)))


def types_in(model):
    return {value.dtype for node in model.graph.all_nodes() for value in node.outputs}


def write_table(name, rows):
    with open(DOCS / name, "w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, metavar="CASE", default=list(CASES))
    parser.add_argument("--update", action="store_true", help="rewrite the tables in docs")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the files")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()
    # The stock exporter spends most of a small export on building its table of operators.
    ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))

    tables = gpu_tables.tables(INSTALLED / "node_modules" / "onnxruntime-web")
    rows, gpu_rows, faults = [["Export", *COLUMNS]], [["Export", *tables]], []
    with tempfile.TemporaryDirectory() as temporary:
        folder = (arguments.keep or Path(temporary)).resolve()
        with contextlib.chdir(folder):  # quant_pre_process leaves files where it fails.
            verdicts = run_all(arguments.only, folder)
        for i, name in enumerate(arguments.only):
            rows.append([name])
            for column in COLUMNS:
                (stock, theirs), (ours, reason) = (verdicts[name, column, who] for who in EXPORTERS)
                rows[-1].append(ours if ours == stock else f"{ours} ({stock})")
                is_needed = stock == "right" or column == "ONNX Runtime"
                is_runtimes_fault = reason == theirs  # The same wrong numbers from either file.
                if (ours == "wrong" and not is_runtimes_fault) or (ours == "fails" and is_needed):
                    faults.append(f"{name}, {column}: {rows[-1][-1]}. {reason[:600]}")
            if verdicts[name, "ONNX Runtime", "stock"][0] == "right":
                stock, ours = (load_typed(folder / f"{i}-{who}-plain.onnx") for who in EXPORTERS)
                gained = (types_in(ours) - types_in(stock)) & RARE_TYPES
                faults += [f"{name}: ours gains {dtype.name}." for dtype in gained]
                lacks = (
                    gpu_tables.missing(ours, t) - gpu_tables.missing(stock, t)
                    for t in tables.values()
                )
                gpu_rows.append([name, *(", ".join(sorted(each)) for each in lacks)])
                if gpu_rows[-1][2]:  # TensorRT alone cannot hand a node to the CPU.
                    faults.append(f"{name}: TensorRT lacks {gpu_rows[-1][2]}.")
    for row in rows:
        print(f"{row[0]:32}", *(f"{cell:14}" for cell in row[1:]))
    if arguments.update:
        write_table("runtimes.csv", rows)
        write_table("runtimes_gpu.csv", [row for row in gpu_rows if any(row[1:])])
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
