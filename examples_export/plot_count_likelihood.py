"""
Score counts with a likelihood: lgamma and small probabilities
==============================================================

A model of counts, such as visits in an hour or reads of a gene, scores an observation by its log
probability. That needs ``lgamma``, which the stock exporter refuses. Once that is out of the way
the export succeeds, and gives wrong scores to the rare events that one is looking for.
"""

# %%
# The model
# ---------
# The negative binomial distribution: the number of successes before a given number of failures,
# where a network predicts the logit of a success.
import math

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
# By hand: Stirling's series
# --------------------------
# The series is accurate for a large argument, so we move the argument up by four and divide those
# factors out again. This serves for positive arguments in float32, and the stock exporter takes it.


def stirling(x):
    z = x + 4
    series = (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + 1 / (12 * z) - 1 / (360 * z**3)
    return series - (x * (x + 1) * (x + 2) * (x + 3)).log()


by_hand = torch.onnx.export(LogLikelihood(stirling).eval(), example, **options)

# %%
# We score a count of three under logits from -24 to 4. The scores agree with SciPy where the count
# is likely, and drift off where it is not, although PyTorch computes the same formula well.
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
# The series is not to blame. ONNX Runtime's ``Sigmoid`` is accurate to about 1e-7 in absolute
# terms, which is all of a probability of 1e-7, and the logarithm brings that error to light. By
# hand, one would now replace ``sigmoid(x).log()`` with ``-softplus(-x)``.
#
# With opferry
# ------------
# :func:`opferry.export` takes ``torch.lgamma`` as it is. It also sees that these sigmoids reach a
# logarithm, and writes them with ``Exp``, which keeps small values. Other sigmoids stay one node.
program = opferry.export(LogLikelihood(torch.lgamma).eval(), example, **options)
ours = run(program)
np.testing.assert_allclose(ours, expected, rtol=1e-6, atol=1e-6)
print(f"largest error: {np.abs(ours - expected).max():.1e}")

# %%
# That error is the rounding of a float32 near -70. Where the stock export has no marker, its score
# is minus infinity.
gallery.compare(
    expected,
    {"opferry": ours, "stock, with Stirling's series": stock},
    title="The log probability of a count of three",
    x=logit,
    xlabel="logit",
    ylabel="log probability",
    reference="SciPy",
)

# %%
# Next
# ----
# - :doc:`/lowerings` lists the special functions and their accuracy.
# - :ref:`sphx_glr_auto_export_plot_wrong_numbers.py` finds the operator behind a wrong result.
# - :ref:`sphx_glr_auto_export_plot_own_lowering.py` turns a formula of your own into a lowering.
