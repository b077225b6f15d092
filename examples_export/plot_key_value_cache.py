"""
Export a language model with its key-value cache
================================================

A language model keeps the keys and values of past tokens, so that each new token costs one short
step. An ONNX file has no memory, so the cache goes in as inputs and comes back as outputs. This
tutorial exports one file that serves both for the prompt and for every later step.
"""

# %%
# The model
# ---------
# It has one attention layer and random weights. Like many models for long texts, it remembers only
# a window of tokens: once the cache is longer than that, the oldest entries are dropped.

import warnings

import matplotlib.pyplot as plt
import numpy as np
import onnxruntime
import torch
from torch.nn import functional

import opferry

HEADS, WIDTH, WINDOW = 2, 8, 12


class Step(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(50, HEADS * WIDTH)
        self.project = torch.nn.Linear(HEADS * WIDTH, 3 * HEADS * WIDTH)
        self.head = torch.nn.Linear(HEADS * WIDTH, 50)

    def forward(self, tokens, keys, values):
        x = self.embedding(tokens)
        query, key, value = self.project(x).unflatten(2, (3, HEADS, WIDTH)).permute(2, 0, 3, 1, 4)
        places = torch.arange(keys.shape[2] + tokens.shape[1])
        visible = places <= places[keys.shape[2] :, None]
        keys, values = torch.cat([keys, key], 2), torch.cat([values, value], 2)
        mixed = functional.scaled_dot_product_attention(query, keys, values, visible)
        if keys.shape[2] > WINDOW:
            keys, values = keys[:, :, -WINDOW:], values[:, :, -WINDOW:]
        return self.head(x + mixed.transpose(1, 2).flatten(2))[:, -1], keys, values


torch.manual_seed(0)
model = Step().eval()

# %%
# Name the dynamic axes
# ---------------------
# The batch, the number of new tokens and the length of the cache all vary. Give the example a few
# new tokens and a cache that is not empty, and give the same name to axes of the same length.

example = (torch.randint(50, (2, 3)), *(torch.randn(2, HEADS, 5, WIDTH) for _ in range(2)))
cache_axes = {0: "batch", 2: "past"}
options = {
    "input_names": ["tokens", "keys", "values"],
    "output_names": ["logits", "next_keys", "next_values"],
    "dynamic_shapes": ({0: "batch", 1: "new"}, cache_axes, cache_axes),
}
ours = opferry.export(model, example, **options)

# For comparison. Its warnings are about axis names and deprecations, not about the result.
with warnings.catch_warnings(action="ignore"):
    stock = torch.onnx.export(model, example, verbose=False, **options)

# %%
# Generate text
# -------------
# The first call takes the whole prompt and a cache of length zero. Each later call takes the one
# token that was just chosen, and the cache that the call before it returned.


def generate(step, prompt, count):
    tokens, history = prompt, []
    keys = values = np.zeros((len(prompt), HEADS, 0, WIDTH), np.float32)
    for _ in range(count):
        logits, keys, values = step(tokens=tokens, keys=keys, values=values)
        tokens = logits.argmax(1)[:, None]
        history.append(logits)
    return np.stack(history), keys.shape[2]


def in_pytorch(**inputs):
    with torch.no_grad():
        return [each.numpy() for each in model(*map(torch.from_numpy, inputs.values()))]


def in_onnx_runtime(program):
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    return lambda **inputs: session.run(None, inputs)


prompt = np.array([[7, 21, 3, 40]])
expected, _ = generate(in_pytorch, prompt, 24)
errors = {}
for label, program in {"torch.onnx.export": stock, "opferry.export": ours}.items():
    logits, length = generate(in_onnx_runtime(program), prompt, 24)
    errors[label] = np.abs(logits - expected).max((1, 2))
    print(f"{label}: largest error {errors[label].max():.1e}, final cache of {length} tokens")
assert errors["opferry.export"].max() < 1e-5 and errors["torch.onnx.export"].max() > 1e-2

# %%
# Neither export raised an error, but the stock file is wrong. The example's cache was shorter than
# the window, so the stock exporter recorded only that side of the ``if``, and its cache grows for
# ever. opferry's file holds both sides.

_, axes = plt.subplots(figsize=(7, 4.4), layout="constrained")
seen = prompt.shape[1] + np.arange(24)
for (label, error), marker in zip(errors.items(), "xo", strict=True):
    axes.semilogy(seen, np.maximum(error, 1e-8), marker=marker, fillstyle="none", label=label)
axes.axvline(WINDOW + 1.5, color="0.55", linestyle=":", label="the first token leaves the window")
axes.set(title="Error of the logits against PyTorch", xlabel="tokens seen", ylabel="largest error")
axes.legend()
plt.show()

# %%
# The two files agree with PyTorch to rounding until the window is full. A short test of the stock
# file would have passed.
#
# With transformers
# -----------------
# A model of transformers keeps its cache in an object. Export a module that builds the object from
# tensors, and returns its tensors afterwards. For a Llama with one layer, its ``forward`` is this::
#
#    def forward(self, tokens, mask, keys, values):
#        cache = transformers.DynamicCache(config=self.llama.config)
#        cache.update(keys, values, 0)
#        logits = self.llama(tokens, attention_mask=mask, past_key_values=cache).logits
#        return logits, cache.layers[0].keys, cache.layers[0].values
#
# Next steps
# ----------
# - :doc:`/models` lists the language models that are known to export.
# - :ref:`sphx_glr_auto_export_plot_control_flow.py` explains how a branch gets into the file.
