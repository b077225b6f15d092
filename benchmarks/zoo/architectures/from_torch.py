"""Models as people write them by hand, from PyTorch's own layers."""

import torch
from catalogue import Case, entry, signals
from torch import nn
from torch.nn.utils import rnn


@entry("translation", quick=True)
def transformer():
    """nn.Transformer: One pass, with padding and causal masks."""

    def inputs(lengths, steps):
        padding = torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]
        return torch.randn(*padding.shape, 16), torch.randn(len(lengths), steps, 16), padding

    def call(net, source, target, padding):
        causal = net.generate_square_subsequent_mask(target.shape[1])
        masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
        return net(source, target, tgt_mask=causal, **masks)

    net = nn.Transformer(16, 2, 1, 1, 24, batch_first=True)
    return Case(net, inputs([7, 4, 5], 6), inputs([11, 3], 9), call)


@entry("text encoding", quick=True)
def packed_lstm():
    """Packed LSTM: One bidirectional pass over a packed sequence."""

    def inputs(lengths):
        return torch.randn(len(lengths), max(lengths), 6), torch.tensor(lengths)

    def call(lstm, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        packed, (last, _) = lstm(packed)
        return rnn.pad_packed_sequence(packed, batch_first=True)[0], last

    return Case(nn.LSTM(6, 8, bidirectional=True), inputs([4, 7, 2]), inputs([11, 3, 9, 5]), call)


class GreedyDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.cell, self.head = nn.Embedding(5, 8), nn.GRUCell(8, 8), nn.Linear(8, 5)

    def forward(self, state):
        token = state.new_ones(state.shape[0], dtype=torch.long)
        ended, tokens = token == 0, []
        while len(tokens) < 10 and not ended.all():
            state = self.cell(self.embedding(token), state)
            token = torch.where(ended, 0, self.head(state).argmax(1))
            ended = ended | (token == 0)
            tokens.append(token)
        return torch.stack(tokens, 1), state


@entry("text generation", quick=True)
def greedy_decoder():
    """Greedy GRU decoder: Generation, with the whole loop in the file."""
    return Case(GreedyDecoder(), *signals((2, 8), (5, 8)))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(8, 4)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, tokens):
        choice, result = self.router(tokens).argmax(-1), torch.zeros_like(tokens)
        for index, expert in enumerate(self.experts):
            chosen = choice == index
            if chosen.any():
                result[chosen] = expert(tokens[chosen])
        return result


@entry("text encoding", quick=True)
def mixture_of_experts():
    """Mixture of experts (MoE): One pass, which skips each expert that has no tokens."""
    return Case(Experts(), *signals((2, 9, 8), (1, 2, 8)))


def swish(x: torch.Tensor, slope: float) -> torch.Tensor:
    return x * torch.sigmoid(slope * x)


@entry("audio features", quick=True)
def scripted_parts():
    """TorchScript parts: One pass through a scripted module and function."""
    activation = torch.jit.script(swish)
    net = torch.jit.script(nn.Sequential(nn.Conv1d(2, 4, 3), nn.MaxPool1d(2)))
    return Case(net, *signals((2, 2, 10), (3, 2, 17)), lambda net, x: activation(net(x), 1.5))


class FourierLayer(nn.Module):
    def __init__(self, width=4, modes=3):
        super().__init__()
        self.modes, self.skip = modes, nn.Conv2d(width, width, 1)
        self.weight = nn.Parameter(torch.randn(width, width, modes, modes, dtype=torch.cfloat))

    def forward(self, field):
        spectrum, low = torch.fft.rfft2(field), (..., slice(self.modes), slice(self.modes))
        mixed = torch.zeros_like(spectrum)
        mixed[low] = torch.einsum("bixy,ioxy->boxy", spectrum[low], self.weight)
        return nn.functional.gelu(torch.fft.irfft2(mixed, field.shape[2:]) + self.skip(field))


@entry("physics")
def fourier_neural_operator():
    """Fourier neural operator (FNO): One layer with complex weights."""
    return Case(FourierLayer(), *signals((2, 4, 16, 20), (3, 4, 24, 31)))


@entry("physics")
def physics_informed_network():
    """Physics-informed network (PINN): A residual with second derivatives."""

    def heat_residual(net, points):
        with torch.enable_grad():
            points = points.detach().requires_grad_()
            (slope,) = torch.autograd.grad(net(points).sum(), points, create_graph=True)
            (curvature,) = torch.autograd.grad(slope[:, 0].sum(), points)
        return slope[:, 1] - curvature[:, 0]

    net = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))
    return Case(net, *signals((9, 2), (23, 2)), heat_residual)


class StreamingConvolution(nn.Conv1d):
    def __init__(self):
        super().__init__(4, 4, 3)
        self.register_buffer("history", torch.zeros(1, 4, 2))

    def forward(self, chunk):
        joined = torch.cat([self.history, chunk], 2)
        self.history.copy_(joined[:, :, -2:].detach())
        return super().forward(joined)


@entry("audio features")
def streaming_convolution():
    """Streaming convolution: Two chunks in a row. Only opferry has stateful=True."""
    return Case(StreamingConvolution(), *signals((1, 4, 10), (1, 4, 17)), stateful=True)
