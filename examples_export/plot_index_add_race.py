"""
index_add gives different numbers on every run
==============================================

Graph neural networks add up messages with ``index_add``, and many messages go to the same node.
Such a model exports without a warning and passes a small test. But when ONNX Runtime runs it on
several threads, a different part of each sum can be lost on every run. This tutorial shows that
race condition, and two ways to remove it.
"""

# %%
# The model
# ---------
# The model adds 40,000 messages into 50 nodes. The messages are small whole numbers, so their sum
# is exact in any order, and rounding cannot explain a difference.

# sphinx_gallery_parallel = False
import matplotlib.pyplot as plt
import numpy as np
import onnxruntime
import torch

import opferry
from opferry import gallery

NODES, FEATURES = 50, 64


class SumMessages(torch.nn.Module):
    def forward(self, messages, target):
        return messages.new_zeros(NODES, FEATURES).index_add(0, target, messages)


rng = np.random.default_rng(0)
messages = rng.integers(0, 10, (40_000, FEATURES)).astype(np.float32)
target = rng.integers(0, NODES, 40_000)
expected = np.stack([messages[target == node].sum(axis=0) for node in range(NODES)])

example = torch.from_numpy(messages[:8]), torch.from_numpy(target[:8])
rows = {0: torch.export.Dim.DYNAMIC}
settings = {"dynamic_shapes": (rows, rows), "output_names": ["sums"], "verbose": False}
stock = torch.onnx.export(SumMessages().eval(), example, **settings)

# %%
# The result is right on one thread, and can be wrong on two
# ----------------------------------------------------------
# We run the same file 100 times on the same input, and count the runs that give a wrong result.


def worst_run(name, program, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    results = [session.run(None, {"messages": messages, "target": target})[0] for _ in range(100)]
    wrong = [int((result != expected).sum()) for result in results]
    print(f"{name}, threads={threads}: {np.count_nonzero(wrong)} of 100 runs are wrong.")
    if any(wrong):
        print(f"In the worst run, {max(wrong)} of {expected.size} elements are wrong.")
    return results[np.argmax(wrong)]


np.testing.assert_array_equal(worst_run("stock export", stock, threads=1), expected)
raced = worst_run("stock export", stock, threads=2)
met_the_race = (raced != expected).any()
if not met_the_race:
    print("This run did not meet the race, which needs two cores that are free at once.")

# %%
# The stock exporter turned ``index_add`` into a ``ScatterND`` node with ``reduction="add"``. ONNX
# Runtime divides that node's rows among its threads without a lock. When two threads read the same
# element and each adds its own message, the second write erases the first. The counts above depend
# on timing. If the two threads never run at the same moment, as on a busy machine, no run is wrong.
#
# A fix by hand: use scatter_add
# ------------------------------
# ``scatter_add`` exports as ``ScatterElements``, which ONNX Runtime runs on one thread. It needs an
# index for every element, so we repeat the targets along the feature dimension.


class SumMessagesByScatter(torch.nn.Module):
    def forward(self, messages, target):
        index = target[:, None].expand_as(messages)
        return messages.new_zeros(NODES, FEATURES).scatter_add(0, index, messages)


by_hand = torch.onnx.export(SumMessagesByScatter().eval(), example, **settings)
np.testing.assert_array_equal(worst_run("scatter_add", by_hand, threads=2), expected)

# %%
# Export it with opferry
# ----------------------
# :func:`opferry.export` never writes a ``ScatterND`` with a reduction, so you do not have to edit
# the model. That also fixes ``index_put(accumulate=True)``, and calls inside a library that you
# cannot edit.
program = opferry.export(SumMessages().eval(), example, **settings)
summed = worst_run("opferry", program, threads=2)
np.testing.assert_array_equal(summed, expected)

gallery.draw_graphs({"torch.onnx.export": stock, "opferry.export": program}, title="index_add")

# %%
# opferry's graph adds with ``ScatterElements``. The other nodes refuse a negative index, and pad
# the result while it is computed, which OpenCV needs.
#
# Both fixes are exact in all 100 runs. The next plot shows the total that each node received in the
# worst run of each file. A race can only lose messages, so the stock file's totals lie on or below
# NumPy's line. The title says whether this build of the page met the race.

# sphinx_gallery_thumbnail_number = 2
gallery.compare(
    expected.sum(axis=1),
    {"torch.onnx.export": raced.sum(axis=1), "opferry.export": summed.sum(axis=1)},
    title="Two threads lost messages" if met_the_race else "This run did not meet the race",
    xlabel="node",
    ylabel="total received",
)
plt.show()

# %%
# Next steps
# ----------
# - ``ScatterElements`` is correct, but slow. To replace it with a native kernel, read
#   :ref:`sphx_glr_auto_ort_plot_fast_graph_network.py`.
# - If your model uses torch-scatter, read :ref:`sphx_glr_auto_export_plot_torch_scatter.py`.
# - To find which operator of a model is wrong, read
#   :ref:`sphx_glr_auto_export_plot_wrong_numbers.py`.
