"""``while`` on a value and ``for`` over a dynamic length become ``Loop``."""

import itertools
import math

import pytest
import torch
from findings import line_of, only
from flowing import assert_right, diagnosed, node_types


def halves(x):
    steps = 0
    while x.abs().max() > 0.5:
        x = x / 2
        steps += 1
    return x * steps


def over_a_range(x):
    state, outputs = torch.zeros(3), []
    for t in range(x.shape[0]):
        state = torch.tanh(state + x[t])
        outputs.append(state)
    return torch.stack(outputs), state


def over_rows(x):
    total = 0
    for place, (a, b) in enumerate(zip(x, reversed(x), strict=True)):
        if a[0] > 1.5:
            continue
        total = total + a * b * place
    return x + total


def with_break(x):
    total = torch.zeros(3)
    for row in x:
        if row.sum() > 4:
            break
        total += row
    else:
        total = -total
    return total


def returns_from_the_loop(x):
    for t in range(len(x)):
        if x[t, 0] > 0.5:
            return x[t] * t
    return x.sum(0)


def grows_a_tensor(x):
    tokens = x[:, :1]
    while tokens.abs().sum() < 20 and tokens.shape[1] < 9:
        tokens = torch.cat([tokens, tokens[:, -1:] * 1.5], 1)
    return tokens


def fixed_limit(x):
    guess = torch.ones_like(x)
    for _ in range(1000):
        better = (guess + x.abs() / guess) / 2
        if (better - guess).abs().max() < 0.01:
            break
        guess = better
    return better


def endless(x):
    for k in itertools.count(1):
        if x.abs().sum() / k < 2:
            break
    while True:
        x = x * 0.5
        if x.abs().max() < 0.3:
            return x + k


def writes_rows(x):
    out = torch.zeros_like(x)
    for t in range(1, x.shape[0]):
        out[t] = out[t - 1] * 0.5 + x[t]
    return out


def starts_as_none(x):
    best = None
    for row in x:
        if best is None or row.sum() > best.sum():
            best = row
    return best


def nested(x):
    total = x.new_zeros(())
    for i in range(x.shape[0]):
        for j in range(i):
            total = total + x[i] @ x[j]
    return total


def in_chunks(x):
    return torch.cat([chunk - chunk.mean(0) for chunk in x.split(4)])


def in_slices(x):
    parts = []
    for start in range(0, len(x), 4):
        parts.append(x[start : start + 4].softmax(0))
    return torch.cat(parts), sum(part.sum(0) for part in parts)


def from_a_list(x):
    values = [value * 2 for value in x[:, 0].tolist() if value > 0]
    return x * len(values) + sum(values), torch.tensor(values)


def reads_the_last(x):
    history = [x[0]]
    while history[-1].abs().sum() < 30 and len(history) < 10:
        history.append(history[-1] * 2)
    return torch.stack(history, 1)


def on_sizes(x):
    while x.shape[0] > 2:
        x = x[: x.shape[0] // 2] * 2
    return x


@pytest.mark.parametrize(
    "function",
    [
        halves,
        over_a_range,
        over_rows,
        with_break,
        returns_from_the_loop,
        grows_a_tensor,
        fixed_limit,
        endless,
        writes_rows,
        starts_as_none,
        nested,
        in_chunks,
        in_slices,
        from_a_list,
        reads_the_last,
        on_sizes,
    ],
)
def test_every_number_of_passes_is_right(function):
    assert "Loop" in node_types(assert_right(function))


class EarlyExit(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(3, 3) for _ in range(4))

    def forward(self, x):
        for depth in range(len(self.layers)):
            x = x + self.layers[depth](x)
            if x.abs().mean() > 1.5:
                break
        return x * depth


def test_a_loop_over_layers_is_unrolled():
    assert "Loop" not in node_types(assert_right(EarlyExit(), check=True))


def numbers(x):
    n, top = len(x), int(x.abs().max()) + 1
    scale = float(x.sum()) / math.sqrt(n) + max(x.mean().item(), 0.5)
    kept = x[: min(top, int(n * 0.7) + 1)]
    padded = 2 ** math.ceil(math.log2(n))
    return (
        kept * scale,
        torch.zeros(padded),
        x[range(n), x.argmax(1)],
        max(x[:, 0]),
        x * bool(top > 2),
    )


def test_conversions_stay_symbolic():
    assert_right(numbers)


def collects_names(x):
    names = {}
    while x.abs().max() > 1:
        x = x / 2
        names[f"step {len(names)}"] = x
    return x * len(names)


def test_a_loop_whose_state_cannot_be_carried_is_refused_with_its_line():
    finding = only(diagnosed(collects_names))
    assert finding.source == line_of(collects_names, "while") and "`names`" in finding.message


def viterbi(x):
    score, pointers = x[0], []
    for emission in x[1:]:
        score, best = (score[:, None] + torch.eye(3)).max(0)
        score = score + emission
        pointers.append(best)
    path = [int(score.argmax())]
    for best in reversed(pointers):
        path.append(int(best[path[-1]]))
    path.reverse()
    path.insert(0, 7)
    last = path.pop()
    return torch.tensor(path), x[:, last]


def ragged_prefixes(x):
    prefixes = [x[: length + 1] for length in range(len(x))]
    padded = torch.nn.utils.rnn.pad_sequence(prefixes, padding_value=-1, padding_side="left")
    backwards = torch.nn.utils.rnn.pad_sequence(prefixes[::-1], batch_first=True)
    return padded, backwards, torch.vstack(prefixes[::2]), torch.hstack(list(x))


@pytest.mark.parametrize("function", [viterbi, ragged_prefixes])
def test_a_list_of_any_length_is_reversed_popped_and_padded(function):
    assert_right(function, shifts=[0])


def paints_boxes(x):
    """As a detector pastes its masks: the bounds are tensors, and the place is the loop's index."""
    canvas = x.new_zeros(len(x), 2, 6)
    for place, row in enumerate(x):
        start = row.argmax()
        canvas[place, 0, start : start + 3] = row
        canvas[place, ..., torch.tensor([5])] += 1
    return canvas


def test_assignment_at_places_that_are_known_only_at_run_time():
    assert_right(paints_boxes, shifts=[0])


def test_a_list_of_varying_length_is_no_output_until_it_is_joined():
    def doubled(x):
        return [row * 2 for row in x[x[:, 0] > 0]]

    finding = only(diagnosed(doubled))
    assert "returns a list whose length depends" in finding.message
    assert "torch.stack" in finding.advice
    assert_right(lambda x: torch.stack(doubled(x)), shifts=[5.0])


def test_the_offset_of_a_view_follows_the_length_in_a_loop_and_after_it():
    """Tracing may take a length from an offset, which PyTorch's translation makes zero."""

    def grows(x):
        for _ in range(x.shape[0]):
            x = torch.cat([x, x[-1:] + x[-1:].storage_offset()])
        return x + (x * 2)[-1:].storage_offset()

    assert_right(grows)
