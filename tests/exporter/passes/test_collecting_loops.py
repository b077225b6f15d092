"""A loop carries no tensor that it only extends or fills, and gives PyTorch's result."""

import pytest
import torch
from exporting import assert_matches, plain_runner
from flowing import exported, rows


def appends(x):
    state, states, numbers = torch.zeros(3), [torch.ones(3)], []
    for row in x:
        state = torch.tanh(state + row)
        states.append(state)
        numbers.append(state.sum())
    return torch.stack(states, 1), torch.stack(numbers)


def extends_columns(x):
    columns, step = torch.zeros(3, 0), 0
    while step < x.shape[0] - 1:  # With one row it makes no pass.
        columns = torch.cat([columns, x[step : step + 2].sum(0)[:, None].repeat(1, 2)], 1)
        step += 1
    return columns


def fills(x):
    first, second = torch.ones_like(x), torch.ones(2, x.shape[0], 3)
    for i in range(1, x.shape[0]):
        first[i] = x[i] - x[i - 1]
        second[:, -i] = x[i].sin() * torch.tensor([[1.0], [2.0]])
    return first, second


def fills_a_place_twice(x):
    result = torch.zeros(2, 3)
    for i in range(x.shape[0]):
        result[i % 2] = x[i]
    return result


def reads_what_it_filled(x):
    result = x.clone()
    for i in range(1, x.shape[0]):
        result[i] = result[i - 1] + x[i]
    return result


def appends_pieces_that_grow(x):
    return torch.cat([x[: i + 1] for i in range(x.shape[0])])


def carried_ranks(program):
    (loop,) = (node for node in program.model.graph.all_nodes() if node.op_type == "Loop")
    return {len(value.shape) for value in loop.attributes["body"].value.inputs}


def assert_right(program, function):
    run = plain_runner(program)
    for x in map(rows, (5, 1, 2, 12)):
        assert_matches(run(x), function(x))


@pytest.mark.parametrize("function", [appends, extends_columns, fills, fills_a_place_twice])
def test_no_matrix_is_carried(function):
    program = exported(function)
    assert carried_ranks(program) <= {0, 1}
    assert_right(program, function)


@pytest.mark.parametrize("function", [reads_what_it_filled, appends_pieces_that_grow])
def test_what_no_scan_output_can_hold(function):
    assert_right(exported(function), function)


@pytest.mark.parametrize("options", [{"opset_version": 13}, {"optimize": False}, {"native": True}])
@pytest.mark.parametrize("function", [extends_columns, fills_a_place_twice])
def test_other_options(function, options):
    program = exported(function, **options)
    for x in map(rows, (1, 12)):
        assert_matches(program(x), function(x))
