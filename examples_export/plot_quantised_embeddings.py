"""
Quantise a sentence embedding model and keep its accuracy
=========================================================

Quantising to int8 makes a model smaller and faster, but a few layers usually lose far more accuracy
than the rest. This tutorial exports all-MiniLM-L6-v2, quantises it with ONNX Runtime, and uses
:func:`opferry.verify` to find the layers that should stay in float32. It downloads that model
(91 MB, Apache 2.0 licence) from Hugging Face the first time that it runs.
"""

# %%
# Export the model
# ----------------
# A sentence's vector is the mean of its tokens' vectors, scaled to length 1. The wrapper
# adds that step, so that it becomes part of the file.

import functools
import logging
import tempfile
from pathlib import Path

# sphinx_gallery_parallel = False
# sphinx_gallery_thumbnail_number = 2
import matplotlib.pyplot as plt
import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.float16 import convert_float_to_float16

import opferry
from opferry import gallery

NAME = "sentence-transformers/all-MiniLM-L6-v2"
transformers.logging.disable_progress_bar()
try:
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    bert = transformers.AutoModel.from_pretrained(NAME)
except OSError as error:
    raise OSError(f"Cannot download {NAME}. Is huggingface.co reachable?") from error


class Embedder(torch.nn.Module):
    def __init__(self, bert):
        super().__init__()
        self.bert = bert

    def forward(self, input_ids, attention_mask):
        tokens = self.bert(input_ids, attention_mask).last_hidden_state
        total = (tokens * attention_mask[..., None]).sum(1)
        return total / total.square().sum(1, keepdim=True).sqrt()


def tokenise(text):
    batch = tokenizer(text.split(" | "), padding=True, return_tensors="pt")
    return batch["input_ids"], batch["attention_mask"]


inputs = tokenise(
    "How do I reset my password? | The train to Vienna was late again. | "
    "Add two eggs and stir well. | Interest rates rose by half a point. | "
    "The battery lasts about ten hours. | My laptop will not start. | "
    "The bridge is closed until spring. | Who wrote this poem? | "
    "Bees carry pollen from flower to flower. | The jury reached no verdict. | "
    "Rain is expected on Tuesday. | She scored in the last minute. | "
    "Take one tablet after each meal. | The function returns a list of strings. | "
    "Our flight leaves from gate 12. | Where can I park near the station?"
)
model, folder = Embedder(bert).eval(), tempfile.TemporaryDirectory()
original, sizes = Path(folder.name, "float32.onnx"), {0: "batch", 1: "length"}
opferry.export(
    model,
    inputs,
    original,
    dynamic_shapes=(sizes, sizes),
    output_names=["vectors"],
    external_data=False,
)

# %%
# Quantise it
# -----------
# The measure of accuracy is the cosine between a sentence's vector from the file and its vector
# from PyTorch, taken at the worst of the 16 sentences. The first try uses ONNX Runtime's defaults.
# The second gives each output channel its own scale, leaves the embedding tables alone, and uses
# seven bits for the weights, since products of eight bits can overflow on x86 processors.

logging.getLogger().setLevel(logging.ERROR)  # The quantiser repeats a general hint.
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
calls, cosines = {}, {}


def embed(session, input_ids, attention_mask):
    feeds = {"input_ids": input_ids.numpy(), "attention_mask": attention_mask.numpy()}
    return session.run(None, feeds)[0]


def worst_cosine(session, batch):
    expected = model(*batch).detach().numpy()
    return np.sum(embed(session, *batch) * expected, axis=1).min()


def measure(label, path):
    session = onnxruntime.InferenceSession(path, options)
    calls[label] = functools.partial(embed, session, *inputs)
    cosines[label] = worst_cosine(session, inputs)
    size = path.stat().st_size / 1e6
    print(f"{label}: {size:.0f} MB, worst cosine {cosines[label]:.4f}")
    return session


measure("float32", original)
small = Path(folder.name, "int8.onnx")
quantize_dynamic(original, small)
measure("int8, defaults", small)
settings = {
    "per_channel": True,
    "reduce_range": True,
    "op_types_to_quantize": ["MatMul"],
}
quantize_dynamic(original, small, **settings)
measure("int8, per channel", small)
assert cosines["float32"] > 0.99999

# %%
# Find the layers that lose the accuracy
# --------------------------------------
# Give ``verify`` the float32 file as the reference. It runs both files one node at a time, and
# reports a step for each value that they share. A step's ``error`` includes what it inherits. Its
# ``own_error`` is what remains when the float32 layer gets the same inputs as the int8 layer.

report = opferry.verify(original, small, inputs)
print(report)
gallery.plot_errors(report, title="Where int8 loses the accuracy of all-MiniLM-L6-v2")

# %%
# The second feed-forward layer of the early blocks stands out. The total error rises there, and
# every later layer inherits it, so the total error alone would point at the wrong layers.
#
# Keep those layers in float32
# ----------------------------
# A step's ``node`` is the name that ``nodes_to_exclude`` needs. Here the four worst of the model's
# 36 linear layers stay in float32. Sentences that played no part in the choice confirm the result.

worst = sorted(report.steps, key=lambda step: step.own_error, reverse=True)[:4]
print(*(step.module for step in worst), sep="\n")
mixed, kept = Path(folder.name, "mixed.onnx"), [step.node for step in worst]
quantize_dynamic(original, mixed, nodes_to_exclude=kept, **settings)
session = measure("int8, four layers in float32", mixed)

unseen = tokenise(
    "I would like to cancel my order. | Jupiter has dozens of moons. | "
    "The soup needs more salt. | He plays the cello in an orchestra. | "
    "Is the museum open on Mondays? | The server ran out of memory."
)
print(f"On other sentences: worst cosine {worst_cosine(session, unseen):.4f}")
assert min(worst_cosine(session, batch) for batch in (inputs, unseen)) >= 0.99

# %%
# The result holds only for inputs like those that you tried. A phrase of two words has few tokens
# to average over, and can be further off. If your users send such phrases, include them in the
# inputs, and keep more layers in float32.

print(f"A short phrase: cosine {worst_cosine(session, tokenise('Thank you!')):.4f}")

# %%
# Weigh accuracy against speed
# ----------------------------

seconds = gallery.time_calls(calls, seconds=3)
figure, axes = plt.subplots(figsize=(7, 4.9), layout="constrained")
for label, marker in zip(calls, "os^D", strict=True):
    speed = seconds["float32"] / seconds[label]
    axes.plot(speed, cosines[label], marker, markersize=9, label=label)
axes.axhline(0.99, color="0.55", linestyle="--", label="the target, 0.99")
axes.set(xlabel="speed relative to float32", ylabel="worst cosine with PyTorch")
axes.set_title("16 sentences on one thread")
axes.legend()
plt.show()

# %%
# The file with four layers in float32 is above the target, and keeps most of the gain in speed. The
# size of that gain depends on the processor.
#
# The same for float16
# --------------------
# On a GPU, float16 is the usual choice. Its risk is a value beyond 65,504, which becomes infinite.
# The report would then name the first node that overflows, which you pass to the converter in
# ``node_block_list``. This model has no such node, so its vectors hardly move.

half = convert_float_to_float16(onnx.load(original), keep_io_types=True)
checked = opferry.verify(original, half, unseen, rtol=1e-2, atol=1e-3)
print(checked)
assert checked.ok and max(step.own_error for step in checked.steps) < 1e-2

# %%
# Next steps
# ----------
# - :doc:`/shipping` explains the report, and covers static quantisation and fused files.
# - :doc:`/runtimes` shows which tools and runtimes accept an exported file.
# - :ref:`sphx_glr_auto_export_plot_image_classifier.py` ships a model with its preprocessing.
