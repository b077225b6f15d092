"""
Export a model that calls NumPy or SciPy
========================================

A model that passes a tensor to NumPy or SciPy runs in PyTorch, but fails to export. The exporter
runs ``forward`` on fake tensors, which have a shape but no data, and NumPy needs the data. The fix
is to wrap the call in a custom operator, and to tell the exporter which ONNX nodes compute the same
function.

NumPy then runs only while the model runs in PyTorch. The exported file holds your ONNX nodes in its
place, so it needs neither NumPy nor Python. If you need the NumPy or SciPy function itself to run
inside ONNX Runtime, read :ref:`sphx_glr_auto_ort_plot_scipy_assignment.py` instead.
"""

# %%
# The error
# ---------
# This model gives the right result in PyTorch, but ``torch.export.export`` cannot capture it.

import matplotlib.pyplot as plt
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
# After this error, ``torch.onnx.export`` tries again in strict mode, which replaces some NumPy
# functions with their PyTorch versions. It would rescue ``np.sin``, but not the NumPy functions
# that it does not know, and nothing from SciPy. Do not switch to
# ``torch.onnx.export(..., dynamo=False)``. That exporter only warns, and stores the example's
# result in the file as a constant.
#
# A fix by hand, in three steps
# -----------------------------
# First, register the function as a custom operator. Second, give it a shape function, which returns
# an empty tensor with the shape and type of the real result. The exporter calls the shape function
# instead of NumPy, and records the operator as a single node, as the printed graph shows.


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
# Third, write a *translation*, which is a function that builds the operator's ONNX nodes with
# onnxscript. Here a single ``Sin`` node is enough. When the file runs, ONNX Runtime's own ``Sin``
# kernel computes the result, and ``numpy_sin`` is not called.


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
# The same with opferry
# ---------------------
# :func:`opferry.custom_op` takes all three steps at once. A parameter that is annotated
# ``np.ndarray`` receives a NumPy array. The result is assumed to have the shape and type of the
# first input, unless you pass a ``shape=`` function. :func:`opferry.export` then checks that your
# ONNX nodes give the same numbers as your NumPy function.


@opferry.custom_op("mylib::short_sin", onnx=sin_in_onnx)
def short_sin(x: np.ndarray) -> np.ndarray:
    return np.sin(x)


class WithOpferry(torch.nn.Module):
    def forward(self, x):
        return short_sin(x)


(with_opferry,) = opferry.export(WithOpferry(), (x,))(x)
np.testing.assert_allclose(with_opferry, expected, atol=1e-6)

results = {"by hand": by_hand, "opferry": with_opferry}
title = "ONNX Runtime's Sin node, which replaced np.sin"
gallery.compare(expected, results, title=title, x=x, xlabel="x", ylabel="sin x")
plt.show()

# %%
# Both files hold the same ``Sin`` node, so their markers coincide. They differ from NumPy's float64
# result only by float32 rounding.
#
# A model that calls SciPy
# ------------------------
# No mode of the exporter can capture a call to SciPy. :func:`opferry.diagnose` reports the call and
# the line that makes it.


class CallsScipy(torch.nn.Module):
    def forward(self, x):
        return torch.from_numpy(scipy.special.expit(x.numpy()))


report = opferry.diagnose(CallsScipy(), (x,))
print(report)
assert report.findings[0].stage == "capture"

# %%
# The fix is the same. SciPy's ``expit`` is the function that ONNX calls ``Sigmoid``. If we had
# chosen the wrong node, the export would have raised an error, because the results would differ
# from SciPy's.


@opferry.custom_op("mylib::expit", onnx=lambda x: op.Sigmoid(x))
def expit(x: np.ndarray) -> np.ndarray:
    return scipy.special.expit(x)


class Wrapped(torch.nn.Module):
    def forward(self, x):
        return expit(x)


(result,) = opferry.export(Wrapped(), (x,))(x)
np.testing.assert_allclose(result, 1 / (1 + np.exp(-x.numpy())), atol=1e-6)

# %%
# Next steps
# ----------
# - If no ONNX nodes can express your function, read
#   :ref:`sphx_glr_auto_ort_plot_scipy_assignment.py`.
# - If the operator comes from a C++ extension, read
#   :ref:`sphx_glr_auto_export_plot_scatter_max.py`.
