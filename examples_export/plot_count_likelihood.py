"""
Export torch.lgamma, and keep small probabilities accurate
==========================================================

A model of counts, such as visits in an hour or reads of a gene, scores an observation by its log
probability. That needs ``torch.lgamma``, which ``torch.onnx.export`` does not support. If you work
around that by hand, the export succeeds, but it gives wrong scores to rare events. This tutorial
shows both problems and their fix.
"""

# %%
# The model
# ---------
# The model computes the log probability of a count under a negative binomial distribution. That is
# the distribution of the number of successes before a given number of failures. In a real model, a
# network would predict the logit of a success.
import math

import matplotlib.pyplot as plt
import numpy as np
import onnxruntime
import scipy.special
import scipy.stats
import torch

import opferry
from opferry import gallery


class LogLikelihood(torch.nn.Module):
    def __init__(self, lgamma):
        super().__init__()
        self.lgamma, self.failures = lgamma, 2.5

    def forward(self, count, logit):
        ways = self.lgamma(count + self.failures) - self.lgamma(count + 1)
        chance = count * torch.sigmoid(logit).log() + self.failures * torch.sigmoid(-logit).log()
        return ways - math.lgamma(self.failures) + chance


example = torch.arange(8.0), torch.linspace(-2, 2, 8)
rows = {0: torch.export.Dim.DYNAMIC}
options = {"dynamic_shapes": (rows, rows), "verbose": False}
with gallery.expect_error("No ONNX function found"):
    torch.onnx.export(LogLikelihood(torch.lgamma).eval(), example, **options)

# %%
# A fix by hand: Stirling's series
# --------------------------------
# Stirling's series approximates ``lgamma`` with operators that ONNX has. It is accurate only for a
# large argument, so we add four to the argument and then divide the four extra factors out. This is
# good enough for positive float32 arguments, and the stock exporter accepts it.


def stirling(x):
    z = x + 4
    series = (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + 1 / (12 * z) - 1 / (360 * z**3)
    return series - (x * (x + 1) * (x + 2) * (x + 3)).log()


by_hand = torch.onnx.export(LogLikelihood(stirling).eval(), example, **options)

# %%
# Now we score a count of three under logits from -24 to 4, and compare with SciPy. PyTorch computes
# this formula correctly over the whole range, which the first assertion checks.
logit = np.linspace(-24, 4, 57, dtype=np.float32)
count = np.full_like(logit, 3)
expected = scipy.stats.nbinom.logpmf(3, 2.5, scipy.special.expit(-logit.astype(float)))


def run(program):
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    return session.run(None, {"count": count, "logit": logit})[0]


eager = LogLikelihood(stirling)(torch.from_numpy(count), torch.from_numpy(logit))
np.testing.assert_allclose(eager, expected, atol=1e-4)

stock = run(by_hand)
for place in (48, 16, 4):
    print(f"logit {logit[place]:5}: SciPy {expected[place]:8.3f}, stock {stock[place]:8.3f}")
assert np.abs(stock - expected).max() > 1

# %%
# The exported model is right where the count is likely, and wrong where it is rare. The series is
# not the cause. ONNX Runtime's ``Sigmoid`` has an absolute error of about 1e-7, so a probability
# near 1e-7 has no correct digits, and the logarithm makes that visible. To fix it by hand, you
# would also replace ``sigmoid(x).log()`` with ``-softplus(-x)``.
#
# Export it with opferry
# ----------------------
# :func:`opferry.export` supports ``torch.lgamma``. It also sees that these sigmoids feed a
# logarithm, and computes them with ``Exp``, which keeps small values accurate. Any other sigmoid
# remains a single ``Sigmoid`` node.
program = opferry.export(LogLikelihood(torch.lgamma).eval(), example, **options)
ours = run(program)
np.testing.assert_allclose(ours, expected, rtol=1e-6, atol=1e-6)
print(f"Largest difference from SciPy: {np.abs(ours - expected).max():.1e}")

# %%
# That error is the float32 rounding of a score near -70. In the plot, the stock export leaves
# SciPy's line as the logit falls, and where its markers are missing it returned minus infinity.
gallery.compare(
    expected,
    {"opferry": ours, "stock, with Stirling's series": stock},
    title="The log probability of a count of three",
    x=logit,
    xlabel="logit",
    ylabel="log probability",
    reference="SciPy",
)
plt.show()

# %%
# Next steps
# ----------
# - :doc:`/lowerings` lists the special functions and their accuracy.
# - To find the operator behind a wrong result, read
#   :ref:`sphx_glr_auto_export_plot_wrong_numbers.py`.
# - To export a formula of your own without editing the model, read
#   :ref:`sphx_glr_auto_export_plot_own_lowering.py`.
