import itertools

import pytest
import torch
import torch.nn.functional as F
from exporting import assert_exports, assert_matches, export, plain_runner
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


def test_the_loss_of_each_example_in_a_dynamic_batch():
    def model(x, labels):
        losses = F.nll_loss(x, labels, reduction="none")
        return losses, losses.sum() / losses.numel(), F.cross_entropy(x, labels, reduction="none")

    def make_inputs(n, generator):
        return torch.randn(n, 4, generator=generator), torch.randint(4, (n,), generator=generator)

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


def test_attention_of_any_rank():
    def model(x):
        mask = x[0] @ x[0].T > 1  # Some rows may see nothing.
        return (
            F.scaled_dot_product_attention(x[0], x[1], x[0], scale=0.3),
            F.scaled_dot_product_attention(x, x, x, is_causal=True),
            F.scaled_dot_product_attention(x[:, None, None], x, x, mask),
        )

    assert_exports(model, lambda n, g: (torch.randn(2, n, 3, generator=g),))


def test_a_layer_that_is_converted_to_the_type_that_it_has():
    class Router(torch.nn.Linear):
        def forward(self, x):
            self.to(x.dtype)
            return super().forward(x)

    assert_exports(Router(3, 2), lambda n, generator: (torch.randn(n, 3, generator=generator),))


def test_batch_norm_of_rows_that_the_data_picks():
    def model(x):
        rows, mean, variance = x[x[:, 0, 0] > 0], x[0, :, 0], x[0, :, 1].abs()
        return (
            F.batch_norm(rows, mean, variance),
            F.batch_norm(rows[..., 0], mean, variance, variance, mean),
            F.batch_norm(rows[..., None].double(), mean.double(), variance.double()),
        )

    x = torch.randn(6, 3, 2, generator=torch.Generator().manual_seed(0))
    run = plain_runner(export(model, [x], [[0]]))
    for given in (x, x.abs(), -x.abs()):
        assert_matches(run(given), model(given), rtol=1e-4, atol=1e-5)
