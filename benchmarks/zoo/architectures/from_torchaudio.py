import torch
from catalogue import Case, entry, images, signals
from torch import nn
from torchaudio import models, transforms


def padded(*shape, lengths):
    return torch.randn(len(lengths), max(lengths), *shape), torch.tensor(lengths)


@entry("audio features", quick=True)
def resample_and_mfcc():
    """Resample and MFCC: From samples at 44.1 kHz to coefficients."""
    mel = {"n_fft": 400, "hop_length": 160, "n_mels": 40}
    net = nn.Sequential(
        transforms.Resample(44100, 16000), transforms.MFCC(16000, 13, melkwargs=mel)
    )
    return Case(net, *signals((2, 9000), (3, 22051)))


@entry("speech recognition")
def conformer():
    """Conformer: One pass over a padded batch."""
    net = models.Conformer(8, 2, 16, 1, 3)
    return Case(net, padded(8, lengths=[9, 6]), padded(8, lengths=[7, 14, 11]))


@entry("speech recognition")
def deepspeech():
    """DeepSpeech: One pass, without decoding."""
    return Case(models.DeepSpeech(6, 8, 5), *signals((2, 1, 9, 6), (3, 1, 14, 6)))


@entry("speech recognition")
def emformer():
    """Emformer: One pass over a padded batch, without streaming."""
    net = models.Emformer(8, 2, 16, 1, 4, right_context_length=1, left_context_length=2)
    return Case(net, padded(8, lengths=[9, 6]), padded(8, lengths=[7, 14, 11]))


@entry("speech recognition")
def wavlm():
    """WavLM: One pass from samples, without decoding."""
    encoder = {"embed_dim": 16, "pos_conv_kernel": 4, "pos_conv_groups": 2, "num_layers": 1}
    encoder |= {"num_heads": 2, "num_buckets": 8, "max_distance": 20, "ff_interm_features": 16}
    encoder |= {"layer_norm_first": False, "layer_drop": 0.0, "dropout": 0.0}
    encoder |= {f"{part}_dropout": 0.0 for part in ("projection", "attention", "ff_interm")}
    options = {f"encoder_{name}": value for name, value in encoder.items()}
    net = models.wavlm_model("group_norm", [(8, 10, 5)], False, **options, aux_num_out=5)
    return Case(net, *signals((2, 200), (3, 333)), lambda net, audio: net(audio)[0])


@entry("source separation")
def conv_tasnet():
    """Conv-TasNet: Separating a mixture."""
    widths = {"enc_num_feats": 8, "msk_num_feats": 4, "msk_num_hidden_feats": 8}
    net = models.ConvTasNet(**widths, msk_num_layers=2, msk_num_stacks=1)
    return Case(net, *signals((2, 1, 160), (3, 1, 251)))


@entry("speech synthesis")
def wavernn():
    """WaveRNN: One pass over a given waveform, without generation."""

    def inputs(batch, frames):
        return torch.randn(batch, 1, (frames - 2) * 4), torch.randn(batch, 1, 6, frames)

    widths = {"n_rnn": 8, "n_fc": 8, "n_freq": 6, "n_hidden": 8, "n_output": 8}
    net = models.WaveRNN([2, 2], 5, 4, n_res_block=1, kernel_size=3, **widths)
    return Case(net, inputs(2, 7), inputs(3, 11))


@entry("speech synthesis")
def griffin_lim():
    """Griffin-Lim: Two iterations from a fixed phase."""
    net = transforms.GriffinLim(32, n_iter=2, rand_init=False)
    return Case(net, *images((2, 17, 9), (3, 17, 14)))


@entry("speech enhancement")
def mvdr():
    """MVDR: Beamforming a complex spectrogram."""

    def inputs(batch, frames):
        mask = torch.rand(batch, 5, frames)
        return torch.randn(batch, 3, 5, frames, dtype=torch.cfloat), mask, 1 - mask

    return Case(transforms.MVDR(), inputs(2, 20), inputs(4, 31))
