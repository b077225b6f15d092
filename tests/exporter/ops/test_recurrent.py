import pytest
import torch
from exporting import assert_exports
from torch import nn
from torch.nn.utils import rnn

CLOSE = {"rtol": 1e-4, "atol": 1e-5, "sizes": (9, 1, 2)}


def sequences(n, generator):
    """The longest is shorter than the padding, now and then."""
    lengths = torch.randint(1, n + 3, (n,), generator=generator)
    return torch.randn(n, n + 2, 3, generator=generator), lengths


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 4, 2, bidirectional=True),
        lambda: nn.LSTM(3, 4, bidirectional=True, proj_size=2, bias=False),
        lambda: nn.GRU(3, 4, bidirectional=True).double(),
        lambda: nn.GRU(3, 4),
        lambda: nn.RNN(3, 4, nonlinearity="relu", bidirectional=True),
    ],
    ids=["lstm", "projection", "gru in float64", "gru", "rnn"],
)
def test_a_packed_batch(make):
    torch.manual_seed(0)
    layer = make()

    def function(x, lengths):
        x = x.to(layer.weight_ih_l0.dtype)
        y, last = layer(rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False))
        return rnn.pad_packed_sequence(y, batch_first=True, padding_value=-1.0), last

    assert_exports(function, sequences, **CLOSE)


def test_sorted_lengths_a_first_state_and_work_on_the_packed_data():
    torch.manual_seed(0)
    first, second = nn.GRU(3, 3), nn.LSTM(3, 4)

    def function(x, lengths):
        lengths, order = lengths.sort(descending=True, stable=True)
        packed = rnn.pack_padded_sequence(x[order].transpose(0, 1), lengths.cpu())
        y, _ = first(packed, x[:, 0].unsqueeze(0))
        y, _ = second(rnn.PackedSequence(y.data.tanh(), y.batch_sizes))
        return y.data, y.batch_sizes, rnn.pad_packed_sequence(y, total_length=x.shape[1])

    assert_exports(function, sequences, **CLOSE)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.RNN(3, 4, 2, batch_first=True),
        lambda: nn.LSTM(3, 5, 2, proj_size=2, batch_first=True),
        lambda: nn.LSTM(3, 4, bidirectional=True),
    ],
    ids=["rnn", "projection", "lstm"],
)
def test_dynamic_time_and_batch(make):
    torch.manual_seed(0)
    layer = make()
    assert_exports(lambda x, _: layer(x), sequences, **CLOSE)


def test_one_sequence_without_a_batch_axis():
    layer = nn.RNN(3, 4)
    assert_exports(lambda x: layer(x), lambda n, g: (torch.randn(n, 3, generator=g),), **CLOSE)


def test_a_batch_size_that_depends_on_the_data():
    layer = nn.LSTM(3, 4)

    def function(x, lengths):
        return layer(x[lengths == lengths.max()].transpose(0, 1))

    assert_exports(function, sequences, **CLOSE)
