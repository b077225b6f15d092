"""Write the models for run_model.cc, which has no NumPy: python write_models.py FOLDER

``checks.onnx`` holds the saved models with their inputs, and compares their outputs itself.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

HERE = Path(__file__).parent
nodes, tensors, inputs, verdicts = [], [], [], []


def add(prefix, model, feeds, outputs, rtol=2e-7):
    graph = onnx.compose.add_prefix(model, prefix).graph
    nodes.extend(graph.node)
    inputs.extend(graph.input)  # ORT folds no node that reads an input.
    tensors.extend(graph.initializer)
    tensors.extend(numpy_helper.from_array(x, prefix + name) for name, x in feeds.items())
    for name, expected in outputs.items():
        check = onnx.parser.parse_graph("""
            check (double[] got, double[] low, double[] high, bool[] missing) => (bool holds) {
                x = Cast <to = 11> (got)    is_nan = IsNaN(x)    agrees = Equal(is_nan, missing)
                below = Less(x, low)    above = Greater(x, high)    outside = Or(below, above)
                inside = Not(outside)    right = And(inside, agrees)    ones = Cast <to = 1> (right)
                least = ReduceMin <keepdims = 0> (ones)    holds = Cast <to = 9> (least)
            }""")
        own = f"{prefix}{name}/"
        check = onnx.compose.add_prefix_graph(check, own)
        check.node[0].input[0] = prefix + name
        ends = [expected.astype(float) * (1 + sign * rtol) for sign in (-1, 1)]
        limits = {
            "low": np.minimum(*ends),
            "high": np.maximum(*ends),
            "missing": np.isnan(expected),
        }
        tensors.extend(numpy_helper.from_array(np.asarray(x), own + k) for k, x in limits.items())
        nodes.extend(check.node)
        verdicts.extend(check.output)


for folder in sorted(HERE.parent.glob("saved_models/native_*")):
    arrays = (dict(np.load(folder / f"{name}.npz")) for name in ("inputs", "outputs"))
    add(f"{folder.name}/", onnx.load(folder / "model.onnx"), *arrays)

# The saved matrices are small, and large ones take other code.
large = onnx.parser.parse_model("""
    <ir_version: 9, opset_import: ["": 18, "opferry": 1]>
    large (double[70, 70] a) => (double[70] s, double[70, 70] inverse, double[70, 70] r) {
        s = opferry.SVD(a)    inverse = opferry.Inverse(a)    r = opferry.QR(a)
    }""")
a = np.random.default_rng(0).normal(size=(70, 70))
results = {"s": np.linalg.svdvals(a), "inverse": np.linalg.inv(a), "r": np.linalg.qr(a, "r")}
add("large/", large, {"a": a}, results)

graph = helper.make_graph(nodes, "checks", inputs, verdicts, tensors)
checks = helper.make_model(graph, ir_version=9, opset_imports=large.opset_import)
onnx.save(checks, Path(sys.argv[1], "checks.onnx"))
small = onnx.parser.parse_model((HERE / "run_model.onnxtxt").read_text())
onnx.save(small, Path(sys.argv[1], "model.onnx"))
