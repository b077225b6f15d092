"""Packed sequences, and the recurrent modules that take them.

A ``PackedSequence`` holds what it does in PyTorch, so a model may work on its ``data``. A recurrent
layer pads it again, and gives the lengths to ONNX's node.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from opferry.compat.modules import flat_weights, pack_padded
from opferry.compat.operators import assume
from opferry.compat.patching import patched
from opferry.exporter.ops.nn.recurrent import over_padded, run_layers
from opferry.exporter.ops.scatter.segments import with_trailing_axes
from opferry.exporter.registry import capture_patch, during_capture


def _lengths(batch_sizes: Tensor) -> Tensor:
    """Those that the sequence was packed with, if we saw that: their count is the batch size."""
    if hasattr(batch_sizes, "opferry_lengths"):
        return batch_sizes.opferry_lengths
    batch: Any = batch_sizes[0].item()
    assume(batch >= 1)
    return (torch.arange(batch)[:, None] < batch_sizes).sum(1)


def _present(lengths: Tensor, steps: int) -> Tensor:
    return torch.arange(steps)[:, None] < lengths


def _packed(x: Tensor, lengths: Tensor) -> Tensor:
    cells = _present(lengths, x.shape[0]).flatten().nonzero().select(1, 0)
    return x.flatten(0, 1).index_select(0, cells)


def _padded(data: Tensor, lengths: Tensor, steps: int, fill: float = 0) -> Tensor:
    present = _present(lengths, steps)
    rows = (present.flatten().cumsum(0) - 1).view(present.shape)
    return data[rows].masked_fill(~with_trailing_axes(present, data.dim() + 1), fill)


@capture_patch(pack_padded, "aten::_pack_padded_sequence")
def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    longest: Any = lengths.max().item()
    assume(longest >= 1)
    assume(longest <= x.shape[0])
    assume(lengths.shape[0] == x.shape[1])
    batch_sizes: Any = _present(lengths, longest).sum(1)
    batch_sizes.opferry_lengths = lengths.clone()
    return _packed(x, lengths), batch_sizes


@capture_patch("aten::_pad_packed_sequence")
def _pad(data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: float, steps: int) -> Any:
    lengths = _lengths(batch_sizes)
    assume(steps >= batch_sizes.shape[0])
    padded = _padded(data, lengths, steps, fill)
    return padded.transpose(0, 1) if batch_first else padded, lengths.clone()


@capture_patch("torch.nn.utils.rnn.pad_packed_sequence")
def _pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool, padding_value: float, total_length: int | None
) -> tuple[Tensor, Tensor]:
    data, batch_sizes, _, order = sequence
    steps = batch_sizes.shape[0] if total_length is None else total_length
    padded, lengths = _pad(data, batch_sizes, batch_first, padding_value, steps)
    if order is None:
        return padded, lengths
    return padded.index_select(0 if batch_first else 1, order), lengths[order]


def _recurrence(mode: str, x: Tensor, second: Any, *rest: Any) -> Any:
    """Either overload of ``torch.lstm`` and its kin. Capture would fix the number of steps."""
    if not isinstance(second, Tensor) or second.is_floating_point():
        return over_padded(mode, x, second, *rest)
    lengths = _lengths(second)
    padded = _padded(x, lengths, second.shape[0])
    y, *last = run_layers(mode, padded, lengths, *rest)
    data = _packed(y, lengths)
    assume(data.shape[0] == x.shape[0])
    return data, *last


for _mode in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    capture_patch(getattr(torch, _mode), f"aten::{_mode}")(functools.partial(_recurrence, _mode))


def _forward(original: Callable[..., Any], layer: Any, input: Any, hx: Any = None) -> Any:
    """The module's own method reads the batch size of a packed sequence from a tensor."""
    with flat_weights(layer) as weights:
        if not isinstance(input, PackedSequence):
            return original(layer, input, hx)
        mode = layer.mode.lower()
        if hx is None:
            rows = layer.num_layers * (1 + layer.bidirectional), _lengths(input[1]).shape[0]
            hx = input.data.new_zeros(*rows, layer.proj_size or layer.hidden_size)
            hx = (hx, hx.new_zeros(*rows, layer.hidden_size)) if mode == "lstm" else hx
        else:
            hx = layer.permute_hidden(hx, input.sorted_indices)
        options = layer.bias, layer.num_layers, layer.dropout, layer.training, layer.bidirectional
        data, *last = getattr(torch, mode)(*input[:2], hx, weights, *options)
        state = tuple(last) if mode == "lstm" else last[0]
        return input._replace(data=data), layer.permute_hidden(state, input.unsorted_indices)


@during_capture
def _recurrent_modules(model: nn.Module, stack: ExitStack) -> None:
    def replacement(original: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, input, hx=None: _forward(original, self, input, hx)

    for kind in (nn.LSTM, nn.GRU, nn.RNN):
        stack.enter_context(patched(kind, "forward", replacement(kind.forward)))
