"""Ways of writing a model that popular packages use. Each file is right at every size tried."""

import dataclasses
import functools
import itertools
import random
import time

import pytest
import torch
from exporting import Function
from flowing import rows
from soundness import RAISES, REFUSED, RIGHT, outcome, ramp
from torch import nn
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.utils.rnn import pad_sequence

import opferry


def a_size_as_a_flag(x):
    return functional.scaled_dot_product_attention(*[x[None]] * 3, is_causal=len(x) > 1)


@functools.cache
def _layout(shape):
    return (1, *shape[::-1])


def a_plan_memoised_by_sizes(x):
    return x.T.reshape(_layout(tuple(map(int, x.shape))))


def padding_of_lengths_from_the_data(x):
    return pad_sequence([column[column > 0] for column in x.T], padding_value=-1.0)


def padding_after_a_branch(x):
    if x.mean() > 1:
        x = x - 1
    return pad_sequence([x[x[:, 0] > 0], x, x[:2]], batch_first=True, padding_side="left")


def an_import_after_continue(x):
    found = [x.new_ones(1)]
    for column in x.T:
        if not (column > 0).any():
            continue
        import math

        found.append(column[column > 0] * math.e)
    return torch.cat(found)


def a_slot_for_each_row(x):
    slots = [x.new_zeros(1)] * len(x)
    for place, row in enumerate(x):
        if row.max() > 0:
            slots[place] = row[row > 0]
    slots[-1] = x[0]
    return torch.cat(slots)


def halves_of_a_length_from_the_data(x):
    kept = x[x[:, 1] > 0]
    first, second = torch.cat([kept, kept.flip(1)]).chunk(2)
    return first * second


def numbers_collected_after_an_early_return(x):
    values = x[x > 0]
    if not len(values):
        return torch.zeros(0, dtype=torch.long)
    picked = []
    while len(values):
        picked.append((values > values[0]).sum().item())
        values = values[values > values[0]]
    return torch.tensor(picked)


def a_dict_of_the_variables(x, gain=2):
    shift = 1
    if x.sum() > 0:
        shift = 3
    named = locals()
    return named["x"] * named["gain"] + named["shift"]


def noise_like_a_transposed_selection(x):
    kept = x[x[:, 0] > 0].T
    return kept + torch.randn_like(kept) * 0 + torch.rand_like(kept) * 0


def a_table_stretched_by_a_factor_from_a_size(x):
    table, factors = ramp(1, 2, 4, 4).sin(), ((len(x) + 0.1) / 4, 0.8)
    return [
        functional.interpolate(table, scale_factor=factors, mode=mode, antialias=smooth) + x
        for mode, smooth in (("bicubic", False), ("bilinear", True))
    ]


class _TooLong(Exception):
    def __init__(self, count):
        super().__init__(f"{count} rows")


def an_identity_that_shrinks_with_the_input(x):
    if len(x) > 11:
        raise _TooLong(len(x))
    return torch.eye(12 - len(x)).expand(2, -1, -1) * x.sum()


def a_shorter_side_of_fixed_length(x):
    shorter = min(x.shape)
    size = [4 * length // shorter for length in x.shape]
    return functional.interpolate(x[None, None], size, mode="bilinear", antialias=True)


def a_list_of_numbers_for_each_row(x):
    paths = []
    for row in x:
        path = [row.argmax().item()]
        for step in range(int((row > 0).sum())):
            path.append(path[-1] + step)
        path.reverse()
        paths.append(path)
    return pad_sequence([torch.tensor(path) for path in paths], padding_value=-1)


def a_table_from_lists_of_numbers(x):
    return torch.tensor([[int(row[0] > 0), row.argmax().item()] for row in x])


def groups_of_equal_signs(x):
    pieces = []
    for sign, group in itertools.groupby(enumerate((x[:, 0] > 0).long().tolist()), lambda p: p[1]):
        group = list(group)
        pieces.append(x[group[0][0] : group[-1][0] + 1].sum(0) + sign)
    return torch.stack(pieces)


def lengths_of_groups(x):
    groups = itertools.groupby((x.flatten() > 0).tolist())
    return torch.cat([torch.arange(len(list(group))) for _, group in groups])


def an_iterator_that_a_branch_advances(x):
    spare, gains, total = iter(x.flip(0)), iter([2.0, 3.0]), x[0]
    for row in x:
        if row.sum() > 0:
            total = total + next(spare) * next(gains, 0.5)
    return total


def running_sums_and_pairs(x):
    counts = (x > 0).sum(1).tolist()
    ends = list(itertools.accumulate(counts, initial=0))
    return torch.tensor([b * 2 - a for a, b in itertools.pairwise(ends)])


def rows_mapped_filtered_and_reduced(x):
    kept = filter(lambda row: row.sum() > 0, map(torch.tanh, x))
    return functools.reduce(torch.maximum, itertools.chain(kept, itertools.islice(x, 2)), -x[0])


def a_count_of_sizes_that_are_minus_one(x):
    sizes = [x.shape[0], 3]
    return x * sizes.index(-1) if sum(int(size == -1) for size in sizes) else x


def a_test_of_a_size_and_a_flag(x):
    return x * 2 if (x.shape[0] > 1) & True else x


def a_draw_with_one_outcome(x):
    return x + random.randrange(1) + random.randint(2, 2)


def padding_by_parity(x):
    return functional.avg_pool1d(x.T, 2, padding=[x.shape[0] % 2])


def a_stride_as_a_number(x):
    return x * x.T.contiguous().stride(0)


def a_view_by_a_size_from_a_tensor(x):
    half = torch.div(2 * x.shape[0], 2, rounding_mode="trunc")
    return x.repeat(2, 1).T.view(3, half, 2).narrow(1, half - half, half)


def a_time_limit_that_tracing_would_pass(x):
    start = time.time()
    time.sleep(0 if type(x) is torch.Tensor else 1.1)
    return x if time.time() - start > 1 else -x


@pytest.mark.parametrize(
    "model",
    [
        a_count_of_sizes_that_are_minus_one,
        a_test_of_a_size_and_a_flag,
        a_draw_with_one_outcome,
        padding_by_parity,
        a_stride_as_a_number,
        a_view_by_a_size_from_a_tensor,
        a_time_limit_that_tracing_would_pass,
        a_size_as_a_flag,
        a_plan_memoised_by_sizes,
        padding_of_lengths_from_the_data,
        padding_after_a_branch,
        an_import_after_continue,
        a_slot_for_each_row,
        halves_of_a_length_from_the_data,
        numbers_collected_after_an_early_return,
        a_dict_of_the_variables,
        noise_like_a_transposed_selection,
        a_table_stretched_by_a_factor_from_a_size,
        an_identity_that_shrinks_with_the_input,
        a_shorter_side_of_fixed_length,
        a_list_of_numbers_for_each_row,
        a_table_from_lists_of_numbers,
        groups_of_equal_signs,
        lengths_of_groups,
        an_iterator_that_a_branch_advances,
        running_sums_and_pairs,
        rows_mapped_filtered_and_reduced,
    ],
)
def test_a_way_of_writing(model):
    others = (rows(size, shift) for size in (1, 2, 9) for shift in (0, 3, -3))
    assert outcome(model, rows(5), *others) == RIGHT


def changed_through_the_outer_list(x):
    lists = [[value] for value in x[x > 0].tolist()]
    lists[0].append(1.0)
    return torch.tensor(lists[0])


def changed_after_it_was_appended(x):
    lists, last = [], None
    for value in x[x > 0].tolist():
        last = [value]
        lists.append(last)
    last.append(1.0)
    return torch.tensor(lists[-1])


def one_list_appended_again_and_again(x):
    lists, same = [], [0.0]
    for value in x[x > 0].tolist():
        same.append(value)
        lists.append(same)
    return torch.tensor(lists[0])


@pytest.mark.parametrize(
    "model",
    [
        changed_through_the_outer_list,
        changed_after_it_was_appended,
        one_list_appended_again_and_again,
    ],
)
def test_a_change_to_a_list_within_a_list_is_refused(model):
    assert outcome(model, ramp(6), ramp(9)) == REFUSED


def test_a_chunk_that_gives_fewer_pieces_fails():
    def last_piece(x):
        return x[x > 0].chunk(3)[-1]

    assert outcome(last_piece, ramp(12), ramp(10), ramp(16), -ramp(3).abs()) == RIGHT
    assert outcome(last_piece, ramp(12), ramp(8)) == RAISES


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("has_mask", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_flex_attention(has_mask):
    slopes = torch.tensor([0.5, 0.1])
    mask = (
        create_block_mask(lambda b, h, q, k: q > k, None, None, 4, 4, "cpu") if has_mask else None
    )

    def attend(x):
        def tilt(score, batch, head, row, column):
            return score + slopes[head] * (column - row)

        return flex_attention(x, x[:, :1], x[:, 1:], tilt, mask, enable_gqa=True)

    assert outcome(attend, ramp(2, 2, 4, 8), ramp(3, 2, 4, 8)) == RIGHT


@dataclasses.dataclass
class Gains:
    first: int
    second: float = 0.5


def test_a_dataclass_of_numbers_beside_a_dynamic_size():
    model = Function(lambda x, gains: x * gains.first + gains.second).eval()
    program = opferry.export(model, (rows(4), Gains(3)), dynamic_shapes=(({0: "n"}, None),))
    torch.testing.assert_close(program(rows(7))[0], rows(7) * 3 + 0.5)


class Keywords(nn.Module):
    def forward(self, x, **more):
        return x + more["bias"].sum(0)


def test_an_argument_in_kwargs_may_have_a_dynamic_size():
    shapes = {"x": {0: "n"}, "bias": {0: "m"}}
    program = opferry.export(Keywords(), rows(4), kwargs={"bias": rows(3)}, dynamic_shapes=shapes)
    torch.testing.assert_close(program(rows(2), bias=rows(7))[0], rows(2) + rows(7).sum(0))


class TwoKinds(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LSTM(3, 4, 2), nn.GRU(4, 2, bidirectional=True)

    def forward(self, x):
        return self.second(self.first(x)[0])


def test_a_gru_after_an_lstm():
    assert outcome(TwoKinds(), ramp(5, 2, 3), ramp(1, 4, 3), ramp(11, 1, 3)) == RIGHT


def test_squeezing_two_inputs_into_a_rank_that_the_model_refuses():
    def similarity(x, y):
        if x.shape != y.shape:
            raise ValueError("The shapes differ.")
        for axis in (1, 0):
            x, y = x.squeeze(axis), y.squeeze(axis)
        if x.dim() != 2:
            raise ValueError("The inputs must be matrices.")
        return x * y

    calls = ((ramp(*shape), -ramp(*shape)) for shape in ((4, 5), (3, 2), (1, 2), (1, 1)))
    assert outcome(similarity, *calls) == RIGHT


def test_a_hook_that_sets_a_weight_is_no_state():
    class Normed(nn.Module):
        def __init__(self):
            super().__init__()
            with pytest.warns(FutureWarning):
                self.linear = nn.utils.weight_norm(nn.Linear(3, 3))
            self.lstm = nn.LSTM(3, 2)

        def forward(self, x):
            return self.lstm(self.linear(x) + self.linear.bias.float())[0]

    assert outcome(Normed(), rows(5), rows(9)) == RIGHT


class Anchored(nn.Module):
    """Keeps a grid until the size changes, and a table until it is too short."""

    def __init__(self):
        super().__init__()
        self.shape, self.table = None, torch.arange(6.0)

    def forward(self, x):
        if self.shape != x.shape:
            self.grid, self.shape = torch.arange(x.shape[0]).type_as(x), x.shape
        if x.shape[0] > self.table.shape[0]:
            self.table = torch.arange(x.shape[0]).float()
        y = x.sum(1) * self.grid + self.table[: x.shape[0]]
        return y.sin() if y.sum() > 0 else y.cos()


def test_a_branch_may_follow_from_a_cache():
    assert outcome(Anchored(), rows(5), rows(9), rows(2, -3), rows(7, 3)) == RIGHT


def test_a_table_that_the_first_call_fills_is_no_state():
    backends = {}

    def looked_up(x):
        pick = backends.setdefault(type(x).__mro__[-1], torch.masked_select)
        return pick(x, x > 0).repeat(2).reshape(2, -1).T.reshape(-1, 1)

    assert outcome(looked_up, ramp(6), ramp(9)) == RIGHT


class Resized(nn.Module):
    """Looks like a cache, but what it read before the renewal reaches its result."""

    def __init__(self, use):
        super().__init__()
        self.use, self.length, self.renewals, self.grid = use, 1, 0, torch.arange(1)

    def forward(self, x):
        before = self.length
        if self.length != x.shape[0]:
            self.length, self.grid = x.shape[0], torch.arange(x.shape[0])
            self.renewals += 1
        return self.use(x.sum(1) + self.grid, before, self.renewals)


@pytest.mark.parametrize(
    "use",
    [
        lambda y, before, renewals: y * (before > 6),
        lambda y, before, renewals: -y if y.sum() > 100 - before else y,
        lambda y, before, renewals: y * renewals,
        lambda y, before, renewals: y * (before != len(y) or before != 2 * len(y) - 5),
    ],
)
def test_what_a_renewal_replaces_or_counts_is_state(use):
    assert outcome(Resized(use), rows(5), rows(9), rows(12), check=False) == REFUSED


def test_a_size_that_is_constant_only_for_small_inputs_is_enforced():
    def spread(x):
        n = x.shape[0]
        count = (n + 1) // 2 + (n + 2) // 3 + (n + 3) // 4
        return torch.ones(min(count, 5000), 4).view(count, -1)

    assert outcome(spread, ramp(6), ramp(9)) == RIGHT
    assert outcome(spread, ramp(6), ramp(9230)) == RAISES
