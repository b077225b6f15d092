"""Language models export with their own cache objects, and with ``generate``."""

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from exporting import Function, mostly_slow

import opferry

SIZES = {"vocab_size": 60, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
DECODER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.4}
MODELS = {
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 4},
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "initializer_range": 0.4},
    "t5": {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2},
}


def language_model(name):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES, **MODELS[name])
    if name != "t5":
        return transformers.AutoModelForCausalLM.from_config(config).eval()
    config.decoder_start_token_id = 0
    return transformers.AutoModelForSeq2SeqLM.from_config(config).eval()


def tokens(batch, length):
    return torch.randint(3, 60, (batch, length), generator=torch.Generator().manual_seed(length))


def session_of(program):
    return onnxruntime.InferenceSession(program.model_proto.SerializeToString())


def empty_cache(session, batch):
    return {
        each.name: np.zeros((batch, each.shape[1], 0, each.shape[3]), np.float32)
        for each in session.get_inputs()
        if each.name.startswith("past_key_values.")
    }


def step(session, past, **inputs):
    """The logits, and the cache for the next step."""
    feeds = {name: x.numpy() for name, x in inputs.items()} | past
    names = (each.name for each in session.get_outputs())
    results = dict(zip(names, session.run(None, feeds), strict=True))
    cache = {name: results[name.replace("past_key_values", "present")] for name in past}
    return torch.from_numpy(results["logits"]), cache


@pytest.mark.parametrize("name", mostly_slow(["llama", "mistral", "gpt2"], "llama"))
@torch.no_grad()
def test_one_file_takes_the_prompt_and_every_later_step(name):
    model = language_model(name)
    cache = model(tokens(2, 5)).past_key_values
    example = {"input_ids": tokens(2, 3), "attention_mask": torch.ones(2, 8).long()}
    shapes = {"input_ids": {0: "batch", 1: "new"}, "attention_mask": {0: "batch", 1: "total"}}
    program = opferry.export(
        model, kwargs=example | {"past_key_values": cache}, dynamic_shapes=shapes
    )
    assert cache.get_seq_length() == 5

    session, text = session_of(program), tokens(3, 9)
    past, expected = empty_cache(session, 3), model(text).logits
    assert list(past)[-1] == "past_key_values.1.value"
    for start, end in ((0, 2), (2, 3), (3, 4), (4, 8), (8, 9)):
        mask = torch.ones(3, end).long()
        logits, past = step(session, past, input_ids=text[:, start:end], attention_mask=mask)
        torch.testing.assert_close(logits, expected[:, start:end], rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@torch.no_grad()
def test_an_encoder_decoder_fills_the_cache_of_its_cross_attention_once():
    model = language_model("t5")
    cache = model(tokens(2, 6), decoder_input_ids=tokens(2, 4)).past_key_values
    example = {"input_ids": tokens(2, 6), "decoder_input_ids": tokens(2, 3)}
    shapes = {"input_ids": {0: "batch", 1: "source"}, "decoder_input_ids": {0: "batch", 1: "new"}}
    program = opferry.export(
        model, kwargs=example | {"past_key_values": cache}, dynamic_shapes=shapes
    )

    session, source, text = session_of(program), tokens(3, 7), tokens(3, 4)
    past, expected = empty_cache(session, 3), model(source, decoder_input_ids=text).logits
    assert {"past_key_values.0.decoder.key", "past_key_values.0.encoder.value"} < past.keys()
    for start, end in ((0, 1), (1, 3), (3, 4)):
        logits, past = step(session, past, input_ids=source, decoder_input_ids=text[:, start:end])
        torch.testing.assert_close(logits, expected[:, start:end], rtol=1e-4, atol=1e-4)


def test_a_model_that_only_returns_a_cache_names_it():
    program = opferry.export(language_model("llama"), (tokens(2, 3),), output_names=["scores"])
    names = [each.name for each in program.model.graph.outputs]
    assert names[:3] == ["scores", "present.0.key", "present.0.value"]


@torch.no_grad()
def test_a_sliding_window_that_the_model_makes_itself_is_returned():
    model, prompt = language_model("mistral"), tokens(2, 5)
    logits, keys, *_ = opferry.export(model, (prompt,))(prompt)
    expected = model(prompt)
    torch.testing.assert_close(logits, expected.logits, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(keys, expected.past_key_values.layers[0].keys, rtol=1e-4, atol=1e-4)


def test_a_sliding_window_needs_the_mask():
    model = language_model("mistral")
    inputs = {"input_ids": tokens(2, 3), "past_key_values": model(tokens(2, 5)).past_key_values}
    with pytest.raises(ValueError, match="attention_mask"):
        opferry.export(model, kwargs=inputs)


@pytest.mark.parametrize("name", mostly_slow(MODELS, "llama"))
def test_greedy_generation_is_one_loop(name):
    model = language_model(name)

    def greedy(prompt):
        mask = torch.ones_like(prompt)
        return model.generate(prompt, attention_mask=mask, max_new_tokens=6, do_sample=False)

    module = Function(greedy).eval()
    module.model = model
    program = opferry.export(module, (tokens(2, 4),), dynamic_shapes=(({0: "batch", 1: "n"},),))
    assert "Loop" in {node.op_type for node in program.model.graph.all_nodes()}
    for prompt in (tokens(3, 9), tokens(1, 1)):
        assert torch.equal(program(prompt)[0], greedy(prompt))
