import torch
import transformers as hf
from catalogue import Case, entry, images, signals

LAYER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
ENCODER = LAYER | {"num_attention_heads": 2}
TEXT = ENCODER | {"vocab_size": 99}
DECODER = TEXT | {"num_key_value_heads": 1}
SEQ2SEQ = {"d_model": 16} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
}
TOKENS = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, -2:] = 0
    return torch.randint(3, 99, (batch, length)), mask


def encoder(net, lengths=(9, 14)):
    return Case(
        net,
        text(2, lengths[0]),
        text(3, lengths[1]),
        lambda net, ids, mask: net(input_ids=ids, attention_mask=mask)[0],
    )


def decoder(net):
    return Case(
        net,
        text(2, 7),
        text(3, 13),
        lambda net, ids, mask: net(input_ids=ids, attention_mask=mask, use_cache=False).logits,
    )


def translator(net):
    def call(net, ids, mask, target):
        return net(ids, attention_mask=mask, decoder_input_ids=target, use_cache=False).logits

    return Case(net, (*text(2, 9), text(2, 4)[0]), (*text(3, 140), text(3, 70)[0]), call)


def first_output(net, inputs):
    return net(inputs)[0]


@entry("text encoding")
def bert():
    """BERT: One pass over a padded batch."""
    return encoder(hf.BertForMaskedLM(hf.BertConfig(**TEXT)))


@entry("text encoding")
def deberta_v2():
    """DeBERTa V2: One pass over a padded batch."""
    relative = {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]}
    return encoder(hf.DebertaV2Model(hf.DebertaV2Config(**TEXT, **relative)))


@entry("text encoding")
def longformer():
    """Longformer: One pass over a padded batch."""
    return encoder(hf.LongformerModel(hf.LongformerConfig(**TEXT, attention_window=4)), (14, 23))


@entry("text encoding")
def modernbert():
    """ModernBERT: One pass over a padded batch."""
    sizes = TEXT | TOKENS | {"num_hidden_layers": 2, "local_attention": 4}
    return encoder(hf.ModernBertModel(hf.ModernBertConfig(**sizes, cls_token_id=1, sep_token_id=2)))


@entry("text generation")
def gpt2():
    """GPT-2: One pass to logits, with no cache and no generation."""
    return decoder(hf.GPT2LMHeadModel(hf.GPT2Config(**TOKENS, n_embd=16, n_layer=1, n_head=2)))


@entry("text generation", quick=True)
def llama_with_cache():
    """Llama: One decoding step, with the KV cache as inputs and outputs."""

    def inputs(batch, new, past):
        mask = torch.ones(batch, past + new, dtype=torch.long)
        mask[0, :2] = 0
        return text(batch, new)[0], mask, *torch.randn(2, batch, 1, past, 8).clone().unbind()

    def step(net, ids, mask, keys, values):
        cache = hf.DynamicCache(config=net.config)
        cache.update(keys, values, 0)
        logits = net(input_ids=ids, attention_mask=mask, past_key_values=cache).logits
        return logits, cache.layers[0].keys, cache.layers[0].values

    net = hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER))
    return Case(net, inputs(2, 4, 5), inputs(3, 1, 11), step)


@entry("text generation")
def gemma2():
    """Gemma 2: One pass to logits, with no cache and no generation."""
    return decoder(hf.Gemma2ForCausalLM(hf.Gemma2Config(**DECODER, head_dim=8, sliding_window=9)))


@entry("text generation")
def mixtral():
    """Mixtral (MoE): One pass to logits, with no cache and no generation."""
    return decoder(hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=3)))


@entry("text generation")
def bloom():
    """BLOOM: One pass to logits, with no cache and no generation."""
    config = hf.BloomConfig(vocab_size=99, hidden_size=16, n_layer=1, n_head=2)
    return decoder(hf.BloomForCausalLM(config))


@entry("text generation", quick=True)
def mamba():
    """Mamba: One pass to logits, with no cache and no generation."""
    config = hf.MambaConfig(vocab_size=99, hidden_size=16, state_size=4, num_hidden_layers=1)
    return decoder(hf.MambaForCausalLM(config))


@entry("translation", quick=True)
def t5():
    """T5: One pass of encoder and decoder, with no cache and no generation."""
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    return translator(hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=99, **sizes)))


@entry("translation")
def bart():
    """BART: One pass of encoder and decoder, with no cache and no generation."""
    return translator(hf.BartForConditionalGeneration(hf.BartConfig(vocab_size=99, **SEQ2SEQ)))


@entry("speech recognition")
def whisper():
    """Whisper: One pass from log-mel features to logits, with no cache and no generation."""
    config = hf.WhisperConfig(
        **SEQ2SEQ, **TOKENS, num_mel_bins=8, max_source_positions=10, decoder_start_token_id=1
    )
    return Case(
        hf.WhisperForConditionalGeneration(config),
        (torch.randn(2, 8, 20), text(2, 5)[0]),
        (torch.randn(3, 8, 20), text(3, 9)[0]),
        lambda net, mel, ids: net(mel, decoder_input_ids=ids, use_cache=False).logits,
    )


@entry("speech recognition")
def wav2vec2_ctc_loss():
    """wav2vec 2.0: One pass from samples, to logits and the CTC loss."""

    def inputs(batch, samples, letters):
        mask = torch.ones(batch, samples, dtype=torch.long)
        mask[0, -50:] = 0
        labels = text(batch, letters)[0]
        labels[0, -1] = -100
        return torch.randn(batch, samples), mask, labels

    convolutions = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    return Case(
        hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**TEXT, **convolutions, **positions)),
        inputs(2, 200, 4),
        inputs(3, 333, 7),
        lambda net, audio, mask, labels: net(audio, attention_mask=mask, labels=labels)[:2],
    )


@entry("speech synthesis", quick=True)
def vits():
    """VITS: From tokens to a waveform, without noise."""
    config = hf.VitsConfig(
        vocab_size=99,
        hidden_size=16,
        num_hidden_layers=1,
        ffn_dim=16,
        flow_size=8,
        spectrogram_bins=8,
        upsample_initial_channel=16,
        upsample_rates=[2],
        upsample_kernel_sizes=[4],
        resblock_kernel_sizes=[3],
        resblock_dilation_sizes=[[1]],
        depth_separable_num_layers=1,
        duration_predictor_num_flows=2,
        prior_encoder_num_flows=1,
        prior_encoder_num_wavenet_layers=1,
        posterior_encoder_num_wavenet_layers=1,
        noise_scale=0.0,
        noise_scale_duration=0.0,
    )
    return encoder(hf.VitsModel(config))


@entry("audio coding")
def encodec():
    """EnCodec: Encoding and then decoding audio."""
    sizes = {"hidden_size": 8, "num_filters": 4, "num_lstm_layers": 1, "codebook_size": 16}
    config = hf.EncodecConfig(**sizes, upsampling_ratios=[4], target_bandwidths=[60.0])
    net = hf.EncodecModel(config)
    for layer in net.quantizer.layers:
        layer.codebook.embed.normal_()
    return Case(net, *signals((2, 1, 50), (3, 1, 83)), lambda net, audio: net(audio).audio_values)


@entry("image classification")
def vit():
    """ViT (Vision Transformer): One pass, with interpolated position embeddings."""
    return Case(
        hf.ViTForImageClassification(hf.ViTConfig(**ENCODER, image_size=16, patch_size=4)),
        *images((2, 3, 16, 24), (3, 3, 28, 20)),
        lambda net, image: net(image, interpolate_pos_encoding=True).logits,
    )


@entry("image classification")
def swin():
    """Swin: One pass, to features."""
    sizes = {"embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4}
    net = hf.SwinModel(hf.SwinConfig(image_size=32, patch_size=2, **sizes))
    return Case(net, *images((2, 3, 32, 48), (3, 3, 44, 28)), first_output)


@entry("segmentation")
def segformer():
    """SegFormer: One pass, to logits for each pixel."""
    config = hf.SegformerConfig(
        num_encoder_blocks=2,
        depths=[1, 1],
        sr_ratios=[2, 1],
        hidden_sizes=[8, 16],
        patch_sizes=[7, 3],
        strides=[4, 2],
        num_attention_heads=[1, 2],
        mlp_ratios=[2, 2],
        decoder_hidden_size=8,
    )
    net = hf.SegformerForSemanticSegmentation(config)
    return Case(net, *images((2, 3, 32, 48), (3, 3, 56, 40)), first_output)


@entry("detection")
def detr():
    """DETR: One pass to logits and boxes, without post-processing."""
    backbone = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic")
    net = hf.DetrForObjectDetection(
        hf.DetrConfig(**SEQ2SEQ, backbone_config=backbone, num_queries=5)
    )
    return Case(net, *images((2, 3, 24, 32), (3, 3, 37, 20)), lambda net, image: net(image)[:2])


@entry("image and text")
def clip():
    """CLIP: The similarities of texts and images of a fixed size."""
    vision = ENCODER | {"image_size": 16, "patch_size": 8}
    config = hf.CLIPConfig(text_config=TEXT | TOKENS, vision_config=vision, projection_dim=8)
    return Case(
        hf.CLIPModel(config),
        (*text(2, 7), torch.rand(4, 3, 16, 16)),
        (*text(3, 11), torch.rand(5, 3, 16, 16)),
        lambda net, ids, mask, image: net(ids, image, mask).logits_per_image,
    )
