"""
Speech to text with Whisper, from samples to tokens in one file
===============================================================

Whisper is usually deployed as an encoder file and a decoder file, with the log-mel spectrogram and
the decoding loop written again in the language of the application. This tutorial puts all of them
into one ONNX file, which takes audio samples and returns tokens. The first time that it runs, it
downloads whisper-tiny (151 MB, Apache 2.0 licence) from Hugging Face, and a text-to-speech voice
(64 MB) to speak the test sentences.
"""

# %%
# The model and three recordings
# ------------------------------
# The recordings are spoken by a Piper voice, which was trained on the public-domain LJ Speech data
# set and reads phonetic spelling. You can use any mono recording at 16 kHz in their place.

import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import onnxruntime
import scipy.signal
import torch
import torch.nn.functional as F
import transformers
from huggingface_hub import hf_hub_download

import opferry
from opferry import gallery

NAME, VOICES = "openai/whisper-tiny", "rhasspy/piper-voices"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()
try:
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(NAME).eval()
    processor = transformers.WhisperProcessor.from_pretrained(NAME)
    voice = onnxruntime.InferenceSession(hf_hub_download(VOICES, VOICE))
    settings = json.loads(Path(hf_hub_download(VOICES, f"{VOICE}.json")).read_bytes())
except OSError as error:
    raise OSError(f"Cannot download {NAME} and {VOICES}. Is huggingface.co reachable?") from error


def speak(phonemes):
    ids = [settings["phoneme_id_map"][each][0] for each in "_".join(f"^{phonemes}$")]
    without_noise = np.float32([0, 1, 0])
    feeds = {"input": [ids], "input_lengths": [len(ids)], "scales": without_noise}
    samples = voice.run(None, feeds)[0].ravel()
    return scipy.signal.resample_poly(samples, 16_000, settings["audio"]["sample_rate"])


recordings = [
    speak("ɡˈʊd mˈɔːɹnɪŋ."),
    speak("wˌʌt tˈaɪm dˈʌz ðə nˈɛkst tɹˈeɪn lˈiːv?"),
    speak("ðə bˈoʊt kɹˈɔsᵻz ðə ɹˈɪvɚ twˈaɪs ɐ dˈeɪ, ænd ɪt ɪz nˈɛvɚ lˈeɪt."),
]

# %%
# Write the front end and the loop in PyTorch
# -------------------------------------------
# The processor of transformers takes and returns NumPy arrays, so ``log_mel`` repeats its steps on
# tensors. Whisper always reads 30 seconds, so a recording is padded or cut to that length.
#
# The loop is greedy decoding in ordinary Python. Its first pass reads a prompt that asks for an
# English transcript. Each later pass reads only the newest token, and takes the earlier keys and
# values from the model's own KV cache.

PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
MOST_TOKENS = 200


class Transcriber(torch.nn.Module):
    def __init__(self, whisper, processor):
        super().__init__()
        self.whisper, self.end = whisper, processor.tokenizer.eos_token_id
        prompt = processor.tokenizer.convert_tokens_to_ids(PROMPT)
        filters = processor.feature_extractor.mel_filters
        banned = torch.zeros(whisper.config.vocab_size)
        banned[whisper.generation_config.suppress_tokens] = -torch.inf
        self.register_buffer("prompt", torch.tensor([prompt]))
        self.register_buffer("filters", torch.from_numpy(filters).float().T)
        self.register_buffer("window", torch.hann_window(400))
        self.register_buffer("banned", banned)

    def log_mel(self, samples):
        samples = F.pad(samples, (0, 30 * 16_000 - samples.shape[0]))
        spectrum = torch.stft(samples, 400, 160, window=self.window, return_complex=True)
        mel = (self.filters @ spectrum[:, :-1].abs() ** 2).clamp(min=1e-10).log10()
        return (torch.maximum(mel, mel.max() - 8) + 4) / 4

    def forward(self, samples):
        audio = self.whisper.model.encoder(self.log_mel(samples)[None])
        token, cache, tokens, scores = self.prompt, None, [], []
        while len(tokens) < MOST_TOKENS:
            step = self.whisper(encoder_outputs=audio, decoder_input_ids=token, cache=cache)
            cache = step.cache
            score, best = (step.logits[0, -1] + self.banned).log_softmax(0).max(0)
            tokens.append(best)
            scores.append(score)
            if best == self.end:
                break
            token = best.view(1, 1)
        return torch.stack(tokens), torch.stack(scores).exp()


model = Transcriber(whisper, processor).eval()
example, shapes = (torch.from_numpy(recordings[0]),), ({0: "samples"},)

with gallery.expect_error("Could not guard on data-dependent expression"):
    torch.export.export(model, example)

# %%
# ``torch.export``, and so ``torch.onnx.export``, stops at ``if best == self.end``, since it cannot
# know which token the model will choose.
#
# Export it
# ---------
# :func:`opferry.export` turns the ``while`` into a ``Loop`` node, which carries the tensors of the
# cache from one pass to the next.

program = opferry.export(
    model, example, dynamic_shapes=shapes, output_names=["tokens", "probabilities"]
)
session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())

# %%
# Compare with transformers
# -------------------------
# The reference is the usual pipeline of transformers: its processor, and then ``generate``. The
# file must give the same text for recordings of any length. Only the tokenizer, which turns tokens
# into text, stays outside the file.


def with_transformers(samples):
    features = processor(samples, sampling_rate=16_000, return_tensors="pt").input_features
    options = {"return_dict_in_generate": True, "output_scores": True}
    result = whisper.generate(features, language="en", task="transcribe", **options)
    probabilities = torch.cat(result.scores).softmax(1).amax(1)
    return features[0], result.sequences[0, len(PROMPT) :], probabilities.numpy()


for samples in recordings:
    tokens, probabilities = session.run(None, {"samples": samples})
    features, expected_tokens, expected = with_transformers(samples)
    np.testing.assert_array_equal(tokens, expected_tokens)
    np.testing.assert_allclose(probabilities, expected, atol=1e-3)
    text = processor.decode(tokens, skip_special_tokens=True)
    print(f"{len(samples) / 16_000:.1f} s:{text}")

layout = {"figsize": (7, 5.6), "height_ratios": (3, 3, 2), "layout": "constrained"}
figure, (top, middle, bottom) = plt.subplots(3, **layout)
frames, places = len(samples) // 160, np.arange(len(tokens))
top.imshow(features[:, :frames], origin="lower", aspect="auto", extent=(0, frames / 100, 0, 80))
top.set(xlabel="seconds", ylabel="mel band", title="From samples to tokens in one file")
middle.bar(places, expected, color="0.8", label="transformers")
middle.plot(places, probabilities, "o", label="the ONNX file")
middle.set(ylabel="probability", ylim=(0, 1.35), xticks=[], yticks=[0, 0.5, 1])
middle.legend(loc="upper center", ncols=2, frameon=False)
bottom.semilogy(places, np.abs(probabilities - expected).clip(1e-8), "o")
words = [processor.decode([token], skip_special_tokens=True) or "(end)" for token in tokens]
bottom.set_xticks(places, words, rotation=45)
bottom.set(ylabel="difference", xlim=middle.get_xlim())
plt.show()

# %%
# The top panel is the log-mel spectrogram of the longest recording. Below it, the file chooses the
# same tokens as transformers, and their probabilities differ only by rounding. The example had
# another length and fewer tokens, so neither is fixed in the file.
#
# The file reads one recording of up to 30 seconds in each run. Cut a longer one into pieces.
#
# Next steps
# ----------
# - :ref:`sphx_glr_auto_export_plot_key_value_cache.py` does the same for a language model.
# - :ref:`sphx_glr_auto_export_plot_quantised_embeddings.py` makes a file smaller and faster.
# - :doc:`/control_flow` lists what a loop may do, and what is refused.
