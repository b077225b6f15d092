"""
Add a lowering of your own
==========================

opferry leaves rare operators to the fallback, which needs Python at run time. If you need one
of them in standard ONNX, write it in simpler operators yourself. That is a *lowering*. Here we
lower a Chebyshev polynomial in two ways, and see the check catch a mistake.
"""

# %%
# The operator
# ------------
# The finding names the overload to replace.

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
# In PyTorch
# ----------
# This is the shortest way, and you can test it without ONNX. The function takes the operator's
# arguments. The degree is a Python number, so the loop is unrolled.


def by_recurrence(x, degree):
    before, current = x, torch.ones_like(x)
    for _ in range(degree):
        before, current = current, 2 * x * current - before
    return current


np.testing.assert_allclose(by_recurrence(x, 4), expected, atol=1e-5)

# %%
# Apply it to the captured program, and export that. :func:`opferry.export` then checks against
# the lowered program, so use :func:`opferry.verify` to compare with the original model.

captured = torch.export.export(Ripple(), (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
lowered = opferry.export(captured.run_decompositions({chebyshev: by_recurrence}), (x,))
assert opferry.verify(Ripple(), lowered, (torch.linspace(-3, 3, 500),)).ok

# %%
# In ONNX nodes
# -------------
# Write a translation when you need a certain node. It gets ONNX values for tensors, and Python
# values for the rest. This first attempt uses the closed form, cos(n arccos x).


def by_cosine(x, degree):
    return op.Cos(op.Mul(op.Acos(x), float(degree)))


report = opferry.diagnose(Ripple(), (x,), custom_translation_table={chebyshev: by_cosine})
print(report)
assert report.findings[0].stage == "mismatch"

# %%
# That formula holds only from -1 to 1. The check saw the fault because the example goes beyond
# that range, so choose examples that reach the edges. Outside, the hyperbolic functions take over.


def by_cases(x, degree):
    outside = op.Cosh(op.Mul(op.Acosh(op.Abs(x)), float(degree)))
    if degree % 2:
        outside = op.Mul(op.Sign(x), outside)
    return op.Where(op.Greater(op.Abs(x), 1.0), outside, by_cosine(x, degree))


table = {chebyshev: by_cases}
translated = opferry.export(Ripple(), (x,), dynamic_shapes=sizes, custom_translation_table=table)

results = {"lowered in PyTorch": lowered(x)[0], "translated to nodes": translated(x)[0]}
for result in results.values():
    np.testing.assert_allclose(result, expected, atol=1e-5)
gallery.compare(expected, results, title="A Chebyshev polynomial in ONNX Runtime", x=x, xlabel="x")
gallery.draw_graphs(
    {"lowered in PyTorch": lowered, "translated to nodes": translated}, title="One operator, twice"
)

# %%
# Next
# ----
# - Your table wins over opferry's own rules. To add a rule to opferry itself, which takes one
#   decorated function and one test row, see :doc:`/contributing`.
# - Look an operator up first: :doc:`/coverage`.
