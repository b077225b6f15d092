"""What a Python kernel costs inside ONNX Runtime, beside onnxruntime-extensions' PyOp.

``python benchmarks/python_kernels.py`` rewrites the table in the docs.
"""

import numpy as np
import onnx
import onnxruntime
import onnxruntime_extensions as extensions
from timing import write_table

import opferry
from opferry.gallery import time_calls

CHAIN = 100
DOMAIN = "ai.onnx.contrib"  # PyOp accepts no other.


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


def row(work, peer, ours, theirs, target=""):
    return work, peer, f"{1e6 * ours:.4g}", f"{1e6 * theirs:.4g}", f"{theirs / ours:.2f}", target


def small_rows():
    small = np.arange(4, dtype=np.float32)
    calls = {
        (make, length): checked_call(make(length), small)
        for make in (ours, pyop)
        for length in (1, 1 + CHAIN)
    }
    times = time_calls(calls, seconds=2)
    each_node = ((times[make, 1 + CHAIN] - times[make, 1]) / CHAIN for make in (ours, pyop))
    yield row("Each node, 4 floats", "PyOp", *each_node, 2)
    yield row("A run of one node, 4 floats", "PyOp", times[ours, 1], times[pyop, 1])


def large_rows():
    large = np.random.default_rng(0).random(4 << 20, np.float32)
    calls = {"copy": large.copy} | {length: checked_call(ours(length), large) for length in (1, 2)}
    times = time_calls(calls, seconds=2)
    # Apart, or it would leave the others three rounds.
    times |= time_calls({"PyOp": checked_call(pyop(1), large)})
    yield row("A run of one node, 16 MB", "PyOp", times[1], times["PyOp"])
    yield row("A run of one node, 16 MB", "one copy", times[1], times["copy"], 0.5)
    yield row("A run of two nodes, 16 MB", "one copy", times[2], times["copy"])


def main():
    floats = [extensions.PyCustomOpDef.dt_float]
    extensions.onnx_op(op_type="Same", inputs=floats, outputs=floats)(lambda x: x)
    heading = "Work", "Peer", "Ours, µs", "Peer, µs", "Speed", "Target"
    write_table("python_kernels", [heading, *small_rows(), *large_rows()])


if __name__ == "__main__":
    main()
