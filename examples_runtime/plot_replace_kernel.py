"""
Replace a built-in kernel, and prove that yours ran
===================================================

A *kernel* is the code that computes one node of an ONNX graph. To try another algorithm, or to
see the values that reach an operator, you put a function of your own in its place.

A correct replacement gives the same numbers as the original, so the numbers cannot tell you
whether it ran. :class:`opferry.Evaluator`, which is built on ``onnx.reference``, names each kernel
and counts its calls.
"""

# %%
# A model of one node
# -------------------
# A kernel's name reads ``<library>:<device>:<domain>:<op_type>``. The empty domain is that of the
# standard operators, ``ai.onnx``.
import numpy as np
import onnx.parser

import opferry
from opferry import gallery

model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 20]>
    absolute (float[N] x) => (float[N] y) { y = Abs(x) }
""")
x = np.linspace(-3, 3, 25, dtype=np.float32)

built_in = opferry.Evaluator(model).kernel_name("", "Abs")
print(built_in)


# %%
# Put a function in its place
# ---------------------------
# A kernel takes the node and one array for each input, and returns an array.
def my_abs(node, x):
    return np.where(x < 0, -x, x)


evaluator = opferry.Evaluator(model)
evaluator.register_custom_kernel("", "Abs", my_abs)
mine = evaluator.kernel_name("", "Abs")
(y,) = evaluator.run(None, {"x": x})
print(dict(evaluator.kernel_calls))

assert mine != built_in
assert evaluator.kernel_calls == {mine: 1}
np.testing.assert_array_equal(y, np.abs(x))

# %%
# The name has changed, that kernel was called exactly once, and no other was called at all.
gallery.compare(np.abs(x), {mine: y}, x=x, xlabel="x", ylabel="|x|", title="Abs, replaced")

# %%
# Where a replacement gets lost
# -----------------------------
# Real models keep nodes inside ``If``, ``Loop``, ``Scan`` and model-local functions. This one
# computes ``Abs`` four times: once in a function, and three times in a loop.
#
# ``onnx.reference`` takes replacements too, as classes in ``new_ops``. Count how often it uses one.
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

nested = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 20, "local": 1]>
    fold (float[N] x) => (float[N] y) <int64 trips = {3}, bool yes = {1}, float one = {1}> {
        start = local.Magnitude(x)
        y = Loop(trips, yes, start) <body = step (int64 i, bool go, float[N] a)
                                                 => (bool again, float[N] b) {
            again = Identity(go)
            shifted = Sub(a, one)
            b = Abs(shifted)
        }>
    }
    <domain: "local", opset_import: ["": 20]>
    Magnitude (a) => (b) { b = Abs(a) }
""")
seen = []


class Abs(OpRun):
    def _run(self, x):
        seen.append(x)
        return (np.abs(x),)


ReferenceEvaluator(nested, new_ops=[Abs]).run(None, {"x": x})
print(f"onnx.reference used the replacement {len(seen)} times out of 4")
assert len(seen) == 3

# %%
# It kept the built-in kernel inside the function, and nothing said so. Our evaluator uses yours
# at every depth. Kernels can also be given to the constructor.
deep = opferry.Evaluator(nested, kernels={("", "Abs"): my_abs})
(folded,) = deep.run(None, {"x": x})
for name, calls in deep.kernel_calls.items():
    print(f"{calls} x {name}")

assert deep.kernel_calls[mine] == 4 and deep.kernel_calls[built_in] == 0
np.testing.assert_array_equal(folded, abs(abs(abs(abs(x) - 1) - 1) - 1))

# %%
# Add and remove it between runs
# ------------------------------
# A kernel belongs to one evaluator, and applies from the next run on. Here the built-in runs
# first and last, and ours in between. The evaluator from above keeps its own.
other = opferry.Evaluator(model)
other.run(None, {"x": x})
other.register_custom_kernel("", "Abs", my_abs)
other.run(None, {"x": x})
other.unregister_custom_kernel("", "Abs")
other.run(None, {"x": x})
print(dict(other.kernel_calls))

assert other.kernel_calls == {built_in: 2, mine: 1}
assert evaluator.kernel_name("", "Abs") == mine

# %%
# Next
# ----
# - :ref:`sphx_glr_auto_runtime_plot_kernel_tour.py` writes an operator that ONNX does not have.
# - :ref:`sphx_glr_auto_ort_plot_python_kernel.py` makes the same replacement in ONNX Runtime.
# - :doc:`/kernels` states what a kernel may and may not do.
