"""
Export an unsupported operator by writing it yourself
=====================================================

opferry has no ONNX translation for some rare operators. They can run through the fallback, but that
needs Python and PyTorch at run time. To get a standard ONNX file instead, you can rewrite the
operator in terms of simpler ones, which is called *lowering* it. This tutorial lowers a Chebyshev
polynomial in two ways, without editing the model, and shows how the export's check catches a
mistake.
"""

# %%
# Find the operator's name
# ------------------------
# :func:`opferry.diagnose` reports the unsupported operator. Its advice includes the full
# ``torch.ops`` name, which we need as the key for our replacement.

import matplotlib.pyplot as plt
import numpy as np
import torch
from onnxscript import opset18 as op

import opferry
from opferry import gallery


class Ripple(torch.nn.Module):
    def forward(self, x):
        return torch.special.chebyshev_polynomial_t(x, 4)


x, sizes = torch.linspace(-1.1, 1.1, 45), ({0: "length"},)
print(opferry.diagnose(Ripple(), (x,)))

chebyshev = torch.ops.aten.special_chebyshev_polynomial_t.n_scalar
expected = np.polynomial.Chebyshev.basis(4)(x.double().numpy())

# %%
# Option 1: write it in PyTorch
# -----------------------------
# This is the shorter way, and you can test it without ONNX. The function takes the same arguments
# as the operator. The degree is a Python number, so the exporter unrolls the loop.


def by_recurrence(x, degree):
    before, current = x, torch.ones_like(x)
    for _ in range(degree):
        before, current = current, 2 * x * current - before
    return current


np.testing.assert_allclose(by_recurrence(x, 4), expected, atol=1e-5)

# %%
# Capture the model with ``torch.export``, replace the operator with ``run_decompositions``, and
# export the result. The export's check can only compare with the program that it was given, which
# already holds our replacement. So we call :func:`opferry.verify` to compare with the original
# model as well.

captured = torch.export.export(Ripple(), (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
decomposed = captured.run_decompositions({chebyshev: by_recurrence})
lowered = opferry.export(decomposed, (x,), output_names=["y"])
assert opferry.verify(Ripple(), lowered, (torch.linspace(-3, 3, 500),)).ok

# %%
# Option 2: write it in ONNX nodes
# --------------------------------
# Write a *translation* when you want to choose the nodes yourself. It receives ONNX values for the
# tensor arguments, and Python values for the others. Our first attempt uses the closed form of the
# polynomial, cos(n arccos x).


def by_cosine(x, degree):
    return op.Cos(op.Mul(op.Acos(x), float(degree)))


report = opferry.diagnose(Ripple(), (x,), custom_translation_table={chebyshev: by_cosine})
print(report)
assert report.findings[0].stage == "mismatch"

# %%
# The check reports a mismatch, because that formula holds only from -1 to 1. It found the mistake
# only because our example goes beyond that range, so choose examples that reach the edge cases.
# Outside the range, the formula needs hyperbolic functions.


def by_cases(x, degree):
    outside = op.Cosh(op.Mul(op.Acosh(op.Abs(x)), float(degree)))
    if degree % 2:
        outside = op.Mul(op.Sign(x), outside)
    return op.Where(op.Greater(op.Abs(x), 1.0), outside, by_cosine(x, degree))


table = {chebyshev: by_cases}
translated = opferry.export(
    Ripple(), (x,), dynamic_shapes=sizes, custom_translation_table=table, output_names=["y"]
)

results = {"lowered in PyTorch": lowered(x)[0], "translated to nodes": translated(x)[0]}
for result in results.values():
    np.testing.assert_allclose(result, expected, atol=1e-5)
gallery.compare(expected, results, title="A Chebyshev polynomial in ONNX Runtime", x=x, xlabel="x")
gallery.draw_graphs(
    {"lowered in PyTorch": lowered, "translated to nodes": translated}, title="One operator, twice"
)
plt.show()

# %%
# Both versions now agree with NumPy to float32 rounding, inside and outside the range from -1 to 1.
# The graphs show the unrolled loop on the left, and the two formulas joined by ``Where`` on the
# right.
#
# Next steps
# ----------
# - Before you write an operator yourself, look it up in :doc:`/coverage`.
# - Your ``custom_translation_table`` takes precedence over opferry's own rules. To add a rule to
#   opferry itself, read :doc:`/contributing`.
