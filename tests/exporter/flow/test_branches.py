"""A Python ``if`` on a value or a size becomes ``If``."""

import dataclasses
import gc
import warnings

import pytest
import torch
import torch.nn.functional as F
from findings import line_of, only, scaled
from flowing import assert_right, diagnosed, exported, node_types, rows
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument


def if_else(x):
    if x.sum() > 0:
        y = x * 2
    elif x.min() < -3:
        y = x[:, :1].exp()
    else:
        y = torch.cat([x, x])
    return y + 1


def early_returns(x):
    if x.mean() > 1:
        return x.sin()
    y = x * 3
    if x.mean() > -1:
        if x[0, 0] > 0:
            return y[:1]
        y = y + 1
    return y.cos()


def and_or_not(x):
    big, rows = x.mean() > 1, x.shape[0]
    if (big and rows > 2) or not (x.min() > -3 or rows == 1):
        x = x + 5
    return x * 2 if -1 < x.mean() < 1 else x - 1


def writes_in_place(x):
    out = torch.zeros_like(x)
    column = out[:, 0]
    if x.sum() > 0:
        out[x > 1] = 3.0
        column += 1
    else:
        out[:, 1] = x[:, 2]
        if x.mean() < -1:
            out.mul_(2)
    return out, column * 2


def counts_in_a_tensor(x):
    count = torch.tensor(0)
    for column in range(3):
        if x[:, column].sum() > 0:
            count += 1
    return x * 2 if count == 3 else x + count


def python_numbers(x):
    scale, count, flag = 0.1, 0, False
    for column in range(3):
        if x[:, column].sum() > 0:
            scale, flag = scale * 3, True
            count += 1
    return x[:, :count] * scale if flag else x - 1


def _mask_or_none(x):
    return None if (x > 0).all() else (x > 0).float()


def none_or_tensor(x):
    mask = _mask_or_none(x)
    for _ in range(2):
        x = x * 2 if mask is None else x * mask + 1
    return x


def zero_or_tensor(x):
    total = 0
    for column in range(3):
        if x[:, column].sum() > 0:
            total = total + x * column
    return x + total


def ranks_differ_on_the_way(x):
    y = x.sum(0) if x.sum() > 0 else x
    return x + y


def broadcast_after(x):
    y = x[:1] if x.sum() > 0 else x
    z = y + x
    return z * y.shape[0]


@dataclasses.dataclass
class Result:
    value: torch.Tensor
    extras: dict


def containers(x):
    parts, table = [x], {"a": x}
    if x.sum() > 0:
        parts.append(x * 2)
        table["a"] = x + 1
        result = Result(x.sin(), {"b": (x, 1)})
    else:
        result = Result(x.cos(), {"b": (-x, 2)})
    b, count = result.extras["b"]
    return torch.stack(parts).sum(0) / len(parts), table["a"], result.value + b * count


def failing_side(x):
    positive = x[x > 0]
    return positive[0] + positive.max() if positive.numel() > 0 else x.new_zeros(())


def on_one_row(x):
    return x * 2 if x.shape[0] == 1 else x - x.mean(0)


def on_squareness(x):
    if x.shape[0] == x.shape[1]:
        return x + x.T
    return x


def pads_to_a_multiple(x):
    if rest := x.shape[0] % 4:
        x = F.pad(x, (0, 0, 0, 4 - rest))
    return x.reshape(-1, 4, 3).sum(1)


def cuts_long_inputs(x):
    if len(x) > 6:
        x = x[:6]
    return F.conv1d(F.pad(x.T[None], (1, 1)), torch.ones(2, 3, 3)).softmax(-1)


def shapes_compared(x):
    return x + 1 if x.shape == (3, 3) or x.shape[0] in (1, 8) else x


def under_no_grad(x):
    with torch.no_grad():
        if x.sum() > 0:
            return x + 1
    try:
        y = x * 2 if x.mean() > -1 else x
    finally:
        x = x + 1
    return y + x


def picks_a_name(x):
    mode = "up" if x.sum() > 0 else "down"
    function = {"up": torch.sin, "down": torch.cos}[mode]
    return function(x)


def compares_tensors(x):
    return x if torch.equal(x, x.abs()) else x * 2 if torch.allclose(x, -x.abs()) else x * 3


@pytest.mark.parametrize(
    "function",
    [
        if_else,
        early_returns,
        and_or_not,
        writes_in_place,
        counts_in_a_tensor,
        python_numbers,
        none_or_tensor,
        zero_or_tensor,
        ranks_differ_on_the_way,
        broadcast_after,
        containers,
        failing_side,
        on_one_row,
        on_squareness,
        pads_to_a_multiple,
        cuts_long_inputs,
        shapes_compared,
        under_no_grad,
        picks_a_name,
        compares_tensors,
        lambda x: x.relu() if x.sum() > 0 else x[:, 1:],
    ],
)
def test_every_path_is_right(function):
    assert "If" in node_types(assert_right(function))


class Base(torch.nn.Module):
    def forward(self, x):
        return x + 1


class Experts(Base):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.experts = torch.nn.ModuleList(torch.nn.Linear(3, 3) for _ in range(3))
        self.register_buffer("is_trained", torch.tensor(True))
        self.__gain = 2.0

    def forward(self, x):
        x = super().forward(x)
        if not self.is_trained:
            x = x.numpy()
        choice, out = x.argmax(-1), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            mask = choice == number
            if not mask.any():
                continue
            out[mask] = expert(x[mask]) * self.__gain
        return self.experts[choice[0]](out)


class NamedExperts(torch.nn.Module):
    def __init__(self, pick):
        super().__init__()
        self.pick = pick
        names = [f"{prefix}{number}" for prefix in ("expert_", "") for number in range(3)]
        self.experts = torch.nn.ModuleDict({name: torch.nn.Linear(3, 3) for name in names})

    def forward(self, x):
        out = torch.zeros_like(x)
        for index in x.argmax(1).unique():
            out = out + self.pick(self.experts, index)(x)
        return out


@pytest.mark.parametrize(
    "pick",
    [
        lambda experts, index: experts[f"expert_{index}"],
        lambda experts, index: experts[str(index.item())],
        lambda experts, index: getattr(experts, f"{'expert':s}_{int(index)}"),
    ],
)
def test_an_expert_is_picked_by_a_name_that_holds_its_number(pick):
    assert_right(NamedExperts(pick), shifts=[0])


def test_experts_are_skipped_and_picked_and_a_constant_is_folded():
    model = Experts()
    code = Experts.forward.__code__
    assert node_types(assert_right(model, check=True, exact=False)).count("If") == 5
    assert Experts.forward.__code__ is code


def validates(x):
    assert x.shape[0] != 7, "seven"
    if (x > 50).any():
        raise ValueError(f"Too large: {x.max().item():.1f}")
    if x.min() < -50:
        warnings.warn("Very small.", stacklevel=1)
    return torch.distributions.Normal(x, x.exp()).log_prob(x * 2)


def test_validation_needs_no_branch_and_fails_with_its_line():
    program = assert_right(validates)
    assert "If" not in node_types(program)
    with pytest.raises((Fail, InvalidArgument), match=line_of(validates, "x > 50")):
        program(rows(4) + 100)
    with pytest.raises((Fail, InvalidArgument), match="needs n != 7"):
        program(rows(7))


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        if x.sum() > 0:
            self.calls += 1
        return x * self.calls


def appends_a_name(x):
    names = []
    if x.sum() > 0:
        names.append("positive")
    return x * len(names)


def advances_an_iterator(x):
    numbers = iter({1.0, 2.0})
    if x.sum() > 0:
        next(numbers)
    return x * next(numbers)


def returns_two_ranks(x):
    if x.sum() > 0:
        return x.sum()
    return x


def writes_to_one_of_two(x):
    y = x * 2
    if x.sum() > 0:
        y = x
    y += 1
    return x, y


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (appends_a_name, "`names`"),
        (advances_an_iterator, "set_iterator"),
        (returns_two_ranks, "one type and one rank"),
    ],
)
def test_what_a_graph_cannot_carry_is_refused_with_its_line(model, words):
    finding = only(diagnosed(model))
    line = line_of(getattr(model, "forward", model), "if x.sum()")
    assert words in finding.message and line in finding.message and finding.source == line


def test_a_write_to_one_of_two_tensors_reaches_the_right_one():
    assert_right(writes_to_one_of_two)


def test_a_count_of_the_calls_that_take_a_side_is_state():
    assert "has state: forward changes calls" in only(diagnosed(Counter())).message


def counts_in_a_local_tensor(x):
    calls = torch.zeros(())
    if x.sum() > 0:
        calls = calls + 1
    return x * calls


def returns_one_rank(x):
    return x.sum().reshape(1, 1) if x.sum() > 0 else x


def makes_a_new_tensor(x):
    y = x if x.sum() > 0 else x * 2
    return x, y + 1


@pytest.mark.parametrize("model", [counts_in_a_local_tensor, returns_one_rank, makes_a_new_tensor])
def test_the_advice_for_those_works(model):
    assert_right(model)


def test_a_wrong_operator_on_one_side_is_blamed_on_its_branch():
    table = {torch.ops.aten.sin.default: scaled("Sin", 1.1)}
    report = diagnosed(early_returns, custom_translation_table=table, examples=[(rows(4, 2.0),)])
    finding = only(report)
    assert (finding.stage, finding.source) == ("mismatch", line_of(early_returns, "x.mean() > 1"))


def test_frozen_objects_are_found_too():
    gc.freeze()
    try:
        assert_right(on_one_row)
    finally:
        gc.unfreeze()


def test_the_report_names_the_sides_that_no_input_reached():
    inner = line_of(if_else, "elif")
    (note,) = diagnosed(if_else, examples=[(rows(4, 2.0),), (rows(4, -0.5),)]).notes
    assert f"No input reached the true side of the branch at {inner}." in note
    more = [(rows(4, shift),) for shift in (2.0, -0.5, -5.0)]
    assert diagnosed(if_else, examples=more).notes == []


def test_a_function_without_source_gets_a_finding_that_says_so():
    function = eval("lambda x: x if x.sum() > 0 else -x")
    assert "source" in only(diagnosed(function)).message


def test_only_the_side_that_is_taken_runs():
    graph = exported(if_else, check=False, exact=False).model.graph
    assert not {"Exp", "Concat"} & {node.op_type for node in graph}


def test_a_call_that_returns_its_own_argument_in_a_branch():
    def converts(x):
        y = x * 2
        if x.sum() > 0:
            z = torch.nn.functional.dropout(y.float().contiguous(), training=False).exp()
        else:
            z = y.to(x.device) - 1
        return y + z

    assert_right(converts)
