"""
Move from symbolic and register_custom_op_symbolic
==================================================

The TorchScript exporter let you write ONNX nodes with ``g.op``, in the ``symbolic`` method of a
``torch.autograd.Function`` or through ``register_custom_op_symbolic``. Today's
``torch.onnx.export`` reads neither, and does not say so. :func:`opferry.export` reads both.
"""

# %%
# The stock exporter ignores a symbolic method
# --------------------------------------------
# This function rounds to 8 bits. Its ``symbolic`` method asks for the pair of nodes that
# runtimes recognise as quantisation.

import numpy as np
import torch
from onnxscript import opset18 as op

import opferry
from opferry import gallery


class FakeQuantise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        return (x / scale).round().clamp(0, 255) * scale

    @staticmethod
    def symbolic(g, x, scale):
        return g.op("DequantizeLinear", g.op("QuantizeLinear", x, scale), scale)


class Old(torch.nn.Module):
    def forward(self, x, scale):
        return FakeQuantise.apply(x, scale)


x, scale = torch.linspace(-0.6, 3, 70), torch.tensor(0.25)
ignored = torch.onnx.export(Old().eval(), (x, scale), output_names=["y"], verbose=False)
print([node.op_type for node in ignored.model.graph])

# %%
# It traced ``forward`` instead. opferry writes the nodes that ``symbolic`` builds, and checks them
# against ``forward``, which is therefore free to call NumPy or an extension. Nodes of an older
# opset are converted. A node of a custom domain, such as a TensorRT plugin's, is written as it is,
# and a warning says that ONNX Runtime could not check the file.

honoured = opferry.export(Old(), (x, scale), output_names=["y"])
assert [node.op_type for node in honoured.model.graph] == ["QuantizeLinear", "DequantizeLinear"]
gallery.draw_graphs({"torch.onnx.export": ignored, "opferry": honoured}, title="Fake quantisation")

# %%
# The same without g.op
# ---------------------
# PyTorch has deprecated the machinery behind ``g.op``, so write new code without it.
# ``forward`` becomes a function under :func:`opferry.custom_op`, and ``symbolic`` becomes its
# ``onnx=`` function. The code changes in three ways:
#
# - ``g.op("Name", ...)`` is ``op.Name(...)``, and there is no ``g``.
# - An attribute loses its suffix: ``axis_i=1`` is ``axis=1``.
# - A number arrives as a number, so ``parse_args`` is not needed.
#
# Gradients come from the function's own PyTorch code. To keep a custom ``backward``, pass it to
# ``torch.library.register_autograd`` under the operator's name.


def quantise_in_onnx(x, scale):
    return op.DequantizeLinear(op.QuantizeLinear(x, scale), scale)


@opferry.custom_op("migrated::fake_quantise", onnx=quantise_in_onnx)
def fake_quantise(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return (x / scale).round().clamp(0, 255) * scale


class New(torch.nn.Module):
    def forward(self, x, scale):
        return fake_quantise(x, scale)


program = opferry.export(New(), (x, scale), output_names=["y"])
assert [node.op_type for node in program.model.graph] == ["QuantizeLinear", "DequantizeLinear"]

(result,) = program(x, scale)
np.testing.assert_array_equal(result, honoured(x, scale)[0])
expected = np.clip(np.rint(x.numpy() / 0.25), 0, 255) * 0.25
np.testing.assert_array_equal(result, expected)
gallery.compare(expected, {"ONNX Runtime": result}, title="Steps of 0.25", x=x, xlabel="x")

# %%
# A registered symbolic
# ---------------------
# Take an operator of an extension, registered the old way.


@torch.library.custom_op("migrated::leaky", mutates_args=())
def leaky(x: torch.Tensor, slope: float) -> torch.Tensor:
    return torch.where(x > 0, x, slope * x)


leaky.register_fake(lambda x, slope: torch.empty_like(x))


@torch.onnx.symbolic_helper.parse_args("v", "f")
def leaky_symbolic(g, x, slope):
    return g.op("LeakyRelu", x, alpha_f=slope)


class UsesExtension(torch.nn.Module):
    def forward(self, x):
        return torch.ops.migrated.leaky(x, 0.125)


torch.onnx.register_custom_op_symbolic("migrated::leaky", leaky_symbolic, 18)
with gallery.expect_error("No ONNX function found"):
    torch.onnx.export(UsesExtension().eval(), (x,), verbose=False)

# %%
# opferry uses a registered symbolic for any operator outside ``aten`` that has no other
# translation.

(result,) = opferry.export(UsesExtension(), (x,))(x)
np.testing.assert_array_equal(result, np.maximum(x.numpy(), 0.125 * x.numpy()))
torch.onnx.unregister_custom_op_symbolic("migrated::leaky", 18)

# %%
# Its modern form is an entry in ``custom_translation_table``, which holds for one export only.
# It works with ``torch.onnx.export`` as well.

table = {torch.ops.migrated.leaky.default: lambda x, slope: op.LeakyRelu(x, alpha=slope)}
(result,) = opferry.export(UsesExtension(), (x,), custom_translation_table=table)(x)
np.testing.assert_array_equal(result, np.maximum(x.numpy(), 0.125 * x.numpy()))

# %%
# Next
# ----
# - Longer translations: :ref:`sphx_glr_auto_export_plot_own_lowering.py`.
# - If your ``g.op`` named a custom domain: :ref:`sphx_glr_auto_ort_plot_python_kernel.py`.
