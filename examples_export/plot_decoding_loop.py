"""
Export a whole decoding loop to one ONNX file
=============================================

A sequence-to-sequence model produces one token at a time, until every row has ended. The usual way
to deploy it is to export a single step, and to write the loop again in the language of the server.
This tutorial exports the loop too, so that one call of ONNX Runtime returns the finished sequences.
"""

# %%
# The model
# ---------
# This small recurrent model decodes greedily. It keeps the tokens in a Python list that grows,
# and it leaves the loop with ``break``. Token 0 ends a sequence.

import matplotlib.pyplot as plt
import numpy as np
import onnxruntime
import torch

import opferry
from opferry import gallery

VOCABULARY, WIDTH, LIMIT = 8, 16, 30


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.mix = torch.nn.Linear(WIDTH, WIDTH)
        self.head = torch.nn.Linear(WIDTH, VOCABULARY)

    def forward(self, source):
        state = self.embed(source).sum(1)
        token = torch.ones_like(source[:, 0])
        ended, tokens = token == 0, []
        while len(tokens) < LIMIT:
            state = torch.sin(4 * self.mix(state).tanh() + self.embed(token))
            token = self.head(state).argmax(-1).masked_fill(ended, 0)
            tokens.append(token)
            ended = ended | (token == 0)
            if ended.all():
                break
        return torch.stack(tokens, 1)


torch.manual_seed(0)
model = Decoder().eval()
example, shapes = (torch.randint(VOCABULARY, (2, 5)),), ({0: "batch", 1: "length"},)

with gallery.expect_error("Could not guard on data-dependent expression"):
    torch.export.export(model, example)

# %%
# The stock exporter stops at ``if ended.all()``, since it cannot know when the rows end.
#
# Export the loop
# ---------------
# :func:`opferry.export` needs no change to the model. The list becomes a tensor that grows by one
# row in each pass, and ``break`` becomes part of the condition of a ``Loop`` node.

program = opferry.export(model, example, dynamic_shapes=shapes)
print("Loop nodes in the file:", sum(node.op_type == "Loop" for node in program.model.graph))

session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
source = np.random.default_rng(0).integers(VOCABULARY, size=(6, 9))
for batch in (source[1:2], source[3:], source):
    (tokens,) = session.run(None, {"source": batch})
    print(f"A batch of {len(batch)} is decoded in {tokens.shape[1]} steps.")

# %%
# The number of steps depends on the data: the loop runs until the longest row has ended.
#
# Compare with NumPy
# ------------------
# Here is the same decoder in NumPy, written for one row at a time.

weights = {name: value.double().numpy() for name, value in model.state_dict().items()}


def decode(row):
    state, found = weights["embed.weight"][row].sum(0), [1]
    while found[-1] != 0 and len(found) <= LIMIT:
        mixed = np.tanh(weights["mix.weight"] @ state + weights["mix.bias"])
        state = np.sin(4 * mixed + weights["embed.weight"][found[-1]])
        found.append(np.argmax(weights["head.weight"] @ state + weights["head.bias"]))
    return found[1:]


expected = np.zeros_like(tokens)
for place, row in enumerate(map(decode, source)):
    expected[place, : len(row)] = row
np.testing.assert_array_equal(tokens, expected)

figure, axes = plt.subplots(2, sharex=True, figsize=(8, 4.5), layout="constrained")
for panel, (name, values) in zip(
    axes, {"NumPy": expected, "ONNX Runtime": tokens}.items(), strict=True
):
    image = panel.imshow(np.ma.masked_equal(values, 0), vmin=1, vmax=VOCABULARY - 1, aspect="auto")
    panel.set(title=name, ylabel="row")
axes[1].set_xlabel("step")
figure.colorbar(image, ax=axes, label="token")
plt.show()

# %%
# Each row is one decoded sequence, and it is blank after its end. The two panels are the same, as
# no token differs.
#
# Next steps
# ----------
# - For a transformer that reuses its keys and values, read
#   :ref:`sphx_glr_auto_export_plot_key_value_cache.py`.
# - :doc:`/control_flow` lists what a loop may do, and what is refused.
