"""
Export a model that calls NumPy or SciPy
========================================

A model that hands a tensor to NumPy runs well in PyTorch, and fails to export. The exporter runs
``forward`` on tensors that have a shape but no data, and NumPy needs data. The cure is to make
the call an operator of its own, and to say which ONNX nodes stand for it.
"""

# %%
# The error
# ---------
# The model works, and ``torch.export.export`` refuses it.

import numpy as np
import onnx
import onnxruntime
import scipy.special
import torch
from onnxscript import opset18 as op

import opferry
from opferry import gallery


class CallsNumpy(torch.nn.Module):
    def forward(self, x):
        return torch.from_numpy(np.sin(x.numpy()))


x = torch.linspace(-3, 3, 60)
expected = np.sin(x.numpy().astype(np.float64))
np.testing.assert_allclose(CallsNumpy()(x), expected, atol=1e-6)

with gallery.expect_error(".numpy() is not supported for tensor subclasses"):
    torch.export.export(CallsNumpy(), (x,))

# %%
# ``torch.onnx.export`` then tries again in strict mode, which reads the bytecode and knows some
# NumPy functions, the sine among them. That does not help with the rest of NumPy, or with SciPy.
# Do not escape to ``dynamo=False``: it stores the example's result as a constant, without an error.
#
# By hand: an operator, a shape function, a translation
# -----------------------------------------------------
# Capture does not look inside a registered operator. It asks the shape function what would come
# out, and writes one node into the FX graph.


@torch.library.custom_op("mylib::numpy_sin", mutates_args=())
def numpy_sin(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.sin(x.numpy()))


@numpy_sin.register_fake
def numpy_sin_shape(x):
    return torch.empty_like(x)


class ByHand(torch.nn.Module):
    def forward(self, x):
        return numpy_sin(x)


print(torch.export.export(ByHand(), (x,)).graph)

# %%
# A translation is a function that builds ONNX nodes with onnxscript. Here one ``Sin`` is enough,
# and the file needs neither Python nor NumPy to run.


def sin_in_onnx(x):
    return op.Sin(x)


table = {torch.ops.mylib.numpy_sin.default: sin_in_onnx}
program = torch.onnx.export(ByHand().eval(), (x,), custom_translation_table=table, verbose=False)
print(onnx.printer.to_text(program.model_proto.graph))
assert [node.op_type for node in program.model_proto.graph.node] == ["Sin"]

session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
(by_hand,) = session.run(None, {"x": x.numpy()})
np.testing.assert_allclose(by_hand, expected, atol=1e-6)

# %%
# With opferry
# ------------
# :func:`opferry.custom_op` takes the three steps at once. A parameter annotated ``np.ndarray``
# gets an array, and the result is like the first input unless you give ``shape=``.
# :func:`opferry.export` then runs the ONNX model and compares it with PyTorch.


@opferry.custom_op("mylib::short_sin", onnx=sin_in_onnx)
def short_sin(x: np.ndarray) -> np.ndarray:
    return np.sin(x)


class WithOpferry(torch.nn.Module):
    def forward(self, x):
        return short_sin(x)


(with_opferry,) = opferry.export(WithOpferry(), (x,))(x)
np.testing.assert_allclose(with_opferry, expected, atol=1e-6)

results = {"by hand": by_hand, "opferry": with_opferry}
gallery.compare(expected, results, title="np.sin in ONNX Runtime", x=x, xlabel="x", ylabel="sin x")

# %%
# SciPy, which no capture mode gets through
# -----------------------------------------
# :func:`opferry.diagnose` says what is in the way, and on which line.


class CallsScipy(torch.nn.Module):
    def forward(self, x):
        return torch.from_numpy(scipy.special.expit(x.numpy()))


report = opferry.diagnose(CallsScipy(), (x,))
print(report)
assert report.findings[0].stage == "capture"

# %%
# The cure is the same. SciPy's ``expit`` is ONNX's ``Sigmoid``; had we named a wrong node, the
# export would have raised an error.


@opferry.custom_op("mylib::expit", onnx=lambda x: op.Sigmoid(x))
def expit(x: np.ndarray) -> np.ndarray:
    return scipy.special.expit(x)


class Cured(torch.nn.Module):
    def forward(self, x):
        return expit(x)


(result,) = opferry.export(Cured(), (x,))(x)
np.testing.assert_allclose(result, 1 / (1 + np.exp(-x.numpy())), atol=1e-6)

# %%
# Next
# ----
# - If no ONNX nodes can express the function: :ref:`sphx_glr_auto_ort_plot_scipy_assignment.py`.
# - If the operator comes from an extension: :ref:`sphx_glr_auto_export_plot_scatter_max.py`.
