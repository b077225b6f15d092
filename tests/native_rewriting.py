"""Hold a graph that use_native_kernels has rewritten to the results of the original."""

import numpy as np
import onnx
from native_cases import assert_identical, session

import opferry

CONSTANTS = """<int64[1] one = {1}, int64[1] zero = {0}, int64[2] zeros = {0, 0}, float two = {2},
    float seven = {7}, float low = {-9}, float nought = {0}>"""


def parse(text, opset=18):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> graph {text}'
    )


def op_types(model):
    return [f"{node.domain}.{node.op_type}".lstrip(".") for node in model.graph.node]


def rewritten(model, feeds, rtol=0):
    """Rewrite, hold both runtimes to the original's results in ORT, and list the operators."""
    native = opferry.use_native_kernels(model)
    onnx.checker.check_model(native, full_check=True)
    assert (native.graph.input, native.graph.output) == (model.graph.input, model.graph.output)
    expected = session(model).run(None, feeds)
    for result, reference in zip(session(native).run(None, feeds), expected, strict=True):
        if rtol:
            np.testing.assert_allclose(result, reference, rtol, strict=True)
        else:
            assert_identical(result, reference)
    if not any(name.startswith("Scatter") for name in op_types(native)):
        with np.errstate(all="ignore"):
            results = opferry.Evaluator(native).run(None, feeds)
        for result, reference in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, reference, rtol, strict=True)
    return op_types(native)
