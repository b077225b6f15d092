"""A way to produce each message of the error index."""

import functools
import io
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx.reference
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from exporting import Function
from torch.nn.utils import rnn

import opferry

X = torch.rand(4, 4, generator=torch.Generator().manual_seed(0)) + torch.eye(4)
ROW = X[0].numpy()
INDEX = torch.tensor([0, 0, 1, 2])
ABS = "(float[2] x) => (float[2] y) { y = Abs(x) }"


@torch.library.custom_op("test_error_index::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x + 1


def scatter_max(x):
    package = pytest.importorskip("torch_scatter", reason="run make extensions")
    return package.scatter_max(x, INDEX, dim=0)


def attend_if_long(x):
    return F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=x.shape[0] > 1)


def function_with_a_closure(x):
    doubled = x * 2

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * doubled

    return Scaled.apply(x)


def captured(function, **options):
    return lambda: torch.export.export(Function(function), (X,), **options)


def new(function, **options):
    return lambda: torch.onnx.export(Function(function).eval(), (X,), verbose=False, **options)


def old(function):
    return lambda: torch.onnx.export(Function(function), (X,), io.BytesIO(), dynamo=False)


def model(graph):
    imports = '["": 18, "mine": 1]'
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


def from_the_future(ir_version, opset):
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}]>'
    proto = onnx.parser.parse_model(f"{header} g {ABS}")
    return lambda: onnxruntime.InferenceSession(proto.SerializeToString())


def lose_the_weights():
    proto = model("(float[2] x) => (float[2] y) { y = Add(x, w) }")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(2, "f"), "w"))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.onnx")
        onnx.save(proto, file, save_as_external_data=True, size_threshold=0, location="weights")
        Path(folder, "weights").unlink()
        onnxruntime.InferenceSession(file)


def branch(x):
    return x if x.sum() > 0 else -x


def through_numpy(x):
    return torch.from_numpy(np.sin(x.numpy()))


class Cache:
    def __init__(self, keys):
        self.keys = keys


def gradient(x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(F.softplus(x).sum(), x)


class WithWeights(torch.nn.Module):
    """Calls ``function(self, x)``, with the layers that such a function needs."""

    def __init__(self, function):
        super().__init__()
        self.function, self.linear, self.lstm = function, torch.nn.Linear(4, 4), torch.nn.LSTM(4, 2)
        self.modes = torch.nn.Parameter(torch.ones(2, dtype=torch.cfloat))

    def forward(self, x):
        return self.function(self, x)


def layered(function, **options):
    model = WithWeights(function).eval()
    return lambda: torch.onnx.export(model, (X,), io.BytesIO(), verbose=False, **options)


def curvature(net, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(net.linear(x).tanh().sum(), x, create_graph=True)
        return torch.autograd.grad(slope[:, 0].sum(), x)


def low_frequencies(net, x):
    spectrum = torch.fft.rfft(x)
    kept = torch.zeros_like(spectrum)
    kept[:, :2] = spectrum[:, :2] * net.modes
    return torch.fft.irfft(kept)


def attention_with_a_bias(net, x):
    heads = net.linear(x).repeat(2, 1, 1).view(2, -1, 2, 2).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(heads, heads, heads, (net.linear(x) @ x.T)[None, None])
    return mixed.transpose(1, 2).contiguous().view(2, -1, 4)


def packed(net, x):
    lengths = (x[0] > 0).long() + 1
    return net.lstm(rnn.pack_padded_sequence(x.repeat(4, 1, 1), lengths, enforce_sorted=False))[1]


def scripted(**options):
    def export():
        model = WithWeights(lambda net, x: net.part(x)).eval()
        model.part = torch.jit.script(torch.nn.Sequential(torch.nn.ReLU()))
        torch.onnx.export(model, (X,), io.BytesIO(), verbose=False, **options)

    return export


def ctc_loss(x):
    return F.ctc_loss(x[:, None], INDEX[None, 2:], torch.tensor([4]), torch.tensor([2]))


def resample(x):
    return x[: torch.as_tensor(2 * x.shape[0] / 3).ceil().long()]


def pool_any_size(net, x):
    return F.adaptive_avg_pool2d(x.expand(x.shape[0], -1, -1), 2)


def run_an_unsupported_size():
    def halves(x):
        assert len(x) % 2 == 0
        return x + 1

    opferry.export(Function(halves), X, dynamic_shapes=(({0: "n"},),))(X[:3])


def run_with_too_few_chunks():
    def thirds(x):
        return x[x > 0].chunk(3)[-1] + 1

    opferry.export(Function(thirds), torch.ones(9))(4 - torch.arange(9.0))


# Each way to fail, and words by which to know the messages that it must give.
FAILURES = [
    (captured(through_numpy), ".numpy()"),
    (captured(opaque), "no fake impl"),
    (captured(scatter_max), "not allocated"),
    (new(branch), "Could not guard", "Failed to export the"),
    (captured(lambda x: [x for _ in range(x.sum().long().item())]), "Could not extract"),
    (
        captured(lambda x: x.reshape(16), dynamic_shapes=(({0: torch.export.Dim("n")},),)),
        "Constraints violated",
    ),
    (new(lambda x: x.reshape(16), dynamic_shapes=(({0: torch.export.Dim.DYNAMIC},),)), "dim hint"),
    (new(lambda x: x.reshape(16), dynamic_shapes=(({0: "n"},),)), "inferred ranges"),
    (new(resample, dynamic_shapes=(({0: "n"},),)), "symbolically traced"),
    (layered(attention_with_a_bias, dynamic_shapes=({0: "n"},)), "Cannot view", "to decompose"),
    (layered(curvature), "found a fake tensor"),
    (layered(curvature, dynamo=False), "Cannot insert"),
    (layered(low_frequencies), "automatic differentiation"),
    (layered(packed), "failed to unpack"),
    (
        layered(lambda net, x: torch.full((1,), fill_value=net.linear(x).min()), dynamo=False),
        "fill_value",
    ),
    (
        layered(pool_any_size, dynamo=False, input_names=["x"], dynamic_axes={"x": [0, 1]}),
        "not accessible",
    ),
    (scripted(), "Sequential.forward"),
    (scripted(dynamo=False), "Tried to trace"),
    (new(attend_if_long, dynamic_shapes=(({0: "n"},),)), "is_causal"),
    (new(lambda x: x.chunk(2), dynamic_shapes=(({0: "n"},),)), "no attribute 'ndim'"),
    (old(lambda x: F.avg_pool1d(x[None], 2, padding=[x.shape[0] % 2])), "export a node"),
    (old(lambda x: x * ((x.shape[0] > 1) & True)), "special case"),
    (old(function_with_a_closure), "unordered_map"),
    (
        runs("(float[n] x) => (float y) <int64[1] a = {0}> {y = Squeeze(x, a)}", x=ROW),
        "SqueezeBase",
    ),
    (
        runs("(float[n] x) => (float[2] y) <int64[1] s = {2}> {y = Split(x, s)}", x=ROW),
        "Cannot split",
    ),
    (new(ctc_loss), "aten._ctc_loss"),
    (old(ctc_loss), "aten::ctc_loss"),
    (new(lambda x: x.sort(stable=True)), "aten.sort"),
    (old(lambda x: x.sort(stable=True)), "operator Sort"),
    (new(torch.linalg.lu_factor_ex), "aten.linalg_lu_factor_ex"),
    (old(torch.linalg.lu_factor_ex), "aten::linalg_lu_factor_ex"),
    (new(lambda x: torch.ops.aten._is_all_true(x > 0)), "_is_all_true"),
    (old(lambda x: F.rms_norm(x, (4,))), "aten::rms_norm"),
    (old(torch.diff), "aten::diff"),
    (old(torch.histc), "aten::histc"),
    (old(lambda x: (x * torch.ones(4, dtype=torch.cfloat)).abs()), "ComplexFloat"),
    (old(lambda x: torch.fft.rfft2(x).abs()), "aten::fft_rfft2"),
    (old(lambda x: F.interpolate(x[None, None], 3, mode="bicubic", antialias=True)), "bicubic"),
    (new(torch.linalg.svd), "Failed to convert", "found for$", "real-valued", "aten._linalg_svd"),
    (new(lambda x: torch.linalg.solve(x, x)), "aten._linalg_solve_ex"),
    (new(torch.linalg.eigh), "aten._linalg_eigh"),
    (new(torch.linalg.cholesky), "aten.linalg_cholesky_ex"),
    (new(lambda x: x.kthvalue(2)), "aten.kthvalue"),
    (new(lambda x: torch.complex(x, x).cumsum(0)), "complex-valued"),
    (new(torch.linalg.inv), "aten.linalg_inv_ex"),
    (new(lambda x: x.median(0)), "aten.median"),
    (new(lambda x: torch.searchsorted(x, x)), "aten.searchsorted"),
    (new(torch.lgamma), "prims.lgamma"),
    (new(torch.linalg.eig), "aten.linalg_eig"),
    (captured(Cache), "not a known type"),
    (old(Cache), "Only tuples"),
    (old(gradient), "softplus_backward"),
    (new(lambda x: torch.autograd.grad((x * x).sum(), x)), "does not require grad"),
    (run_an_unsupported_size, "the model needs"),
    (run_with_too_few_chunks, "exported for sizes"),
    (old(scatter_max), "unrecognized namespace"),
    (old(opaque), "right domain and version"),
    (old(torch.linalg.inv), "to ONNX opset", "aten::linalg_inv"),
    (old(torch.linalg.svd), "aten::linalg_svd"),
    (old(lambda x: x.median(0)), "aten::median"),
    (old(lambda x: torch.searchsorted(x, x)), "aten::searchsorted"),
    (old(torch.lgamma), "aten::lgamma"),
    (old(lambda x: torch.stft(x, 2, 1, return_complex=True).abs()), "STFT"),
    (old(lambda x: x.index_add(0, INDEX, x)), "duplicated values"),
    (old(through_numpy), "to a NumPy array"),
    (old(branch), "to a Python boolean"),
    (old(lambda x: x * x.sum().item()), "to a Python number"),
    (old(lambda x: x * int(x.sum())), "to a Python integer"),
    (old(sum), "Iterating over"),
    (old(lambda x: x * len(x)), "Using len"),
    (old(lambda x: torch.linalg.solve(x, x)), "aten::linalg_solve"),
    (old(torch.linalg.eig), "aten::linalg_eig"),
    (old(lambda x: torch.fft.rfft(x).abs()), "aten::fft_rfft"),
    (old(lambda x: torch.fft.fft2(x).abs()), "aten::fft_fft2"),
    (old(lambda x: torch.complex(x, x).abs()), "aten::complex"),
    (old(lambda x: torch.view_as_complex(x.reshape(8, 2)).abs()), "aten::view_as_complex"),
    (old(lambda x: F.adaptive_avg_pool2d(x[None], 3)), "adaptive_avg_pool2d"),
    (old(lambda x: F.interpolate(x[None, None], 3, mode="bilinear", antialias=True)), "_aa"),
    (runs("(double[1,1,2] x) => (double[1,1,1] y) { y = Conv(x, x) }"), "an implementation for"),
    (calls("mine.Thing"), "is not a registered"),
    (runs("(float x) => (float y) <double w = {2}> { y = Add(x, w) }"), "bound to different"),
    (runs("(bool x) => (bool y) { y = Add(x, x) }"), "invalid model"),
    (from_the_future(99, 18), "IR version"),
    (from_the_future(10, 99), "official released"),
    (lose_the_weights, "External data"),
    (register_twice, "Domain already"),
    (
        runs(
            "(float[n] x, int64[m] i) => (float[n] y) { y = ScatterElements(x, i, x) }",
            x=np.ones(3, np.float32),
            i=np.zeros(2, np.int64),
        ),
        "Indices vs updates",
    ),
    (runs(ABS, x=np.ones(3, "f")), "invalid dimensions"),
    (runs(ABS, x=np.ones((2, 2), "f")), "Invalid rank"),
    (runs(ABS, x=np.ones(2)), "input data type"),
    (runs(ABS, z=np.ones(2, "f")), "Required inputs"),
    (runs(ABS, x=np.ones(2, "f"), z=np.ones(2, "f")), "Invalid input name"),
    (runs(ABS, x=torch.ones(2)), "single numpy array"),
    (
        runs("(float[n] x) => (float[2] y) <int64[1] s = {2}> {y = Reshape(x, s)}", x=ROW),
        "ReshapeHelper",
        "cannot be reshaped",
    ),
    (
        runs("(float[n] x) => (float[n] y) <float[2] s = {1, 2}> {y = Add(x, s)}", x=ROW),
        "BroadcastIterator",
        "Attempting to broadcast",
    ),
    (runs("(float[n] x) => (float y) <int64 i = {9}> {y = Gather(x, i)}", x=ROW), "data bounds"),
    (
        runs(
            "(float[a,b,c] x, float[d,e,f] w) => (float[a,b,f] y) { y = MatMul(x, w) }",
            x=np.ones((3, 1, 1), "f"),
            w=np.ones((2, 1, 1), "f"),
        ),
        "right operand",
    ),
    (runs("(float x) => (float[1] y) <int64[1] a = {3}> {y = Unsqueeze(x, a)}"), "axis value"),
    (
        runs(
            "(float[n] x, int64[] r) => (float[m] y) { y = Tile(x, r) }",
            x=ROW,
            r=np.ones((1, 1), np.int64),
        ),
        "'repeat' input",
    ),
    (
        lambda: onnx.reference.ReferenceEvaluator(model("(float x) => (float y) {y = mine.F(x)}")),
        "known functions",
    ),
    (lambda: torch.testing.assert_close(X, -X), "Tensor-likes"),
    (lambda: np.testing.assert_allclose(1, 2), "Not equal"),
]


@functools.cache
def _output_of(fail, frames):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            fail()
            said = ""
        except Exception as error:
            said = "".join(traceback.format_exception(error, limit=frames))
    return "\n".join([said, *(str(warning.message) for warning in caught)])


def cause_of(message):
    causes = [fail for fail, *words in FAILURES if any(word in f"{message}$" for word in words)]
    assert causes, "Add a way to produce this message to FAILURES."
    return causes[0]


def output_with(message, frames=None):
    """The traceback and the warnings of the failure that should give this message."""
    return _output_of(cause_of(message), frames)
