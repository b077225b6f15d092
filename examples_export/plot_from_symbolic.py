"""
Export a model that relies on symbolic functions and g.op
=========================================================

With the old TorchScript exporter you wrote ONNX nodes with ``g.op``, either in the ``symbolic``
method of a ``torch.autograd.Function`` or through ``register_custom_op_symbolic``. The current
``torch.onnx.export`` ignores both, and does not tell you. :func:`opferry.export` uses both. This
tutorial shows that, and what to write instead in new code.
"""

# %%
# The stock exporter ignores a symbolic method
# --------------------------------------------
# This function simulates 8-bit quantisation. Its ``symbolic`` method asks for ``QuantizeLinear``
# and ``DequantizeLinear``, which is the pair of nodes that runtimes recognise as quantisation.

import matplotlib.pyplot as plt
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
print("Nodes in the file:", ", ".join(node.op_type for node in ignored.model.graph))

# %%
# The file has neither node, because the exporter traced ``forward`` instead.
#
# opferry writes the nodes that ``symbolic`` builds, and checks their results against ``forward``.
# It does not trace ``forward``, which may therefore call NumPy or a C++ extension. Nodes of an
# older opset are converted. A node in a custom domain, such as that of a TensorRT plugin, is
# written unchanged, and a warning says that ONNX Runtime could not check the file.

honoured = opferry.export(Old(), (x, scale), output_names=["y"])
assert [node.op_type for node in honoured.model.graph] == ["QuantizeLinear", "DequantizeLinear"]
gallery.draw_graphs({"torch.onnx.export": ignored, "opferry": honoured}, title="Fake quantisation")

# %%
# The graph on the right has the two nodes that we asked for.
#
# The same without g.op
# ---------------------
# PyTorch has deprecated the code behind ``g.op``, so avoid it in new models. Turn ``forward`` into
# a function that is decorated with :func:`opferry.custom_op`, and pass the body of ``symbolic`` as
# its ``onnx=`` argument. That body changes in three ways:
#
# - Write ``op.Name(...)`` instead of ``g.op("Name", ...)``. There is no ``g`` argument.
# - Drop the type suffix of each attribute, so that ``axis_i=1`` becomes ``axis=1``.
# - Remove ``parse_args``, because Python numbers now arrive as Python numbers.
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
plt.show()

# %%
# This version exports to the same two nodes, and its results equal NumPy's exactly.
#
# A registered symbolic function
# ------------------------------
# The next operator stands for one from a C++ extension, with its ONNX translation registered the
# old way. The stock exporter behaves as if there were no translation.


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
# opferry uses a registered symbolic function for any operator outside ``aten`` that has no other
# translation.

(result,) = opferry.export(UsesExtension(), (x,))(x)
np.testing.assert_array_equal(result, np.maximum(x.numpy(), 0.125 * x.numpy()))

# %%
# In new code, pass the translation in ``custom_translation_table`` instead. The table applies to
# that one export only, and ``torch.onnx.export`` accepts it too.

table = {torch.ops.migrated.leaky.default: lambda x, slope: op.LeakyRelu(x, alpha=slope)}
(result,) = opferry.export(UsesExtension(), (x,), custom_translation_table=table)(x)
np.testing.assert_array_equal(result, np.maximum(x.numpy(), 0.125 * x.numpy()))

# %%
# Next steps
# ----------
# - For a translation of more than one or two nodes, read
#   :ref:`sphx_glr_auto_export_plot_own_lowering.py`.
# - If your ``g.op`` call named a custom domain, the node needs a kernel at run time. Read
#   :ref:`sphx_glr_auto_ort_plot_python_kernel.py`.
