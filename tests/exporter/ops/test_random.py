import pytest
import scipy.stats as stats
import torch
import torch.nn.functional as F
from exporting import export, plain_runner

N = 20_000
ONES = torch.ones(N)
# ONNX Runtime seeds itself from the time, so each bound is one that chance breaks once in 1e9.
RARE = 1e-9


def run(function, *inputs):
    return plain_runner(export(function, inputs, check=True))(*inputs)


def test_multinomial_without_replacement_never_repeats():
    weights = torch.tensor([0.6, 0.0, 0.3, 0.1]).repeat(20_000, 1)
    (drawn,) = plain_runner(export(lambda w: w.multinomial(3), [weights[:2]], [[0]]))(weights)
    assert (drawn.sort().values == torch.tensor([0, 2, 3])).all()
    shares = drawn[:, 0].bincount() / len(drawn)
    torch.testing.assert_close(shares, weights[0], rtol=0, atol=0.03)  # Over 8 deviations.


def test_continuous_distributions():
    cases = [
        (lambda x: torch.normal(1.0, 2 * x), stats.norm(1, 2)),
        (lambda x: torch.normal(x[:1], 2 * x), stats.norm(1, 2)),
        (lambda x: torch.normal(x, 2.0), stats.norm(1, 2)),
        (lambda x: torch.distributions.Normal(x[0], 2.0, False).sample((N,)), stats.norm(1, 2)),
        (lambda x: x.clone().uniform_(2, 5), stats.uniform(2, 3)),
        (lambda x: x.clone().exponential_(2), stats.expon(scale=0.5)),
        (lambda x: x.clone().log_normal_(0, 0.5), stats.lognorm(0.5)),
        (lambda x: torch.randn_like(x) - torch.randn_like(x), stats.norm(0, 2**0.5)),
        (lambda x: torch.rand(N) + torch.rand(N), stats.triang(0.5, 0, 2)),
        (lambda x: (torch.rand(N) - 2 * torch.rand(N) + torch.rand(N)) % 1, stats.uniform()),
        (lambda x: torch.randint(2**40, (N,)) % 1000 + torch.rand(N), stats.uniform(0, 1000)),
    ]
    results = run(lambda x: [draw(x) for draw, _ in cases], ONES)
    for place, (got, (_, law)) in enumerate(zip(results, cases, strict=True)):
        assert stats.kstest(got, law.cdf).pvalue > RARE, place


def test_discrete_distributions():
    odds = torch.tensor([0.2, 0.0, 0.8])
    cases = [
        (lambda x: torch.bernoulli(x * 0.2), [0.8, 0.2]),
        (lambda x: torch.bernoulli(x * 0), [1]),
        (lambda x: torch.bernoulli(x), [0, 1]),
        (lambda x: torch.bernoulli(x.half(), 0.2), [0.8, 0.2]),
        (lambda x: x.clone().bernoulli_(x[0] * 0.2), [0.8, 0.2]),
        (lambda x: torch.bernoulli(x / 2) + torch.bernoulli(x / 2), [0.25, 0.5, 0.25]),
        (lambda x: F.dropout(torch.ones(N // 4), 0.5), [0.5, 0, 0.5]),
        (lambda x: F.dropout1d(x[:, None], 0.75)[:, 0], [0.75, 0, 0, 0, 0.25]),
        (lambda x: torch.randint_like(x, 2**30, 2**30 + 2, dtype=torch.int64) - 2**30, [0.5, 0.5]),
        (lambda x: torch.randint(4, (N,)), [0.25] * 4),
        (lambda x: (x[:, None] * odds).multinomial(1)[:, 0], odds),
        (lambda x: odds.multinomial(N, replacement=True), odds),
        (lambda x: torch.randperm(N)[: N // 4] // (N // 2), [0.5, 0.5]),
    ]
    results = run(lambda x: [draw(x) for draw, _ in cases], ONES)
    for place, (got, (_, shares)) in enumerate(zip(results, cases, strict=True)):
        for count, share in zip(got.long().bincount(), shares, strict=True):
            assert stats.binomtest(int(count), len(got), float(share)).pvalue > RARE, place


def test_draws_in_two_branches_are_independent():
    def noise(x):
        return torch.cond(x[0] > 0, torch.randn_like, torch.neg, (x,))

    (got,) = plain_runner(export(lambda x: noise(x) - noise(x + 1), [ONES]))(ONES)
    assert stats.kstest(got, stats.norm(0, 2**0.5).cdf).pvalue > RARE


@pytest.mark.parametrize("shape", [(N, 1, 1, 1), (N, 1, 1)])
def test_attention_keeps_its_dropout(shape):
    (got,) = run(lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5), ONES.view(shape))
    assert set(got.unique().tolist()) == {0, 2}
    assert stats.binomtest(int(got.count_nonzero()), N).pvalue > RARE
