"""Gradients through branches and loops, against autograd on the path that each input takes."""

import pytest
import torch
from flowing import rows
from soundness import REFUSED, RIGHT, outcome


def gradient_of(energy, order=1):
    def forces(x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            result = energy(x) + x.pow(3).sum()
            for left in reversed(range(order)):
                (result,) = torch.autograd.grad(result.sum(), x, create_graph=bool(left))
            return result

    return forces


def a_side_that_would_give_nan(x):
    y = x.sqrt().log1p() if x.min() > 0 else x.sin() * x
    return y.square().sum()


def a_term_added_in_place(x):
    total, picked = x[:, 1].cos(), (x[:, 0] > 0).nonzero().view(-1)
    if len(picked):
        total.index_add_(0, picked, x[picked].tanh().sum(1))
    return total.sum()


def writes_on_both_sides(x):
    y = x * 2
    if x.sum() > 0:
        y += x
        y[:, 0] = x[:, 1].exp()
    else:
        y *= 3
    return y.sin().sum()


def one_branch_in_another(x):
    y = x
    if x.sum() > 0:
        y = x.exp()
        if x.min() > 0:
            y = y * x.log()
        y = y.tanh()
    return y.sum()


def an_early_return(x):
    if x.max() < 0:
        return (-x).log().sum()
    return (x * x.detach()).sum()


def a_sum_in_a_loop(x):
    total = x * 0
    for _ in range(int((x[:, 0] > 0).sum())):
        total += x
    return total.sum()


def a_product_in_a_loop(x):
    y = x
    while y.abs().max() > 1:
        y = y * 0.5
    return y.sum()


def sides_of_two_sizes(x):
    return (x[:, :1] if x.sum() > 0 else x).square().sum()


OTHERS = [rows(size, shift) for size in (1, 6) for shift in (0, 9, -9)]


@pytest.mark.parametrize(
    ("energy", "order"),
    [
        (a_side_that_would_give_nan, 1),
        (a_side_that_would_give_nan, 2),
        (a_term_added_in_place, 1),
        (writes_on_both_sides, 1),
        (one_branch_in_another, 1),
        (an_early_return, 1),
    ],
)
def test_a_gradient_follows_the_side_that_ran(energy, order):
    assert outcome(gradient_of(energy, order), rows(4), *OTHERS) == RIGHT


@pytest.mark.parametrize("energy", [a_sum_in_a_loop, a_product_in_a_loop, sides_of_two_sizes])
def test_a_gradient_that_no_graph_has_is_refused(energy, capsys):
    assert outcome(gradient_of(energy), rows(4), *OTHERS, check=False) == REFUSED
    assert "takes a gradient through test_derivatives.py" in capsys.readouterr().out
