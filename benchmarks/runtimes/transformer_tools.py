"""Put five small transformers through the tools that follow an export, stock's file beside ours.

Each tool that works on the stock file must work on ours, and fuse as much. A tool works if its
result loads in ONNX Runtime and gives PyTorch's numbers on a batch of another size, with padding.
"""

import argparse
import contextlib
import csv
import io
import logging
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import onnxslim
import torch
import transformers
from onnxruntime.quantization import (
    CalibrationDataReader,
    quant_pre_process,
    quantize_dynamic,
    quantize_static,
)
from onnxruntime.transformers import optimizer
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxscript.rewriter.ort_fusions import optimize_for_ort

import opferry

TABLE = Path(__file__).resolve().parents[2] / "docs" / "runtimes_tools.csv"
HEADS, WIDTH = 4, 64
SIZES = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_hidden_layers": 2}
TEXT = {**SIZES, "vocab_size": 100, "intermediate_size": 128}
CAUSAL = {**TEXT, "use_cache": False, "bos_token_id": 1, "eos_token_id": 2}
# Each model's type in transformers, its type in onnxruntime.transformers, and its settings.
# The type "gpt2" raises an error on GPT-2, whichever exporter wrote it.
MODELS = {
    "BERT": ("bert", "bert", TEXT),
    "RoBERTa": ("roberta", "bert", TEXT),
    "ViT": ("vit", "vit", {**SIZES, "intermediate_size": 128, "image_size": 32, "patch_size": 8}),
    "GPT-2": ("gpt2", "bert", CAUSAL),
    "Llama": ("llama", "gpt2", {**CAUSAL, "num_key_value_heads": 2}),
}
EXPORTERS = {"stock": torch.onnx.export, "ours": opferry.export}
# The largest error that each tool may leave, as a share of the largest output.
EXACT, HALF, INT8 = 1e-3, 2e-2, 0.2
# Ours also gives zeros for a query that sees no key, which takes a few nodes.
SPARE_NODES = 10
UNCOUNTED = ("Constant", "QuantizeLinear", "DequantizeLinear")


def inputs_of(name, batch, length):
    if name == "ViT":
        return {"pixel_values": torch.randn(batch, 3, 32, 32)}
    mask = torch.arange(length) < length - torch.arange(batch)[:, None]
    return {"input_ids": torch.randint(3, 100, (batch, length)), "attention_mask": mask.long()}


class Batches(CalibrationDataReader):
    def __init__(self, feeds):
        self.batches = iter([feeds])

    def get_next(self):
        return next(self.batches, None)


def tools_for(name, feeds):
    """For each tool, a function from a path to a model, and the error that it may leave."""

    def through_file(tool, *arguments, **options):
        def apply(path):
            tool(path, "result.onnx", *arguments, **options)
            return onnx.load("result.onnx")

        return apply

    def by_runtime(path):
        return optimizer.optimize_model(path, MODELS[name][1], HEADS, WIDTH, opt_level=0).model

    def by_onnxscript(path):
        return ir.to_proto(optimize_for_ort(ir.load(path))[0])

    def halved(path):
        return convert_float_to_float16(onnx.load(path), keep_io_types=True)

    return {
        "No tool": (onnx.load, EXACT),
        "onnxruntime.transformers": (by_runtime, EXACT),
        "optimize_for_ort": (by_onnxscript, EXACT),
        "onnxslim": (onnxslim.slim, EXACT),
        "quant_pre_process": (through_file(quant_pre_process), EXACT),
        "quantize_dynamic": (through_file(quantize_dynamic, reduce_range=True), INT8),
        "quantize_static": (through_file(quantize_static, Batches(feeds), reduce_range=True), INT8),
        "To float16": (halved, HALF),
    }


def outcome(tool, path, feeds, expected, tolerance):
    """The numbers of fused nodes and of all nodes, or a word for what went wrong."""
    try:
        with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
            model = tool(path)
        got = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0]
    except Exception as error:
        print(f"{path}: {type(error).__name__}: {str(error)[:200]}")
        return "fails"
    if not np.abs(got - expected).max() <= tolerance * np.abs(expected).max():
        return "wrong"
    nodes = [node for node in model.graph.node if node.op_type not in UNCOUNTED]
    fused = sum(bool(node.domain) or "Simplified" in node.op_type for node in nodes)
    return fused, len(nodes)


def measure(name):
    """For each tool, the outcome with the stock file and with ours."""
    torch.manual_seed(0)
    kind, _, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = transformers.AutoModel.from_config(config).eval()
    example, other = inputs_of(name, 2, 7), inputs_of(name, 3, 9)
    axes = {0: "batch"} if name == "ViT" else {0: "batch", 1: "length"}
    shapes = dict.fromkeys(example, axes)
    feeds = {key: value.numpy() for key, value in other.items()}
    expected = model(**other)[0].detach().numpy()
    outcomes = {}
    for who, export in EXPORTERS.items():
        if not Path(path := f"{name}-{who}.onnx").exists():
            export(model, (), kwargs=example, dynamic_shapes=shapes, verbose=False).save(path)
        for label, (tool, tolerance) in tools_for(name, feeds).items():
            outcomes.setdefault(label, []).append(outcome(tool, path, feeds, expected, tolerance))
    return outcomes


def is_worse(stock, ours):
    if isinstance(stock, str) or isinstance(ours, str):
        return not isinstance(stock, str)
    return ours[0] < stock[0] or ours[1] > stock[1] + SPARE_NODES


def cell(outcome):
    if isinstance(outcome, str):
        return outcome
    fused, nodes = outcome
    return f"{fused} of {nodes}" if fused else str(nodes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--update", action="store_true", help="rewrite the table in docs")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the exports for a rerun")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()
    onnxruntime.set_default_logger_severity(4)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(arguments.keep or folder):
        results = {name: measure(name) for name in arguments.only}

    rows, faults = [["Tool", *results]], []
    for tool in results[arguments.only[0]]:
        pairs = {name: outcomes[tool] for name, outcomes in results.items()}
        rows.append([tool, *(f"{cell(ours)} ({cell(stock)})" for stock, ours in pairs.values())])
        faults += [f"{name}, {tool}: ours is worse." for name in pairs if is_worse(*pairs[name])]
    for row in rows:
        print(*(f"{text:25}" for text in row))
    if arguments.update:
        with open(TABLE, "w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(rows)
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
