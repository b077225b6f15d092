import itertools

import pytest
import torch
import torch.nn.functional as F
from exporting import assert_exports, export, plain_runner
from opinfo import assert_opinfo


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "nn.functional.cross_entropy",
        "nn.functional.batch_norm",
        "native_batch_norm",
        "_native_batch_norm_legit",
    ],
)
def test_opinfo(name):
    assert_opinfo(name)


def test_cross_entropy_with_smoothing_and_probabilities():
    def model(x, labels, weight):
        cases = itertools.product((labels, x.flip(1).softmax(1)), ("mean", "none"))
        return (
            [F.cross_entropy(x, t, weight, reduction=r, label_smoothing=0.2) for t, r in cases],
            F.cross_entropy(x[..., 0], labels[:, 0], reduction="sum", label_smoothing=0.1),
            F.cross_entropy(x[0, :, 0], labels[0, 0]),
        )

    def make_inputs(n, generator):
        labels = torch.randint(4, (n, 3), generator=generator)
        labels[0, 1] = -100
        return torch.randn(n, 4, 3, generator=generator), labels, torch.rand(4, generator=generator)

    assert_exports(model, make_inputs)


def test_batch_norm_uses_the_batch_when_asked_to():
    def model(x, mean, variance):
        return (
            F.batch_norm(x, mean.clone(), variance.clone(), training=True),
            F.batch_norm(x, None, None, variance, mean, training=True),
            F.batch_norm(x, mean, variance),
        )

    def make_inputs(n, generator):
        return torch.randn(n, 3, 4, generator=generator), *torch.rand(2, 3, generator=generator)

    assert_exports(model, make_inputs)


def test_multinomial_without_replacement_never_repeats():
    weights = torch.tensor([0.6, 0.0, 0.3, 0.1]).repeat(20_000, 1)
    (drawn,) = plain_runner(export(lambda w: w.multinomial(3), [weights[:2]], [[0]]))(weights)
    assert (drawn.sort().values == torch.tensor([0, 2, 3])).all()
    shares = drawn[:, 0].bincount() / len(drawn)
    torch.testing.assert_close(shares, weights[0], rtol=0, atol=0.03)  # Over 8 deviations.
