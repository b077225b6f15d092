"""
My index_add gives different numbers on every run
=================================================

Every graph network adds messages into nodes, and many of them share a target. The model exports
without a warning and passes a small test. In production, on several threads, part of each sum is
missing, and never the same part. This tutorial shows the race and two ways to remove it.
"""

# %%
# The model
# ---------
# 40,000 messages go to 50 nodes. They are small whole numbers, so a sum is exact in any order, and
# rounding cannot explain a difference.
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
sizes = {"dynamic_shapes": ({0: torch.export.Dim.DYNAMIC}, {0: torch.export.Dim.DYNAMIC})}
stock = torch.onnx.export(SumMessages().eval(), example, verbose=False, **sizes)

# %%
# Right on one thread, wrong on two
# ---------------------------------
# We run the same file ten times on the same input, and count the wrong cells of each result.


def ten_runs(program, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    results = [session.run(None, {"messages": messages, "target": target})[0] for _ in range(10)]
    wrong = [int((result != expected).sum()) for result in results]
    print(f"{threads} thread(s), wrong cells of {expected.size}: {wrong}")
    return results[np.argmax(wrong)]


np.testing.assert_array_equal(ten_runs(stock, threads=1), expected)
raced = ten_runs(stock, threads=2)

# %%
# ``index_add`` has become a ``ScatterND`` node with ``reduction="add"``. ONNX Runtime shares that
# node's rows among its threads, and takes no lock. Two threads read one cell, each adds its own
# message, and the second write erases the first. The counts depend on timing: where the two
# threads never run at the same moment, as on one core, they are all 0.
#
# The fix by hand
# ---------------
# ``scatter_add`` becomes ``ScatterElements``, which runs on one thread. It needs an index for
# every element, so we expand the targets along the features.


class SumMessagesByScatter(torch.nn.Module):
    def forward(self, messages, target):
        index = target[:, None].expand_as(messages)
        return messages.new_zeros(NODES, FEATURES).scatter_add(0, index, messages)


by_hand = torch.onnx.export(SumMessagesByScatter().eval(), example, verbose=False, **sizes)
np.testing.assert_array_equal(ten_runs(by_hand, threads=2), expected)

# %%
# The same with opferry
# ---------------------
# :func:`opferry.export` leaves no ``ScatterND`` with a reduction in a file, so the model needs no
# edit. That also covers ``index_put(accumulate=True)``, and calls deep inside a library.
program = opferry.export(SumMessages().eval(), example, **sizes)
summed = ten_runs(program, threads=2)
np.testing.assert_array_equal(summed, expected)

gallery.draw_graphs({"torch.onnx.export": stock, "opferry.export": program}, title="index_add")

# %%
# Each point is the total that one node received, in the worst of the ten runs. A race can only
# lose messages, so the stock file's totals are never too large.

# sphinx_gallery_thumbnail_number = 2
gallery.compare(
    expected.sum(axis=1),
    {"torch.onnx.export": raced.sum(axis=1), "opferry.export": summed.sum(axis=1)},
    title="Messages summed on two threads",
    xlabel="node",
    ylabel="total received",
)

# %%
# Next
# ----
# - ``ScatterElements`` is right, but slow. :ref:`sphx_glr_auto_ort_plot_fast_graph_network.py`
#   replaces it with a native kernel.
# - :ref:`sphx_glr_auto_export_plot_torch_scatter.py` exports a model that uses torch-scatter.
# - :ref:`sphx_glr_auto_export_plot_wrong_numbers.py` finds which operator of a model is wrong.
