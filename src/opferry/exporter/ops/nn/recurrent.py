"""One layer of an LSTM, a GRU or a plain RNN, over sequences that each have their own length."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import rnn

from opferry.exporter.registry import aten, decomposition, primitive
from opferry.graph.builder import DOUBLE, INT32, Traced, dims, emit, loop, op, widened

# The ONNX operator, and PyTorch's gates in its order.
_NODES = {
    "lstm": ("LSTM", [0, 3, 1, 2]),
    "gru": ("GRU", [1, 0, 2]),
    "rnn_tanh": ("RNN", [0]),
    "rnn_relu": ("RNN", [0]),
}


#: The mode, the input, the lengths, the first states, and the weights of each direction.
_Layer = tuple[str, Traced, Traced | None, list[Traced], list[list[Traced]]]


def _cell(mode: str, ours: Traced, fed_back: Traced, state: Sequence[Traced]) -> list[Traced]:
    if mode == "lstm":
        enter, keep, new, leave = op.Split(ours + fed_back, axis=-1, num_outputs=4)
        memory = op.Sigmoid(keep) * state[1] + op.Sigmoid(enter) * op.Tanh(new)
        return [op.Sigmoid(leave) * op.Tanh(memory), memory]
    if mode == "gru":
        first, second = (op.Split(each, axis=-1, num_outputs=3) for each in (ours, fed_back))
        reset, keep = (op.Sigmoid(first[gate] + second[gate]) for gate in (0, 1))
        new = op.Tanh(first[2] + reset * second[2])
        return [new + keep * (state[0] - new)]
    return [(op.Tanh if mode == "rnn_tanh" else op.Relu)(ours + fed_back)]


def _step_by_step(layer: _Layer, side: int) -> list[Traced]:
    """One direction as a ``Loop``: ONNX's nodes have no projection, and ORT's no float64."""
    mode, x, lengths, states, sides = layer
    state, weights, backward = [op.Gather(s, side) for s in states], sides[side], side == 1
    projection = op.Transpose(weights[-1]) if len(weights) % 2 else None
    biases = weights[2:4] if len(weights) > 3 else [0, 0]
    gates, feedback = x @ op.Transpose(weights[0]) + biases[0], op.Transpose(weights[1])
    steps = x.size(0)

    def step(index: Traced, *old: Traced) -> list[Traced]:
        time = steps - 1 - index if backward else index
        new = _cell(mode, op.Gather(gates, time), old[0] @ feedback + biases[1], old)
        if projection is not None:
            new[0] = new[0] @ projection
        if lengths is not None:
            running = op.Unsqueeze(time < lengths, [1])
            new = [op.Where(running, *pair) for pair in zip(new, old, strict=True)]
        return [*new, new[0]]

    *last, y = loop(steps, step, *state)
    return [y.slice(0, -1, -(2**63), -1) if backward else y, *last]


def _as_one_node(layer: _Layer, width: int) -> list[Traced]:
    mode, x, lengths, state, sides = layer
    op_type, order = _NODES[mode]

    def gates(weight: Traced) -> Traced:
        return op.Concat(*(weight.slice(0, g * width, (g + 1) * width) for g in order), axis=0)

    def stacked(*places: int) -> Traced:
        joined = (op.Concat(*(gates(side[p]) for p in places), axis=0) for side in sides)
        return op.Concat(*(op.Unsqueeze(each, [0]) for each in joined), axis=0)

    direction = "bidirectional" if len(sides) == 2 else "forward"
    attributes: dict[str, Any] = {"hidden_size": width, "direction": direction}
    if mode == "gru":
        attributes["linear_before_reset"] = 1
    elif op_type == "RNN":
        attributes["activations"] = [mode.removeprefix("rnn_").title()] * len(sides)
    bias = stacked(2, 3) if len(sides[0]) == 4 else None
    inputs = [x, stacked(0), stacked(1), bias, lengths and lengths.to(INT32), *state]
    y, *last = emit(op_type, inputs, attributes, [x.dtype] * (1 + len(state)))
    return [op.Reshape(op.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, len(sides) * width]), *last]


def _like_layer(x: Tensor, lengths: Tensor | None, state: list[Tensor], *_: object) -> list[Tensor]:
    sides, _batch, width = state[0].shape
    return [x.new_empty(*x.shape[:2], sides * width), *(s.new_empty(s.shape) for s in state)]


def _layer_in_pytorch(
    x: Tensor, lengths: Tensor | None, state: list[Tensor], weights: list[Tensor], mode: str
) -> list[Tensor]:
    sides = len(state[0])
    lengths = torch.full(x.shape[1:2], len(x)) if lengths is None else lengths
    packed = rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
    state = [each[:, packed.sorted_indices] for each in state]
    options = len(weights) > 3 * sides, 1, 0.0, False, sides == 2
    y, *last = getattr(torch, mode)(
        *packed[:2], state if mode == "lstm" else state[0], weights, *options
    )
    y, _ = rnn.pad_packed_sequence(packed._replace(data=y), total_length=len(x))
    return [y, *(each[:, packed.unsorted_indices] for each in last)]


@primitive(
    "(Tensor x, Tensor? lengths, Tensor[] state, Tensor[] weights, str mode) -> Tensor[]",
    _like_layer,
    _layer_in_pytorch,
)
def _recurrent_layer(
    x: Traced, lengths: Traced | None, state: list[Traced], weights: list[Traced], mode: str
) -> list[Traced]:
    dtype, (count, _, width) = x.dtype, dims(state[0])
    size = len(weights) // count
    sides = [[widened(w) for w in weights[side * size :][:size]] for side in range(count)]
    layer = mode, widened(x), lengths, [widened(each) for each in state], sides
    if dtype != DOUBLE and size % 2 == 0:
        return [each.to(dtype) for each in _as_one_node(layer, width)]
    outputs, *last = zip(*(_step_by_step(layer, side) for side in range(count)), strict=True)
    y = op.Concat(*outputs, axis=2)
    if lengths is not None:
        times = op.Unsqueeze(op.Range(0, x.size(0), 1), [1])
        y = op.Where(op.Unsqueeze(times < lengths, [2]), y, 0)
    stacks = (op.Concat(*(op.Unsqueeze(each, [0]) for each in both), axis=0) for both in last)
    return [each.to(dtype) for each in (y, *stacks)]


def run_layers(mode: str, x: Tensor, lengths: Tensor | None, *arguments: Any) -> tuple[Tensor, ...]:
    """The output and the last states of a stack of layers. Time is the first axis."""
    state, weights, _, layers, dropout, train, *_ = arguments
    state = list(state) if mode == "lstm" else [state]
    sides, size, ends = state[0].shape[0] // layers, len(weights) // layers, []
    for layer in range(layers):
        if layer and dropout and train:
            x = torch.dropout(x, dropout, True)
        first = [each.narrow(0, layer * sides, sides) for each in state]
        own = [weight.to(x.dtype) for weight in weights[layer * size :][:size]]
        x, *last = _recurrent_layer(x, lengths, first, own, mode)
        ends.append(last)
    return x, *(torch.cat(each) for each in zip(*ends, strict=True))


def over_padded(mode: str, x: Tensor, *arguments: Any) -> Any:
    """PyTorch traces each step, so the stock translation serves for fixed sizes alone."""
    _, weights, _, layers, _, _, bidirectional, batch_first = arguments
    projects = len(weights) // (layers * (1 + bidirectional)) % 2
    is_stock = mode.startswith("rnn") or x.dtype != torch.float64
    if is_stock and not projects and all(isinstance(size, int) for size in x.shape):
        return NotImplemented
    x = x.transpose(0, 1) if batch_first else x
    y, *last = run_layers(mode, x, None, *arguments)
    return y.transpose(0, 1) if batch_first else y, *last


for _mode in _NODES:
    decomposition(getattr(aten, _mode).input)(functools.partial(over_padded, _mode))
