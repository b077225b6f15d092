"""
Replace Abs with a Python kernel in the evaluator
=================================================

A *kernel* is the code that computes one node of an ONNX graph. You can replace a built-in kernel
with your own function, to try another algorithm or to see the values that reach an operator. A
correct replacement gives the same numbers as the original, so this tutorial also counts the calls
to prove that yours ran.

It uses :class:`opferry.Evaluator`, which runs the whole model in Python on top of
``onnx.reference`` and is meant for debugging. Two other tutorials replace ``Abs`` inside ONNX
Runtime, where the rest of the model keeps its speed. :ref:`sphx_glr_auto_ort_plot_python_kernel.py`
does it with a Python function, and :ref:`sphx_glr_auto_ort_plot_cpp_kernel.py` does it with a
compiled library that needs no Python.
"""

# %%
# A model with one node
# ---------------------
# Every kernel has a name of the form ``<library>:<device>:<domain>:<op_type>``. The standard
# operators are in the domain ``ai.onnx``, which you can also write as an empty string.
import matplotlib.pyplot as plt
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
print("Built-in kernel:", built_in)


# %%
# Replace the kernel
# ------------------
# A kernel is a function that takes the node and one NumPy array for each input, and returns an
# array.
def my_abs(node, x):
    return np.where(x < 0, -x, x)


evaluator = opferry.Evaluator(model)
evaluator.register_custom_kernel("", "Abs", my_abs)
mine = evaluator.kernel_name("", "Abs")
(y,) = evaluator.run(None, {"x": x})
print("Kernel calls:", dict(evaluator.kernel_calls))

assert mine != built_in
assert evaluator.kernel_calls == {mine: 1}
np.testing.assert_array_equal(y, np.abs(x))

# %%
# The name now starts with ``python``. Our kernel was called exactly once, and the built-in one was
# not called. The plot shows that the result equals NumPy's.
gallery.compare(np.abs(x), {mine: y}, x=x, xlabel="x", ylabel="|x|", title="Abs, replaced")
plt.show()

# %%
# Nodes inside loops and functions
# --------------------------------
# Real models have nodes inside ``If``, ``Loop``, ``Scan`` and model-local functions. The next model
# computes ``Abs`` four times, once in a function and three times in a loop.
#
# ``onnx.reference`` also accepts replacements, as classes in its ``new_ops`` argument. We first
# count how often it uses ours.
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
# It silently kept the built-in kernel inside the function. opferry's evaluator uses your kernel at
# every depth, so it counts all four calls. This time we pass the kernel to the constructor.
deep = opferry.Evaluator(nested, kernels={("", "Abs"): my_abs})
(folded,) = deep.run(None, {"x": x})
for name, calls in deep.kernel_calls.items():
    print(f"Calls of {name}: {calls}")

assert deep.kernel_calls[mine] == 4 and deep.kernel_calls[built_in] == 0
np.testing.assert_array_equal(folded, abs(abs(abs(abs(x) - 1) - 1) - 1))

# %%
# Add and remove a kernel between runs
# ------------------------------------
# A kernel belongs to one evaluator, and takes effect from the next run. Here the first and third
# runs use the built-in kernel, and the second uses ours. The evaluator that we made earlier is not
# affected.
other = opferry.Evaluator(model)
other.run(None, {"x": x})
other.register_custom_kernel("", "Abs", my_abs)
other.run(None, {"x": x})
other.unregister_custom_kernel("", "Abs")
other.run(None, {"x": x})
print("Kernel calls:", dict(other.kernel_calls))

assert other.kernel_calls == {built_in: 2, mine: 1}
assert evaluator.kernel_name("", "Abs") == mine

# %%
# Next steps
# ----------
# - To write an operator that ONNX does not have, read
#   :ref:`sphx_glr_auto_runtime_plot_kernel_tour.py`.
# - :doc:`/kernels` lists all the rules that a kernel must follow.
