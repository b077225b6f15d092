"""
Export a model with if and while: "Could not guard on data-dependent expression"
================================================================================

An exporter runs ``forward`` once, on tensors that have a shape but no data. A Python ``if`` or
``while`` on a tensor's value has no answer then, and a ``for`` loop over a size is unrolled for the
example's size. opferry exports such code as it is written, with ONNX's ``If`` and ``Loop`` nodes.
"""

# %%
# A branch on a value
# -------------------
# This model scales a signal down if it would clip. The stock exporter stops at the ``if``.

import matplotlib.pyplot as plt
import numpy as np
import torch

import opferry
from opferry import gallery


class Limiter(torch.nn.Module):
    def forward(self, x):
        if x.square().mean() > 1:
            return x.tanh()
        return x * 0.5


loud = 3 * torch.linspace(0, 9, 50).sin()
with gallery.expect_error("Could not guard on data-dependent expression"):
    torch.export.export(Limiter(), (loud,))

# %%
# :func:`opferry.export` captures both sides. The check can only compare the sides that its inputs
# reach, and the report of :func:`opferry.diagnose` says which ones it could not.

print(opferry.diagnose(Limiter(), (loud,)))

# %%
# With a quiet signal in ``examples``, both sides are compared with PyTorch before the export
# returns.

quiet = loud / 10
program = opferry.export(Limiter(), (loud,), examples=[(quiet,)], output_names=["y"])
np.testing.assert_allclose(program(loud)[0], np.tanh(loud.numpy()), atol=1e-6)
np.testing.assert_allclose(program(quiet)[0], quiet.numpy() * 0.5, atol=1e-6)

gallery.draw_graphs({"Limiter": program}, title="The branch in the exported graph")
plt.show()

# %%
# The graph computes the condition and hands it to an ``If`` node. ``Tanh`` and ``Mul`` are inside
# that node, so only the side that is taken runs.
#
# A loop until the result settles
# -------------------------------
# Newton's method takes a square root here, in as many steps as the data need. The ``while``
# becomes a ``Loop`` node, and the Python integer that counts the steps is carried along with the
# tensor.


class SquareRoot(torch.nn.Module):
    def forward(self, x):
        root, steps = torch.ones_like(x), 0
        while (root * root / x - 1).abs().max() > 1e-5:
            root = (root + x / root) / 2
            steps += 1
        return root, torch.tensor(steps)


small, large = torch.linspace(1, 2, 40), torch.linspace(1, 1e4, 40)
program = opferry.export(SquareRoot(), (small,))
print("Steps for values up to 2:", int(program(small)[1]))
roots, steps = program(large)
print("Steps for values up to 10,000:", int(steps))

expected = np.sqrt(large.double().numpy())
np.testing.assert_allclose(roots, expected, rtol=1e-5)
gallery.compare(
    expected, {"ONNX Loop": roots}, title="Newton's method", x=large, xlabel="x", ylabel="root"
)
plt.show()

# %%
# The file takes more steps for the larger values than it did for the example, and its roots lie on
# NumPy's curve.
#
# A loop over a size
# ------------------
# This model works through a long input in chunks. The example has only one chunk, so the stock
# exporter writes a file that handles one chunk. On a longer input, that file drops rows without an
# error.


class Chunked(torch.nn.Module):
    def forward(self, x):
        return torch.cat([chunk - chunk.mean() for chunk in x.split(64)])


example, shapes = (loud[:16],), ({0: "length"},)
stock = torch.onnx.export(Chunked().eval(), example, dynamic_shapes=shapes, verbose=False)
ours = opferry.export(Chunked(), example, dynamic_shapes=shapes)

signal = torch.linspace(0, 5, 200) ** 2
print("Values from the stock exporter's file:", len(stock(signal)[0]))
print("Values from opferry's file:", len(ours(signal)[0]))

chunks = np.split(signal.numpy(), range(64, 200, 64))
expected = np.concatenate([chunk - chunk.mean() for chunk in chunks])
np.testing.assert_allclose(ours(signal)[0], expected, atol=1e-5)

# %%
# opferry's file has a ``Loop`` over the chunks, so it returns all 200 values. An ``if`` on a size,
# such as ``if x.shape[0] == 1``, becomes an ``If`` in the same way.
#
# Next steps
# ----------
# - Put a whole text generation loop in one file: :ref:`sphx_glr_auto_export_plot_decoding_loop.py`.
# - :doc:`/control_flow` lists what a branch or loop may do, and what is refused.
