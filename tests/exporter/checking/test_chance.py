"""Random operators: their distribution is checked, and so is all that is not random."""

import pytest
import torch
import torch.nn.functional as F
from exporting import Function
from findings import only, stock_export
from onnxscript import opset18 as op

import opferry
from opferry.exporter.checking.locating import draws

aten = torch.ops.aten
P = torch.rand(200, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (torch.bernoulli, "torch.bernoulli"),
        (
            lambda p: F.scaled_dot_product_attention(*[p.view(50, 1, 4, 1)] * 3, dropout_p=0.5),
            "attention",
        ),
    ],
)
def test_the_stock_exporters_wrong_distributions_are_found(function, operator):
    report = opferry.verify(Function(function), stock_export(Function(function), (P,)))
    assert operator in only(report).operator


@pytest.mark.parametrize(
    ("draw", "said"),
    [
        (lambda x: op.RandomNormalLike(x, mean=0.5), "too large"),
        (lambda x: op.RandomNormalLike(x, scale=0.5), "too little"),
        (lambda x: op.RandomNormalLike(x, scale=2.0), "too far"),
        (lambda x: op.Constant(value_floats=torch.randn(200).tolist()), ""),
    ],
)
def test_a_wrong_distribution_is_a_finding(draw, said):
    table = {aten.randn_like.default: lambda x, **options: draw(x)}
    model = Function(lambda x: x + torch.randn_like(x))
    finding = only(opferry.diagnose(model, (P,), custom_translation_table=table))
    assert "another distribution" in finding.message and said in finding.message


def test_an_equal_distribution_seldom_stands_out_even_if_its_elements_move_together():
    torch.manual_seed(0)

    def draw():
        return torch.randn(1).expand(50) * torch.bernoulli(torch.tensor(0.7))

    odd = [
        draws.oddities(draw(), [draw() for _ in range(draws.RIVALS)], draw()) for _ in range(400)
    ]
    for how in set().union(*odd):
        assert sum(how in each for each in odd) < 400 / 16 * 1.6, how


def test_a_wrong_capture_shows_beside_noise():
    def function(x):
        return (x if torch.compiler.is_exporting() else -x) + 0.01 * torch.randn_like(x)

    assert "captured graph differs" in only(opferry.diagnose(Function(function), (P,))).message


def test_no_alarm_for_a_random_size_or_dropout_of_a_view():
    def function(x):
        return x[torch.rand_like(x) < 0.5], F.dropout(x.view(20, 10).T), F.gumbel_softmax(x)

    report = opferry.diagnose(Function(function), (P,))
    assert report.ok, report
