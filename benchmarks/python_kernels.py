"""What a Python kernel costs inside ONNX Runtime, beside onnxruntime-extensions' PyOp.

``python benchmarks/python_kernels.py`` rewrites the table in the docs. The PyOp rows appear where
that package is installed.
"""

import csv
import importlib.util
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import opferry
from opferry.gallery import time_calls

TABLE = Path(__file__).parents[1] / "docs" / "benchmark_python_kernels.csv"
CHAIN = 100
DOMAIN = "ai.onnx.contrib"  # PyOp accepts no other.
HAS_PYOP = importlib.util.find_spec("onnxruntime_extensions") is not None


def chain(length):
    """A model of ``length`` identity kernels in a row."""
    names = [f"v{index}" for index in range(length + 1)]
    infos = [onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["N"]) for n in names]
    nodes = [
        onnx.helper.make_node("Same", [source], [target], domain=DOMAIN)
        for source, target in zip(names, names[1:], strict=False)
    ]
    graph = onnx.helper.make_graph(nodes, "chain", infos[:1], infos[-1:], value_info=infos[1:-1])
    imports = [onnx.helper.make_opsetid("", 20), onnx.helper.make_opsetid(DOMAIN, 1)]
    return onnx.helper.make_model(graph, opset_imports=imports, ir_version=10)


def one_thread():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return options


def ours(length):
    kernels = {(DOMAIN, "Same"): lambda node, x: x}
    return opferry.InferenceSession(chain(length), one_thread(), kernels=kernels)


def pyop(length):
    options = one_thread()
    options.register_custom_ops_library(extensions.get_library_path())
    return onnxruntime.InferenceSession(chain(length).SerializeToString(), options)


def checked_call(session, x):
    np.testing.assert_array_equal(session.run(None, {"v0": x})[0], x)
    return lambda: session.run(None, {"v0": x})


def small_rows():
    runtimes = {"opferry": ours} | ({"PyOp": pyop} if HAS_PYOP else {})
    small = np.arange(4, dtype=np.float32)
    calls = {
        (name, length): checked_call(make(length), small)
        for name, make in runtimes.items()
        for length in (1, 1 + CHAIN)
    }
    times = time_calls(calls, seconds=2)
    node = {name: (times[name, 1 + CHAIN] - times[name, 1]) / CHAIN for name in runtimes}
    run = {name: times[name, 1] for name in runtimes}
    for case, seconds, target in (
        ("Each node", node, "at most 0.5"),
        ("A run of one node", run, ""),
    ):
        for name in runtimes:
            ratio = f"{seconds[name] / seconds['PyOp']:.2f} x PyOp" if HAS_PYOP else ""
            time = f"{1e6 * seconds[name]:.2f} µs"
            yield f"{case}, 4 floats", name, time, ratio, target if name == "opferry" else ""


def large_rows():
    large = np.random.default_rng(0).random(4 << 20, np.float32)
    calls = {"one copy": large.copy, "opferry": checked_call(ours(1), large)}
    calls["opferry, two nodes"] = checked_call(ours(2), large)
    times = time_calls(calls, seconds=2)
    if HAS_PYOP:  # Apart, or it would leave the others three rounds.
        times |= time_calls({"PyOp": checked_call(pyop(1), large)})
    for name, seconds in times.items():
        ratio = f"{seconds / times['one copy']:.2f} x one copy"
        target = "at most 2" if name == "opferry" else ""
        yield "A run, 16 MB", name, f"{1e3 * seconds:.2f} ms", ratio, target


def main():
    rows = [("Case", "Kernel", "Time", "Ratio", "Target"), *small_rows(), *large_rows()]
    for row in rows:
        print("{:30}{:20}{:>10}{:>20}  {}".format(*row))
    with TABLE.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    if HAS_PYOP:
        import onnxruntime_extensions as extensions

        floats = [extensions.PyCustomOpDef.dt_float]
        extensions.onnx_op(op_type="Same", inputs=floats, outputs=floats)(lambda x: x)
    main()
