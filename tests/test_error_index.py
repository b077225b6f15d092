"""Each message in the error index is one that today's packages give."""

import functools
import io
import traceback
import warnings

import error_index
import numpy as np
import onnx
import onnx.reference
import onnxruntime
import pytest
import torch
from exporting import Function

import opferry

X = torch.rand(4, 4, generator=torch.Generator().manual_seed(0)) + torch.eye(4)
INDEX = torch.tensor([0, 0, 1, 2])


@torch.library.custom_op("test_error_index::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x + 1


def scatter_max(x):
    package = pytest.importorskip("torch_scatter", reason="run make extensions")
    return package.scatter_max(x, INDEX, dim=0)


def captured(function, **options):
    return lambda: torch.export.export(Function(function), (X,), **options)


def new(function):
    return lambda: torch.onnx.export(Function(function).eval(), (X,), verbose=False)


def old(function):
    return lambda: torch.onnx.export(Function(function), (X,), io.BytesIO(), dynamo=False)


def model(graph):
    imports = '["": 18, "mine": 1, "opferry": 1, "opferry.torch": 1]'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: {imports}> g {graph}")


def runs(graph, **feeds):
    return lambda: onnxruntime.InferenceSession(model(graph).SerializeToString()).run(None, feeds)


def calls(operator):
    return runs(f"(float[2] x) => (float[2] y) {{ y = {operator}(x) }}")


def register_twice():
    options = onnxruntime.SessionOptions()
    for _ in range(2):
        options.register_custom_ops_library(opferry.library_path())
    onnxruntime.InferenceSession(
        model("(float x) => (float y) {y = Abs(x)}").SerializeToString(), options
    )


def fall_back_in_plain_runtime():
    program = opferry.export(Function(torch.special.airy_ai), (X,), fallback=True, check=False)
    onnxruntime.InferenceSession(program.model_proto.SerializeToString())


def branch(x):
    return x if x.sum() > 0 else -x


def through_numpy(x):
    return torch.from_numpy(np.sin(x.numpy()))


# Each way to fail, and words by which to know the messages that it must give.
FAILURES = [
    (captured(through_numpy), ".numpy()"),
    (captured(opaque), "no fake impl"),
    (captured(scatter_max), "not allocated"),
    (new(branch), "Could not guard", "Failed to export"),
    (captured(lambda x: [x for _ in range(x.sum().long().item())]), "Could not extract"),
    (
        captured(lambda x: x.reshape(16), dynamic_shapes=(({0: torch.export.Dim("n")},),)),
        "Constraints violated",
    ),
    (new(torch.linalg.svd), "Failed to convert", "real-valued", "aten._linalg_svd"),
    (new(lambda x: torch.complex(x, x).cumsum(0)), "complex-valued"),
    (new(torch.linalg.inv), "aten.linalg_inv_ex"),
    (new(lambda x: x.median(0)), "aten.median"),
    (new(lambda x: torch.searchsorted(x, x)), "aten.searchsorted"),
    (new(torch.lgamma), "prims.lgamma"),
    (new(torch.linalg.eig), "aten.linalg_eig"),
    (old(scatter_max), "unrecognized namespace"),
    (old(opaque), "right domain and version"),
    (old(torch.linalg.inv), "opset version", "aten::linalg_inv"),
    (old(torch.linalg.svd), "aten::linalg_svd"),
    (old(lambda x: x.median(0)), "aten::median"),
    (old(lambda x: torch.searchsorted(x, x)), "aten::searchsorted"),
    (old(torch.lgamma), "aten::lgamma"),
    (old(lambda x: torch.stft(x, 2, 1, return_complex=True).abs()), "STFT"),
    (old(lambda x: x.index_add(0, INDEX, x)), "duplicated values"),
    (old(through_numpy), "to a NumPy array"),
    (old(branch), "to a Python boolean"),
    (runs("(double[1,1,2] x) => (double[1,1,1] y) { y = Conv(x, x) }"), "NOT_IMPLEMENTED"),
    (calls("mine.Thing"), "^is not a registered"),
    (calls("opferry.Log"), "error: opferry:"),
    (fall_back_in_plain_runtime, "error: opferry.torch"),
    (register_twice, "Domain already"),
    (
        runs(
            "(float[n] x, int64[m] i) => (float[n] y) { y = ScatterElements(x, i, x) }",
            x=np.ones(3, np.float32),
            i=np.zeros(2, np.int64),
        ),
        "Indices vs updates",
    ),
    (runs("(float[2] x) => (float[2] y) { y = Abs(x) }", x=np.ones(3, "f")), "invalid dimensions"),
    (
        lambda: onnx.reference.ReferenceEvaluator(model("(float x) => (float y) {y = mine.F(x)}")),
        "known functions",
    ),
    (lambda: torch.testing.assert_close(X, -X), "Tensor-likes"),
    (lambda: np.testing.assert_allclose(1, 2), "Not equal"),
]


@functools.cache
def what_it_says(fail):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            fail()
            said = ""
        except Exception as error:
            said = "".join(traceback.format_exception(error, limit=0))
    return " ".join([said, *(str(warning.message) for warning in caught)])


@pytest.mark.parametrize("message", error_index.CURRENT)
def test_the_message_is_current(message):
    causes = [fail for fail, *words in FAILURES if any(word in f"^{message}" for word in words)]
    assert causes, "Add a way to produce this message."
    said = what_it_says(causes[0])
    assert all(part in said for part in message.split(" ... ")), said
