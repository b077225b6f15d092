"""
"Could not guard on data-dependent expression": if and while
============================================================

Capture runs ``forward`` once, on tensors without data. A Python ``if`` on a tensor's value has no
answer then, and a Python loop over a size is unrolled for the example's size. Both must become
operators, so that the choice is made when the model runs.
"""

# %%
# A branch on a value
# -------------------
# This model scales a signal down if it would clip.

import numpy as np
import torch

import opferry
from opferry import gallery


class Limiter(torch.nn.Module):
    def forward(self, x):
        peak = x.abs().max()
        if peak > 1:
            return x / peak
        return x * 0.5


loud = 3 * torch.linspace(0, 9, 50).sin()
with gallery.expect_error("Could not guard on data-dependent expression"):
    torch.export.export(Limiter(), (loud,))

# %%
# :func:`opferry.diagnose` points at the line.

report = opferry.diagnose(Limiter(), (loud,))
print(report)
assert "torch.cond" in report.findings[0].advice

# %%
# ``torch.where`` computes both sides and picks one, which is best when both are cheap.
# ``torch.cond`` becomes an ONNX ``If``, and runs one side only. Its two functions must return new
# tensors of one type and rank.


class WithWhere(torch.nn.Module):
    def forward(self, x):
        peak = x.abs().max()
        return torch.where(peak > 1, x / peak, x * 0.5)


class WithCond(torch.nn.Module):
    def forward(self, x):
        peak = x.abs().max()
        return torch.cond(peak > 1, lambda x, peak: x / peak, lambda x, peak: x * 0.5, (x, peak))


programs = {
    "torch.where": opferry.export(WithWhere(), (loud,), output_names=["y"]),
    "torch.cond": opferry.export(WithCond(), (loud,), output_names=["y"]),
}
gallery.draw_graphs(programs, title="Two ways to export a branch")

# %%
# The chain from ``IsNaN`` to ``Sub`` belongs to ``max``: ONNX Runtime's ``ReduceMax`` alone may
# skip a NaN. The export checks the side that the example takes. Give :func:`opferry.verify` an
# input for the other.

quiet = loud / 10
for program in programs.values():
    assert opferry.verify(Limiter(), program, (quiet,)).ok
    np.testing.assert_allclose(program(quiet)[0], quiet.numpy() * 0.5, rtol=1e-6)
    np.testing.assert_allclose(program(loud)[0], loud.numpy() / np.abs(loud.numpy()).max(), 1e-6)

# %%
# A loop until the result settles
# -------------------------------
# ``torch.while_loop`` becomes an ONNX ``Loop``. Here Newton's method takes a square root, in as
# many steps as the data need.


class SquareRoot(torch.nn.Module):
    def forward(self, x):
        def unsettled(root):
            return (root * root / x - 1).abs().max() > 1e-6

        def improve(root):
            return ((root + x / root) / 2,)

        return torch.while_loop(unsettled, improve, (torch.ones_like(x),))[0]


program = opferry.export(SquareRoot(), (torch.linspace(1, 2, 40),))
x = torch.linspace(1, 1e4, 40)
(roots,) = program(x)
expected = np.sqrt(x.double().numpy())
np.testing.assert_allclose(roots, expected, rtol=1e-6)
gallery.compare(
    expected, {"ONNX Loop": roots}, title="Newton's method", x=x, xlabel="x", ylabel="square root"
)

# %%
# A loop over a size
# ------------------
# ``range(x.shape[0])`` needs a number, which freezes the size although we declared it dynamic.


class Energy(torch.nn.Module):
    def forward(self, x):
        return sum(x[step] ** 2 for step in range(x.shape[0]))


report = opferry.diagnose(Energy(), (loud[:5],), dynamic_shapes=({0: "length"},))
print(report)
assert "frozen" in report.findings[0].message

# %%
# Write it with whole tensors, and the size stays free.


class WholeEnergy(torch.nn.Module):
    def forward(self, x):
        return (x**2).sum()


program = opferry.export(WholeEnergy(), (loud[:5],), dynamic_shapes=({0: "length"},))
np.testing.assert_allclose(program(loud)[0], np.sum(loud.numpy() ** 2), rtol=1e-6)

# %%
# Next
# ----
# - Keep the Python code as it is: :ref:`sphx_glr_auto_ort_plot_scipy_assignment.py`.
# - What the check does and does not try: :doc:`/checking`.
