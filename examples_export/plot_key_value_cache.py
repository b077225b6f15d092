"""
Generate text with a language model and its KV cache
====================================================

A language model keeps the keys and values of past tokens, so that each new token costs one short
step. An ONNX file has no memory, so this key-value cache goes in as inputs and comes back as
outputs. This tutorial exports DistilGPT2 twice: as one step with its own cache, and then with all
of ``generate`` in the file. The first time that it runs, it downloads the model (353 MB, Apache 2.0
licence) from Hugging Face.
"""

# %%
# The model
# ---------
# Llama, Mistral, T5 and the other models of transformers export in the same way.

import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import onnxruntime
import torch
import transformers

import opferry
from opferry import gallery

NAME = "distilbert/distilgpt2"
transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()
try:
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")
except OSError as error:
    raise OSError(f"Cannot download {NAME}. Is huggingface.co reachable?") from error
tokenizer.pad_token = tokenizer.eos_token


def tokenise(*texts):
    batch = tokenizer(list(texts), padding=True, return_tensors="pt")
    return batch["input_ids"], batch["attention_mask"]


def session_of(program):
    with tempfile.TemporaryDirectory() as folder:
        program.save(Path(folder, "model.onnx"))
        return onnxruntime.InferenceSession(Path(folder, "model.onnx"))


# %%
# One file for the prompt and for every later step
# ------------------------------------------------
# Pass the model's own cache object, with no wrapper. The example needs a cache that is not empty,
# a few new tokens, and a mask that covers both. The batch and the length of the cache are dynamic
# without being named.

tokens, mask = tokenise("The ferry leaves the harbour at nine", "It rains")
with torch.no_grad():
    cache = model(tokens[:, :-2], attention_mask=mask[:, :-2]).cache

program = opferry.export(
    model,
    kwargs={"input_ids": tokens[:, -2:], "attention_mask": mask, "cache": cache},
    dynamic_shapes={"input_ids": {0: "batch", 1: "new"}, "attention_mask": {0: "batch", 1: "all"}},
)
step = session_of(program)
output_names = [each.name for each in step.get_outputs()]
print("Inputs: ", *(each.name for each in step.get_inputs()[:4]), "...")
print("Outputs:", *output_names[:3], "...")

# %%
# The first run takes the whole prompt and a cache of length zero. Each later run takes the token
# that was just chosen, and the outputs ``present.*`` of the run before as ``past_key_values.*``.
# The reference is PyTorch without any cache, on the whole text so far.

text = new = tokenise("The best way to cross a river is")[0].numpy()
prompt_length, errors, margins = text.shape[1], [], []
past = {
    each.name: np.zeros((1, each.shape[1], 0, each.shape[3]), np.float32)
    for each in step.get_inputs()[2:]
}
for _ in range(24):
    feeds = {"input_ids": new, "attention_mask": np.ones_like(text), **past}
    results = dict(zip(output_names, step.run(None, feeds), strict=True))
    past = {name: results[name.replace("past_key_values", "present")] for name in past}
    logits = results["logits"][0, -1]
    with torch.no_grad():
        expected = model(torch.from_numpy(text), use_cache=False).logits[0, -1].numpy()
    errors.append(np.abs(logits - expected).max())
    margins.append(np.ptp(np.sort(expected)[-2:]))
    new = logits.argmax().reshape(1, 1)
    text = np.concatenate([text, new], 1)

assert max(errors) < 1e-3
print(tokenizer.decode(text[0]).strip())

_, axes = plt.subplots(figsize=(7, 4.2), layout="constrained")
seen = prompt_length + np.arange(len(errors))
axes.semilogy(seen, margins, "s", color="0.55", label="lead of the best token in PyTorch")
axes.semilogy(seen, errors, "o", label="largest error of the file")
axes.set(title="The logits of each step", xlabel="tokens seen", ylabel="difference of logits")
axes.legend(loc="center right")
plt.show()

# %%
# The error stays at the level of rounding as the cache grows far past the example's length, and it
# is well below the lead of the best token, so both choose the same text. Test a file with a long
# text like this. An exporter that records only the example's path gives a file that is right for
# the first few steps, and goes wrong once a sliding window or a position table is full.
#
# All of generate in one file
# ---------------------------
# The loop above has to be written again in each application. You can export it instead.


class Generator(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, mask):
        return self.model.generate(tokens, attention_mask=mask, max_new_tokens=12, do_sample=False)


generator, sizes = Generator(model).eval(), {0: "batch", 1: "prompt"}

with gallery.expect_error("Could not guard on data-dependent expression"):
    torch.export.export(generator, (tokens, mask))

# %%
# ``torch.export``, and so ``torch.onnx.export``, stops at the first test of a tensor's value.
# :func:`opferry.export` follows the code of transformers into a ``Loop`` node. That ends when each
# text has ended or has its twelve new tokens. This export takes a minute or two.

program = opferry.export(generator, (tokens, mask), dynamic_shapes=(sizes, sizes))
whole = session_of(program)

tokens, mask = tokenise("A small boat", "On the other side of the river there is", "Tomorrow we")
(generated,) = whole.run(None, {"tokens": tokens.numpy(), "mask": mask.numpy()})
np.testing.assert_array_equal(generated, generator(tokens, mask))
for line in tokenizer.batch_decode(generated, skip_special_tokens=True):
    print(" ".join(line.split()))

# %%
# The file gives the same tokens as transformers, for another batch size and other prompt lengths.
# Only the tokenizer stays outside it.
#
# Next steps
# ----------
# - :doc:`/models` lists the language models that are known to export.
# - :doc:`/control_flow` gives the names for an encoder-decoder, and what a sliding window needs.
# - :ref:`sphx_glr_auto_export_plot_speech_to_text.py` puts a decoding loop of its own in a file.
